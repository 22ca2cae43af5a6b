/* Where a plan's rows are in the first tier: the passes over its rows that claims and preloads
 * share. */
#ifndef EMBC_LOCATE_H
#define EMBC_LOCATE_H

#include "daemon/plan/plan.h"
#include "daemon/tiering/fill.h"

struct located {
    uint32_t missing;
    uint32_t loading;
};

/* Sets the plan's slots (NO_SLOT for a miss), places and missing counts, and marks the
 * rows with its reservation. With `touch`, the policy counts this as a use of each. */
struct located locate_rows(struct tiering *, struct plan *, bool touch);

/* Tells eviction what the plan needs, as it was last located. */
void locate_want(struct tiering *, const struct plan *);

/* Gives missing rows the free slots that there are, and starts to fill them. `barrier` is how many
 * rows the eviction queue had taken when they were found missing. With an owner, it pins them. */
embc_status locate_claim(struct tiering *, struct plan *, uint64_t barrier, bool touch,
                         struct fill_owner *, embc_error *);

#endif
