/* The life of a plan in the engine: its references, and its copy on the device. */
#ifndef EMBC_PLANS_H
#define EMBC_PLANS_H

#include "daemon/engine/engine.h"
#include "daemon/plan/plan.h"

/* Gives up a reference. NULL is allowed. */
void plan_release(struct engine *, struct plan *);

/* Sends the plan to the back end, unless that has it. If the plan is `needed` and the device is
 * short of memory, device_shed() makes room. */
embc_status plan_attach(struct engine *, struct plan *, bool needed, embc_error *);

/* Frees some of the device's memory that is held only for speed, and says whether there was any.
 * That can take a ticket's or a prefetch's plan off the device, to be attached again for its use.
 */
bool device_shed(struct engine *);

#endif
