#include "kernels/cuda/blocks.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>

#define SMALLEST_BLOCK (64 * KIB)
#define IDLE_LIMIT_NS (60 * UINT64_C(1000000000))

static void free_block(struct block **link) {
    struct block *block = *link;
    *link = block->next;
    MUST(cudaFree(block->memory));
    free(block);
}

/* The first that fits, so that blocks beyond what training needs grow old and are freed. */
static struct block *reuse(struct blocks *blocks, uint64_t bytes) {
    struct block *found = NULL;
    uint64_t now = monotonic_ns();
    for (struct block **link = &blocks->idle; *link;) {
        struct block *block = *link;
        bool unused = streams_reached(blocks->streams, block->fence);
        if (unused && !found && bytes <= block->bytes && block->bytes / 4 <= bytes) {
            found = block;
            *link = block->next;
        } else if (unused && now - block->idle_since_ns > IDLE_LIMIT_NS) {
            free_block(link);
        } else {
            link = &block->next;
        }
    }
    return found;
}

static bool allocate(struct block *block, uint64_t bytes) {
    block->bytes = bytes;
    return cudaMalloc((void **)&block->memory, bytes) == cudaSuccess;
}

struct block *blocks_take(struct blocks *blocks, uint64_t bytes) {
    bytes = max_u64(bytes, SMALLEST_BLOCK);
    struct block *block = reuse(blocks, bytes);
    if (block)
        return block;
    block = memory_new(1, sizeof *block);
    /* With room to spare, because no two batches are quite the same size. */
    if (!block || allocate(block, bytes + bytes / 4))
        return block;
    blocks_free_idle(blocks);
    if (allocate(block, bytes))
        return block;
    free(block);
    return NULL;
}

void blocks_give(struct blocks *blocks, struct block *block) {
    if (!block)
        return;
    block->fence = streams_covering_fence(blocks->streams);
    block->idle_since_ns = monotonic_ns();
    block->next = blocks->idle;
    blocks->idle = block;
}

bool blocks_free_idle(struct blocks *blocks) {
    if (!blocks->idle)
        return false;
    streams_wait(blocks->streams, streams_fence(blocks->streams));
    while (blocks->idle)
        free_block(&blocks->idle);
    return true;
}
