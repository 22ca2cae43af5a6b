/* Device memory for plans. A block that is given back is kept for the next plan of about its size,
 * so that training soon stops allocating, and is freed once none has wanted it for a while.
 * All blocks, idle or not, and the device buffers stay within one limit together. Freeing waits for
 * the GPU, so the thread that watches the fences does it. The caller waits for that only when the
 * memory that it asks for cannot be had otherwise. */
#ifndef EMBC_CUDA_BLOCKS_H
#define EMBC_CUDA_BLOCKS_H

#include "kernels/cuda/streams.h"

#include <stdatomic.h>

struct device_block {
    char *memory;
    uint64_t bytes;
    struct device_block *next; /* this field and those below are used while the block is idle */
    uint64_t fence;
    uint64_t idle_since_ns;
    struct deferred freeing;
    struct blocks *owner;
};

struct blocks {
    struct streams *streams;
    const uint64_t *limit;
    uint64_t used_bytes; /* of the blocks that are taken, and the device buffers */
    uint64_t idle_bytes;
    _Atomic uint64_t freeing_bytes; /* of blocks and device buffers that are about to be freed */
    struct device_block *idle;      /* newest first */
};

/* What the limit leaves, once the idle blocks are freed. */
uint64_t blocks_room(const struct blocks *);

/* Whether that much more is within the limit. It frees the idle blocks if they are in the way. */
bool blocks_make_room(struct blocks *, uint64_t bytes);

/* Fills the error for memory that could not be had: it names the limit, or what the GPU has free.
 */
embc_status blocks_refuse(const struct blocks *, const struct gpu *, uint64_t bytes,
                          const char *purpose, embc_error *);

/* NULL at the limit, or when out of memory. No work is using the block. */
struct device_block *blocks_take(struct blocks *, uint64_t bytes);

/* Gives a block back. It is not reused until the work queued so far has ended. NULL is ignored. */
void blocks_give(struct blocks *, struct device_block *);

/* Has the idle blocks freed, without waiting. */
void blocks_retire_idle(struct blocks *);

/* Waits until they, and all that was about to be freed, are gone. Says whether there was any. */
bool blocks_free_idle(struct blocks *);

#endif
