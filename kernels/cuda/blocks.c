#include "kernels/cuda/blocks.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>

#define SMALLEST_BLOCK (64 * KIB)
#define IDLE_LIMIT_NS (60 * UINT64_C(1000000000))

uint64_t blocks_room(const struct blocks *blocks) {
    return *blocks->limit - min_u64(*blocks->limit, blocks->used_bytes);
}

bool blocks_make_room(struct blocks *blocks, uint64_t bytes) {
    if (bytes > blocks_room(blocks))
        return false;
    if (blocks->idle_bytes + blocks->freeing_bytes > blocks_room(blocks) - bytes)
        blocks_free_idle(blocks);
    return true;
}

embc_status blocks_refuse(const struct blocks *blocks, const struct gpu *gpu, uint64_t bytes,
                          const char *purpose, embc_error *error) {
    bytes = max_u64(bytes, SMALLEST_BLOCK);
    if (bytes <= blocks_room(blocks))
        return gpu_out_of_memory(gpu, bytes, purpose, error);
    return FAIL(error, EMBC_LIMIT,
                "%s needs %s on the GPU, and server.request_memory (%s) has %s left there; "
                "release outputs, or raise it",
                purpose, size_text(bytes).text, size_text(*blocks->limit).text,
                size_text(blocks_room(blocks)).text);
}

static struct device_block *take_idle(struct blocks *blocks, struct device_block **link) {
    struct device_block *block = *link;
    *link = block->next;
    blocks->idle_bytes -= block->bytes;
    return block;
}

static void free_block(struct deferred *work) {
    struct device_block *block = CONTAINER_OF(work, struct device_block, freeing);
    MUST(cudaFree(block->memory));
    block->owner->freeing_bytes -= block->bytes;
    free(block);
}

static void retire(struct blocks *blocks, struct device_block *block) {
    blocks->freeing_bytes += block->bytes;
    block->owner = blocks;
    block->freeing.run = free_block;
    streams_defer(blocks->streams, &block->freeing);
}

/* The first that fits, so that blocks beyond what training needs grow old and are freed. */
static struct device_block *reuse(struct blocks *blocks, uint64_t bytes) {
    struct device_block *found = NULL;
    uint64_t now = monotonic_ns();
    for (struct device_block **link = &blocks->idle; *link;) {
        struct device_block *block = *link;
        bool unused = streams_reached(blocks->streams, block->fence);
        if (unused && !found && bytes <= block->bytes && block->bytes / 4 <= bytes) {
            found = take_idle(blocks, link);
        } else if (unused && now - block->idle_since_ns > IDLE_LIMIT_NS) {
            retire(blocks, take_idle(blocks, link));
        } else {
            link = &block->next;
        }
    }
    return found;
}

static bool allocate(struct blocks *blocks, struct device_block *block, uint64_t bytes) {
    block->bytes = bytes;
    return blocks_make_room(blocks, bytes) &&
           cudaMalloc((void **)&block->memory, bytes) == cudaSuccess;
}

static struct device_block *create(struct blocks *blocks, uint64_t bytes) {
    struct device_block *block = bytes <= blocks_room(blocks) ? memory_new(1, sizeof *block) : NULL;
    /* It gets some headroom, because no two batches are quite the same size. */
    if (!block || allocate(blocks, block, bytes + bytes / 4))
        return block;
    blocks_free_idle(blocks);
    if (allocate(blocks, block, bytes))
        return block;
    free(block);
    return NULL;
}

struct device_block *blocks_take(struct blocks *blocks, uint64_t bytes) {
    bytes = max_u64(bytes, SMALLEST_BLOCK);
    struct device_block *block = reuse(blocks, bytes);
    if (block || (block = create(blocks, bytes)))
        blocks->used_bytes += block->bytes;
    return block;
}

void blocks_give(struct blocks *blocks, struct device_block *block) {
    if (!block)
        return;
    blocks->used_bytes -= block->bytes;
    blocks->idle_bytes += block->bytes;
    block->fence = streams_covering_fence(blocks->streams);
    block->idle_since_ns = monotonic_ns();
    block->next = blocks->idle;
    blocks->idle = block;
}

void blocks_retire_idle(struct blocks *blocks) {
    while (blocks->idle)
        retire(blocks, take_idle(blocks, &blocks->idle));
}

bool blocks_free_idle(struct blocks *blocks) {
    bool any = blocks->idle || blocks->freeing_bytes;
    blocks_retire_idle(blocks);
    if (any)
        streams_wait(blocks->streams, streams_fence(blocks->streams));
    return any;
}
