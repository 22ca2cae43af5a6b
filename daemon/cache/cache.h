/* One tier of the cache: which row is in which slot, and where that slot's bytes are.
 * It never touches the bytes, so the same code serves device memory and the RAM tier.
 *
 * It is a slab allocator, as memcached's is. The budget is dealt out in pages. A class, all rows of
 * one size, takes them in spans: the fewest adjacent pages that waste little. A span's slots are
 * numbered in chunks of up to 64, so the slot array is dense whatever the mix of sizes.
 *
 * One thread owns it. The calls that take many rows are for the tasks of that thread's passes over
 * the pool: in one pass, all tasks find rows in a cache, all add rows, or all drop rows. */
#ifndef EMBC_CACHE_H
#define EMBC_CACHE_H

#include "daemon/cache/index.h"
#include "daemon/cache/ranking.h"
#include "kernels/layout.h"
#include "protocol/base/error.h"
#include "protocol/base/expiry.h"
#include "protocol/base/util.h"

enum { CHUNK_SLOTS = 64, CLASS_COUNT = MAX_SLOT_BYTES / MIN_SLOT_BYTES + 1 };

#define NO_CHUNK UINT32_MAX
#define NO_PAGE UINT32_MAX

struct chunk {
    uint32_t slot_count; /* 0 in an unused chunk */
    uint32_t class_number;
    uint32_t position; /* in its class's list */
    uint32_t page;     /* the first of its span */
    uint32_t sibling;  /* the next chunk of that span, or the next unused chunk */
};

struct page {
    uint32_t span;  /* the first page of its span, or NO_PAGE if it is free */
    uint32_t chunk; /* in a first page: the span's first chunk */
};

struct row_class {
    uint32_t slot_bytes; /* 0 until it is first used */
    uint32_t span_pages;
    uint32_t span_slots;
    uint32_t *chunks;
    uint32_t chunk_count;
    uint32_t chunk_capacity;
    uint64_t slot_count;
    uint32_t *free_slots; /* a stack, with room for the slots of chunk_capacity chunks */
    uint64_t free_count;

    /* For evict.c. */
    uint64_t needed;      /* rows of the request in hand, cached or not */
    uint64_t wanted;      /* free slots that it asks for */
    uint64_t last_needed; /* the most that recent requests needed, fading */
    uint32_t hand;        /* where in `chunks` the sweep is */
    int32_t coldness;     /* the rank at which it would evict, when that was last sampled */
};

struct cache {
    struct pool *pool;
    const struct ranking *ranking;
    const struct table_rule *rules; /* see rank_of(); the owner sets it before it evicts */
    struct index index;

    struct slot *slots; /* [chunk_count * CHUNK_SLOTS] */
    /* By slot, and set only with SLOT_ABSENT, so that it takes no RAM until a table needs it. */
    struct absence *absences;
    uint64_t *chunk_places; /* apart from `chunks`, so that finding places stays in the CPU cache */
    struct chunk *chunks;
    uint32_t chunk_count;
    uint32_t chunk_capacity;
    uint32_t absence_chunks; /* the capacity of `absences`, which grows first */
    uint32_t first_unused_chunk;

    struct page *pages;
    uint32_t page_bytes;
    uint32_t page_count;
    uint32_t free_pages;
    uint32_t lowest_free_page; /* none is free below it */

    struct row_class *classes; /* [CLASS_COUNT], by slot_bytes / MIN_SLOT_BYTES */
    uint16_t used_classes[CLASS_COUNT];
    uint32_t used_class_count;

    uint64_t slot_count;

    /* For evict.c. */
    uint64_t random;
    bool measured;           /* the classes' coldness is known, for the request in hand */
    struct row_class *taker; /* if not NULL, the pages from `window` on are being emptied for it */
    uint32_t window;
};

/* Starts with no pages. */
embc_status cache_init(struct cache *, struct pool *, const struct ranking *, embc_error *);
void cache_free(struct cache *);

/* The most host memory that a cache of this size takes for its bookkeeping. */
uint64_t cache_overhead_bound(uint64_t bytes);

uint64_t cache_row_count(const struct cache *);
uint64_t cache_used_bytes(const struct cache *);

static inline uint64_t cache_place(const struct cache *cache, uint32_t slot, uint32_t slot_bytes) {
    return cache->chunk_places[slot / CHUNK_SLOTS] + slot % CHUNK_SLOTS * slot_bytes;
}

static inline uint32_t cache_slot_end(const struct cache *cache) {
    return cache->chunk_count * CHUNK_SLOTS;
}

static inline uint32_t cache_find(const struct cache *cache, uint32_t table, uint64_t key) {
    return index_find(&cache->index, cache->slots, table, key);
}

static inline void cache_prefetch(const struct cache *cache, uint32_t table, uint64_t key) {
    prefetch_line(index_home(&cache->index, index_hash(&cache->index, table, key)));
}

/* Finds many keys with their memory accesses overlapped. A miss gives NO_SLOT. Leaves the slots and
 * their places in the CPU's cache. */
void cache_find_many(const struct cache *, uint32_t table, const uint64_t *keys, uint32_t count,
                     uint32_t *slots);

/* Takes `count` free slots of one size, or lowers it to how many there are. The array lasts until
 * rows are next dropped, or room is made. */
const uint32_t *cache_take_slots(struct cache *, uint32_t slot_bytes, uint32_t *count);
/* Puts rows, which are not cached, into slots that were taken. */
void cache_add_many(struct cache *, const uint32_t *slots, const struct slot *rows, uint32_t count);

/* Frees the slots of unpinned rows of one size. */
void cache_drop_many(struct cache *, uint32_t slot_bytes, const uint32_t *slots, uint32_t count);
/* Makes a slot SLOT_LOST. It may be pinned. */
void cache_lose(struct cache *, uint32_t slot);

/* Asserts every invariant. Slow: for tests. */
void cache_check(const struct cache *);

#endif
