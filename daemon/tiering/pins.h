/* Pins: finding a plan's rows in the first tier, and keeping them there.
 *
 * Finding a row pins it, and a plan keeps its pins from its preload, through its lookup, to its
 * step. So it is found once. Unless its pins are firm, whoever needs the room may revoke them, and
 * its next claim then finds its rows again. */
#ifndef EMBC_PINS_H
#define EMBC_PINS_H

#include "daemon/tiering/tiering.h"

/* Whether the plan's slots and misses are known, and no other plan can have admitted a miss. */
bool pins_are_current(const struct tiering *, const struct plan *);

/* Looks for the rows that are not pinned yet. False if the pool's turn ends first. */
bool pins_find(struct tiering *, struct model *, struct plan *);

/* Call this before unpinning any of a plan's ranges, and the next once all are unpinned. */
void pins_begin_release(struct plan *);
void pins_end_release(struct tiering *, struct plan *);

/* Releases the `count` oldest plans whose pins are not firm. False if there are none. */
bool pins_revoke(struct tiering *, uint32_t count);

/* Whether any plan but this one, which may be NULL, holds pins. */
bool pins_held_by_others(const struct tiering *, const struct plan *);

#endif
