/* What the host knows of a cached row. Half a cache line, so finding a row and noting its use touch
 * one line. */
#ifndef EMBC_SLOT_H
#define EMBC_SLOT_H

#include <stdint.h>

#define NO_SLOT UINT32_MAX

enum slot_flag {
    SLOT_EXISTS = 1,  /* else it holds the initial value of a row that does not exist */
    SLOT_LOADING = 2, /* claimed, and its bytes are on their way */
    SLOT_LOST = 4,    /* out of the index, and freed when its last pin goes */
};

struct slot {
    uint64_t key;
    uint64_t stamp;
    uint32_t table; /* the engine's number for it; 0 in a free slot */
    uint32_t heat;  /* the policy's */
    uint32_t name;  /* the newest plan that named it: see names.h */
    uint16_t pins;
    uint8_t dirty; /* 0 if the store has these bytes; else the mark of the commit it is dirty for */
    uint8_t flags;
};

_Static_assert(sizeof(struct slot) == 32, "two slots to a cache line");

#endif
