/* Device memory for plans. A block that is given back is kept for the next plan of about its size,
 * so that training soon stops allocating, and is freed once none has wanted it for a while. */
#ifndef EMBC_CUDA_BLOCKS_H
#define EMBC_CUDA_BLOCKS_H

#include "kernels/cuda/streams.h"

struct block {
    char *memory;
    uint64_t bytes;
    struct block *next; /* these three: while it is idle */
    uint64_t fence;
    uint64_t idle_since_ns;
};

struct blocks {
    struct streams *streams;
    struct block *idle; /* newest first */
};

/* NULL when out of memory. No work is using the block. */
struct block *blocks_take(struct blocks *, uint64_t bytes);

/* The work that was added so far may still use it. NULL is ignored. */
void blocks_give(struct blocks *, struct block *);

/* Waits for the idle blocks, and frees them. Says whether there were any. */
bool blocks_free_idle(struct blocks *);

#endif
