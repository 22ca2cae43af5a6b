#include "daemon/engine/tickets.h"

#include "daemon/engine/plans.h"
#include "daemon/engine/state.h"

uint64_t ticket_issue(struct connection *connection, struct plan *plan) {
    uint64_t ticket = ++connection->engine->last_handle;
    plan->references++;
    handles_add(&connection->tickets, ticket, plan);
    return ticket;
}

void ticket_end(struct connection *connection, uint64_t ticket) {
    struct plan *plan = handles_remove(&connection->tickets, ticket);
    plan_release(connection->engine, plan);
}
