#include "storage/guide_cache.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Frames count from 1, so that zeros are an empty cache. */
struct frame {
    uint64_t number;
    uint32_t next; /* in its chain, or among the free */
    atomic_bool found;
};

struct guide_cache {
    pthread_rwlock_t lock;
    struct guide_page *pages; /* frame 1's is the first */
    struct frame *frames;
    uint32_t *chains;     /* numbers are given out in order, and need no hash */
    uint64_t chain_count; /* a power of two, up to frame_count */
    uint32_t frame_count;
    uint32_t touched; /* frames that have ever been used */
    uint32_t first_free;
    uint32_t hand;
    _Atomic uint32_t used;
    _Atomic uint64_t numbered;
};

enum { FRAME_BYTES = sizeof(struct guide_page) + sizeof(struct frame) + sizeof(uint32_t) };

struct guide_cache *guide_cache_create(uint64_t bytes) {
    struct guide_cache *cache = memory_new(1, sizeof *cache);
    if (!cache)
        return NULL;
    pthread_rwlockattr_t fair;
    pthread_rwlockattr_init(&fair);
    pthread_rwlockattr_setkind_np(&fair, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&cache->lock, &fair);
    pthread_rwlockattr_destroy(&fair);
    cache->frame_count = (uint32_t)min_u64(max_u64(bytes / FRAME_BYTES, 1), INT32_MAX);
    cache->pages = memory_map(cache->frame_count * sizeof *cache->pages);
    cache->frames = memory_new(cache->frame_count + 1, sizeof *cache->frames);
    cache->chain_count = UINT64_C(1) << (log2_up(cache->frame_count + UINT64_C(1)) - 1);
    cache->chains = memory_new(cache->chain_count, sizeof *cache->chains);
    if (cache->pages && cache->frames && cache->chains)
        return cache;
    guide_cache_destroy(cache);
    return NULL;
}

void guide_cache_destroy(struct guide_cache *cache) {
    if (!cache)
        return;
    memory_unmap(cache->pages, cache->frame_count * sizeof *cache->pages);
    free(cache->frames);
    free(cache->chains);
    pthread_rwlock_destroy(&cache->lock);
    free(cache);
}

uint64_t guide_cache_used_bytes(const struct guide_cache *cache) {
    return (uint64_t)cache->used * FRAME_BYTES;
}

uint64_t guide_cache_number(struct guide_cache *cache, uint32_t page_count) {
    return atomic_fetch_add(&cache->numbered, page_count);
}

void guide_cache_enter(struct guide_cache *cache) {
    pthread_rwlock_rdlock(&cache->lock);
}

void guide_cache_leave(struct guide_cache *cache) {
    pthread_rwlock_unlock(&cache->lock);
}

static uint32_t *chain_of(struct guide_cache *cache, uint64_t number) {
    return &cache->chains[number & (cache->chain_count - 1)];
}

/* The link to a page's frame, or the end of its chain. */
static uint32_t *link_to(struct guide_cache *cache, uint64_t number) {
    uint32_t *link = chain_of(cache, number);
    while (*link && cache->frames[*link].number != number)
        link = &cache->frames[*link].next;
    return link;
}

static const struct guide_page *find(struct guide_cache *cache, uint64_t number) {
    uint32_t frame = *link_to(cache, number);
    if (!frame)
        return NULL;
    atomic_bool *found = &cache->frames[frame].found;
    if (!atomic_load_explicit(found, memory_order_relaxed))
        atomic_store_explicit(found, true, memory_order_relaxed);
    return &cache->pages[frame - 1];
}

void guide_cache_find(struct guide_cache *cache, const uint64_t *numbers, size_t count,
                      const struct guide_page **pages) {
    for (size_t i = 0; i < count; i++)
        __builtin_prefetch(&cache->frames[*chain_of(cache, numbers[i])]);
    for (size_t i = 0; i < count; i++)
        pages[i] = find(cache, numbers[i]);
}

static void forget(struct guide_cache *cache, uint64_t number) {
    uint32_t *link = link_to(cache, number);
    uint32_t frame = *link;
    if (!frame)
        return;
    *link = cache->frames[frame].next;
    cache->frames[frame].next = cache->first_free;
    cache->first_free = frame;
    cache->used--;
}

static uint32_t take_frame(struct guide_cache *cache) {
    while (cache->used == cache->frame_count) {
        cache->hand = cache->hand % cache->frame_count + 1;
        if (!atomic_exchange(&cache->frames[cache->hand].found, false))
            forget(cache, cache->frames[cache->hand].number);
    }
    cache->used++;
    uint32_t frame = cache->first_free ? cache->first_free : ++cache->touched;
    cache->first_free = cache->frames[frame].next;
    return frame;
}

void guide_cache_add(struct guide_cache *cache, uint64_t number, const struct guide_page *page) {
    pthread_rwlock_wrlock(&cache->lock);
    if (!*link_to(cache, number)) {
        uint32_t frame = take_frame(cache);
        cache->pages[frame - 1] = *page;
        cache->frames[frame] = (struct frame){.number = number};
        *link_to(cache, number) = frame;
    }
    pthread_rwlock_unlock(&cache->lock);
}

void guide_cache_forget(struct guide_cache *cache, uint64_t first, uint32_t page_count) {
    pthread_rwlock_wrlock(&cache->lock);
    for (uint32_t i = 0; i < page_count; i++)
        forget(cache, first + i);
    pthread_rwlock_unlock(&cache->lock);
}
