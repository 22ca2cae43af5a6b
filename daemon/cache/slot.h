/* What the host knows of a cached row. Half a cache line, so finding a row and noting its use touch
 * one line. */
#ifndef EMBC_SLOT_H
#define EMBC_SLOT_H

#include <stdint.h>

#define NO_SLOT UINT32_MAX

enum slot_flag {
    SLOT_EXISTS = 1,  /* the row exists; without this flag, the slot holds its initial value */
    SLOT_LOADING = 2, /* claimed, and its bytes are on their way */
    SLOT_LOST = 4,    /* its bytes never came; it is not in the index, and is evicted first */
    SLOT_ABSENT = 8,  /* the key waits or was deleted, as its cache's `absences` say */
};

struct slot {
    uint64_t key;      /* in a free slot, where it is in its class's stack of them */
    uint64_t stamp;    /* the table's step count when the row last changed */
    uint32_t table;    /* its number in the table registry; 0 in a free slot */
    uint32_t heat;     /* how much it is worth keeping: see policy.h */
    uint32_t pins;     /* how many plans keep it from being evicted */
    uint16_t next_use; /* the forecast that has it next, or 0: see ranking.h */
    uint8_t dirty;     /* 0 if the store has these bytes; else a mark, 1 or 2 */
    uint8_t flags;
};

_Static_assert(sizeof(struct slot) == 32, "two slots to a cache line");

#endif
