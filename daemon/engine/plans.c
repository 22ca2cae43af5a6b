#include "daemon/engine/plans.h"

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
    tiering_release(engine->tiering, plan);
    plan_free(plan);
}

/* A ticket or a prefetch holds one reference to its plan. Any other is from a request that is using
 * the plan. */
static bool detach_if_idle(struct engine *engine, struct plan *plan) {
    if (!plan->attached || plan->references > 1)
        return false;
    plan_detach(engine, plan);
    return true;
}

static bool detach_idle_tickets(const struct connection *connection) {
    bool any = false;
    for (uint32_t i = 0; i < connection->tickets.count; i++)
        any |= detach_if_idle(connection->engine, connection->tickets.items[i].object);
    return any;
}

bool device_shed(struct engine *engine) {
    bool any = false;
    struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        struct connection *connection;
        TAILQ_FOREACH(connection, &served->connections, link) {
            any |= detach_idle_tickets(connection);
        }
    }
    struct prefetch *prefetch;
    TAILQ_FOREACH(prefetch, &engine->prefetches.all, all_link) {
        any |= detach_if_idle(engine, prefetch->plan);
    }
    return any;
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
