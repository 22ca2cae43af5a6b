/* Passes over lists of slots, which eviction, checkpoints and purges are made of. A list has
 * BATCH_ROWS slots at most, all of one tier. */
#ifndef EMBC_SLOT_LISTS_H
#define EMBC_SLOT_LISTS_H

#include "daemon/cache/slot.h"
#include "daemon/tiering/tiering.h"

struct slot_list {
    enum tier tier;
    uint32_t *slots;
    uint32_t count;
};

/* Chooses rows. It is called on any thread, and may change the row that it is given. */
struct row_test {
    bool (*passes)(const struct tiering *, const void *context, struct slot *);
    const void *context;
};

/* Removes the first `count` slots from a list, and returns them. */
struct slot_list slots_take(struct slot_list *, uint32_t count);
/* Removes the rows that pass from a list, and returns them. */
struct slot_list slots_take_if(struct tiering *, struct slot_list *, struct row_test);
/* Likewise the rows that have the first one's model, size and dirty mark. */
struct slot_list slots_take_alike(struct tiering *, struct slot_list *);

/* Lists rows that pass, of one tier, from a sweep's position on. It moves the position past them,
 * and stops when it has `enough` or the pool's turn is over. */
struct slot_list slots_sweep(struct tiering *, uint64_t *position, uint32_t enough,
                             struct row_test);
/* The position at which a sweep has seen both tiers. */
uint64_t slots_sweep_end(const struct tiering *);

/* These two take unpinned rows of one size out of their tier. */

/* Forgets them. They are clean, or their tables are dead. */
void slots_drop(struct tiering *, struct slot_list);
/* Moves rows of the first tier to the RAM tier, while it has free slots, and removes them from the
 * list. */
void slots_demote(struct tiering *, struct slot_list *);

#endif
