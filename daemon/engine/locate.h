/* Where a plan's rows are in the first tier: the passes over its rows that claims and prefetches
 * share. */
#ifndef EMBC_LOCATE_H
#define EMBC_LOCATE_H

#include "daemon/engine/fill.h"
#include "daemon/engine/plan.h"

struct whereabouts {
    uint32_t missing;
    uint32_t loading;
};

/* Sets the plan's slots (NO_SLOT for a miss), places and missing counts, and names its rows. With
 * `touch`, the policy hears that they are looked up. */
struct whereabouts locate_rows(struct engine *, struct plan *, bool touch);

/* Tells eviction what the plan needs, as it was last located. */
void locate_want(struct engine *, const struct plan *);

/* Gives missing rows the free slots that there are, and starts to fill them. `barrier` is what the
 * outflow had been given when they were found missing. With an owner, it pins them. */
embc_status locate_claim(struct engine *, struct plan *, uint64_t barrier, bool touch,
                         struct fill_owner *, embc_error *);

#endif
