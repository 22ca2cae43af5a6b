/* What the host knows of a cached row. Half a cache line, so finding a row and noting its use touch
 * one line. */
#ifndef EMBC_SLOT_H
#define EMBC_SLOT_H

#include <stdint.h>

#define NO_SLOT UINT32_MAX

enum slot_flag {
    SLOT_EXISTS = 1,  /* the row exists; without this flag, the slot holds its initial value */
    SLOT_LOADING = 2, /* claimed, and its bytes are on their way */
    SLOT_LOST = 4,    /* its row was dropped while pinned; it is freed when its last pin goes */
};

struct slot {
    uint64_t key;
    uint64_t stamp;       /* the table's step count when the row last changed */
    uint32_t table;       /* its number in the table registry; 0 in a free slot */
    uint32_t heat;        /* how much it is worth keeping: see policy.h */
    uint32_t reservation; /* the newest that includes it: see reservations.h */
    uint16_t pins;        /* how many claims keep it from being evicted */
    uint8_t dirty;        /* 0 if the store has these bytes; else a mark, 1 or 2 */
    uint8_t flags;
};

_Static_assert(sizeof(struct slot) == 32, "two slots to a cache line");

#endif
