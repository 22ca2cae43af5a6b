#include "daemon/engine/holding.h"

#include "daemon/engine/state.h"

void plan_release(struct engine *engine, struct plan *plan) {
    if (!plan || --plan->references)
        return;
    if (plan->attached)
        engine->backend->ops->detach(engine->backend, &plan->batch);
    names_end(&engine->names, plan->name);
    plan_free(plan);
    engine->moved = true;
}

embc_status plan_attach(struct engine *engine, struct plan *plan, bool needed, embc_error *error) {
    while (!plan->attached) {
        embc_status status = engine->backend->ops->attach(engine->backend, &plan->batch, error);
        plan->attached = status == EMBC_OK;
        if (!plan->attached && !(needed && prefetch_shed(engine)))
            return status;
    }
    return EMBC_OK;
}

uint64_t ticket_issue(struct connection *connection, struct plan *plan) {
    uint64_t ticket = ++connection->engine->last_handle;
    plan->references++;
    handles_add(&connection->tickets, ticket, plan);
    connection->model->counters.tickets++;
    return ticket;
}

void ticket_end(struct connection *connection, uint64_t ticket) {
    struct plan *plan = handles_remove(&connection->tickets, ticket);
    if (!plan)
        return;
    connection->model->counters.tickets--;
    plan_release(connection->engine, plan);
}
