/* Holding on to a plan: its references, its copy on the device, and tickets. */
#ifndef EMBC_HOLDING_H
#define EMBC_HOLDING_H

#include "daemon/engine/connection.h"
#include "daemon/engine/plan.h"

/* NULL is allowed. */
void plan_release(struct engine *, struct plan *);

/* Frees some of the device's memory that is held only for speed, and says whether there was any.
 * A ticket's plan may so leave the device, and its step must attach it again. */
bool device_shed(struct engine *);

/* Readies it for the back end, unless it is. Others give way to one that is `needed`. */
embc_status plan_attach(struct engine *, struct plan *, bool needed, embc_error *);

/* Takes a reference. Room must have been reserved in connection->tickets. */
uint64_t ticket_issue(struct connection *, struct plan *);
/* One that has ended already is no error. */
void ticket_end(struct connection *, uint64_t ticket);

#endif
