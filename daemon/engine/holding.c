#include "daemon/engine/holding.h"

#include "daemon/engine/state.h"

static void plan_detach(struct engine *engine, struct plan *plan) {
    if (plan->attached)
        engine->backend->ops->detach(engine->backend, &plan->batch);
    plan->attached = false;
}

void plan_release(struct engine *engine, struct plan *plan) {
    if (!plan || --plan->references)
        return;
    plan_detach(engine, plan);
    names_end(&engine->names, plan->name);
    plan_free(plan);
    engine->moved = true;
}

/* Any further reference is a request's, which is using the plan. */
static bool detach_idle_tickets(const struct connection *connection) {
    bool any = false;
    for (uint32_t i = 0; i < connection->tickets.count; i++) {
        struct plan *plan = connection->tickets.items[i].object;
        if (plan->attached && plan->references == 1) {
            plan_detach(connection->engine, plan);
            any = true;
        }
    }
    return any;
}

bool device_shed(struct engine *engine) {
    bool any = false;
    struct model *model;
    TAILQ_FOREACH(model, &engine->models, link) {
        struct connection *connection;
        TAILQ_FOREACH(connection, &model->connections, link) {
            any |= detach_idle_tickets(connection);
        }
    }
    return any || prefetch_shed(engine);
}

embc_status plan_attach(struct engine *engine, struct plan *plan, bool needed, embc_error *error) {
    while (!plan->attached) {
        embc_status status = engine->backend->ops->attach(engine->backend, &plan->batch, error);
        plan->attached = status == EMBC_OK;
        if (!plan->attached && !(needed && device_shed(engine)))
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
