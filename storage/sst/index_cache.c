#include "storage/sst/index_cache.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* A frame holds one page. Frames count from 1 and 0 means none, so zeroed memory is an empty cache.
 */
struct index_frame {
    uint64_t id;
    uint32_t next;          /* in its hash chain, or in the free list */
    atomic_bool referenced; /* CLOCK's reference bit; set under the read lock */
};

struct index_cache {
    pthread_rwlock_t lock;
    struct index_page *pages; /* frame N's page is at N - 1 */
    struct index_frame *frames;
    uint32_t *chains;     /* by the low bits of the id; ids are consecutive, so need no hash */
    uint64_t chain_count; /* a power of two, up to frame_count */
    uint32_t frame_count;
    uint32_t touched; /* frames that have ever been used */
    uint32_t first_free;
    uint32_t hand; /* CLOCK's */
    _Atomic uint32_t used;
    _Atomic uint64_t next_id;
};

enum { FRAME_BYTES = sizeof(struct index_page) + sizeof(struct index_frame) + sizeof(uint32_t) };

struct index_cache *index_cache_create(uint64_t bytes) {
    struct index_cache *cache = memory_new(1, sizeof *cache);
    if (!cache)
        return NULL;
    pthread_rwlockattr_t prefer_writers;
    pthread_rwlockattr_init(&prefer_writers);
    pthread_rwlockattr_setkind_np(&prefer_writers, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&cache->lock, &prefer_writers);
    pthread_rwlockattr_destroy(&prefer_writers);
    cache->frame_count = (uint32_t)min_u64(max_u64(bytes / FRAME_BYTES, 1), INT32_MAX);
    cache->pages = memory_map(cache->frame_count * sizeof *cache->pages);
    cache->frames = memory_new(cache->frame_count + 1, sizeof *cache->frames);
    cache->chain_count = UINT64_C(1) << (log2_up(cache->frame_count + UINT64_C(1)) - 1);
    cache->chains = memory_new(cache->chain_count, sizeof *cache->chains);
    if (cache->pages && cache->frames && cache->chains)
        return cache;
    index_cache_destroy(cache);
    return NULL;
}

void index_cache_destroy(struct index_cache *cache) {
    if (!cache)
        return;
    memory_unmap(cache->pages, cache->frame_count * sizeof *cache->pages);
    free(cache->frames);
    free(cache->chains);
    pthread_rwlock_destroy(&cache->lock);
    free(cache);
}

uint64_t index_cache_used_bytes(const struct index_cache *cache) {
    return (uint64_t)cache->used * FRAME_BYTES;
}

uint64_t index_cache_reserve_ids(struct index_cache *cache, uint32_t page_count) {
    return atomic_fetch_add(&cache->next_id, page_count);
}

void index_cache_read_lock(struct index_cache *cache) {
    pthread_rwlock_rdlock(&cache->lock);
}

void index_cache_read_unlock(struct index_cache *cache) {
    pthread_rwlock_unlock(&cache->lock);
}

static uint32_t *chain_of(struct index_cache *cache, uint64_t id) {
    return &cache->chains[id & (cache->chain_count - 1)];
}

/* The link that points to a page's frame, or the 0 at the end of its chain if it is not cached. */
static uint32_t *link_to(struct index_cache *cache, uint64_t id) {
    uint32_t *link = chain_of(cache, id);
    while (*link && cache->frames[*link].id != id)
        link = &cache->frames[*link].next;
    return link;
}

static const struct index_page *find(struct index_cache *cache, uint64_t id) {
    uint32_t frame = *link_to(cache, id);
    if (!frame)
        return NULL;
    atomic_bool *referenced = &cache->frames[frame].referenced;
    if (!atomic_load_explicit(referenced, memory_order_relaxed))
        atomic_store_explicit(referenced, true, memory_order_relaxed);
    return &cache->pages[frame - 1];
}

void index_cache_find(struct index_cache *cache, const uint64_t *ids, size_t count,
                      const struct index_page **pages) {
    for (size_t i = 0; i < count; i++)
        __builtin_prefetch(&cache->frames[*chain_of(cache, ids[i])]);
    for (size_t i = 0; i < count; i++)
        pages[i] = find(cache, ids[i]);
}

static void forget(struct index_cache *cache, uint64_t id) {
    uint32_t *link = link_to(cache, id);
    uint32_t frame = *link;
    if (!frame)
        return;
    *link = cache->frames[frame].next;
    cache->frames[frame].next = cache->first_free;
    cache->first_free = frame;
    cache->used--;
}

static uint32_t take_frame(struct index_cache *cache) {
    while (cache->used == cache->frame_count) {
        cache->hand = cache->hand % cache->frame_count + 1;
        if (!atomic_exchange(&cache->frames[cache->hand].referenced, false))
            forget(cache, cache->frames[cache->hand].id);
    }
    cache->used++;
    uint32_t frame = cache->first_free ? cache->first_free : ++cache->touched;
    assert(frame <= cache->frame_count);
    cache->first_free = cache->frames[frame].next;
    return frame;
}

void index_cache_add(struct index_cache *cache, uint64_t id, const struct index_page *page) {
    pthread_rwlock_wrlock(&cache->lock);
    if (!*link_to(cache, id)) {
        uint32_t frame = take_frame(cache);
        cache->pages[frame - 1] = *page;
        cache->frames[frame] = (struct index_frame){.id = id};
        *link_to(cache, id) = frame;
    }
    pthread_rwlock_unlock(&cache->lock);
}

void index_cache_forget(struct index_cache *cache, uint64_t first_id, uint32_t page_count) {
    pthread_rwlock_wrlock(&cache->lock);
    for (uint32_t i = 0; i < page_count; i++)
        forget(cache, first_id + i);
    pthread_rwlock_unlock(&cache->lock);
}
