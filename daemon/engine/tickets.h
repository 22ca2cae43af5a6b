/* Tickets: the plans of training lookups, which a connection holds by number until their steps. */
#ifndef EMBC_TICKETS_H
#define EMBC_TICKETS_H

#include "daemon/engine/connection.h"

/* Takes a reference to the plan. Room must have been reserved in connection->tickets. */
uint64_t ticket_issue(struct connection *, struct plan *);
/* One that has ended already is no error. */
void ticket_end(struct connection *, uint64_t ticket);

#endif
