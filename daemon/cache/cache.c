#include "daemon/cache/cache.h"

#include "daemon/cache/pages.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/random.h>

enum { AHEAD = 32 }; /* how many rows a loop prefetches ahead of itself */

embc_status cache_init(struct cache *cache, struct pool *pool, const struct ranking *ranking,
                       embc_error *error) {
    *cache = (struct cache){.pool = pool, .ranking = ranking, .first_unused_chunk = NO_CHUNK};
    if (getrandom(&cache->index.seed, sizeof cache->index.seed, GRND_NONBLOCK) < 0)
        cache->index.seed = monotonic_ns();
    cache->classes = memory_new(CLASS_COUNT, sizeof *cache->classes);
    if (!cache->classes || !pages_reserve_chunks(cache, 1) ||
        !index_reserve(&cache->index, pool, 0, NULL, 0))
        return FAIL_NO_MEMORY(error, "the cache's index");
    return EMBC_OK;
}

void cache_free(struct cache *cache) {
    pages_free(cache);
    index_free(&cache->index);
    free(cache->classes);
    cache->classes = NULL;
}

uint64_t cache_overhead_bound(uint64_t bytes) {
    uint64_t slots = bytes / MIN_SLOT_BYTES;
    uint64_t per_chunk = 2 * (sizeof(struct chunk) + sizeof(uint64_t) + sizeof(uint32_t));
    uint64_t buckets = UINT64_C(1) << log2_up(divide_up(slots, BUCKET_LOAD));
    return slots * (sizeof(struct slot) + sizeof(struct absence) + sizeof(uint32_t)) +
           slots / CHUNK_SLOTS * per_chunk + buckets * sizeof(struct bucket) +
           (bytes ? 3 * (uint64_t)HUGE_PAGE_BYTES : 0);
}

uint64_t cache_row_count(const struct cache *cache) {
    uint64_t rows = cache->slot_count;
    for (uint32_t i = 0; i < cache->used_class_count; i++)
        rows -= cache->classes[cache->used_classes[i]].free_count;
    return rows;
}

uint64_t cache_used_bytes(const struct cache *cache) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        const struct row_class *class = &cache->classes[cache->used_classes[i]];
        bytes += (class->slot_count - class->free_count) * class->slot_bytes;
    }
    return bytes;
}

void cache_find_many(const struct cache *cache, uint32_t table, const uint64_t *keys,
                     uint32_t count, uint32_t *slots) {
    const struct index index = cache->index;
    const struct slot *all = cache->slots;
    uint64_t seed = index_seed(&index, table);
    for (uint32_t i = 0; i < count && i < AHEAD; i++)
        prefetch_line(index_home(&index, hash_key(keys[i], seed)));

    /* Guess from the tags alone, which is nearly always right, and fetch the guessed slots. */
    for (uint32_t i = 0; i < count; i++) {
        if (i + AHEAD < count)
            prefetch_line(index_home(&index, hash_key(keys[i + AHEAD], seed)));
        uint64_t hash = hash_key(keys[i], seed);
        const struct bucket *bucket = index_home(&index, hash);
        uint32_t bits = bucket_match(bucket, index_tag(hash));
        uint32_t guess = bucket->slots[__builtin_ctz(bits | 1U << (BUCKET_ENTRIES - 1))];
        guess = bits ? guess : 0;
        /* With no tag to go by, the row can only be in a later bucket. */
        const void *next = bucket->passed ? bucket + 1 : bucket;
        prefetch_line(bits ? (const void *)&all[guess] : next);
        prefetch_line(&cache->chunk_places[guess / CHUNK_SLOTS]);
        slots[i] = guess;
    }
    for (uint32_t i = 0; i < count; i++) {
        const struct slot *guess = &all[slots[i]];
        if (guess->key != keys[i] || guess->table != table || (guess->flags & SLOT_LOST))
            slots[i] = index_find(&index, all, table, keys[i]);
    }
}

const uint32_t *cache_take_slots(struct cache *cache, uint32_t slot_bytes, uint32_t *count) {
    struct row_class *class = &cache->classes[slot_bytes / MIN_SLOT_BYTES];
    *count = (uint32_t)min_u64(*count, class->free_count);
    class->free_count -= *count;
    return *count ? class->free_slots + class->free_count : NULL;
}

static inline __attribute__((always_inline)) void prefetch_bucket(const struct cache *cache,
                                                                  const struct slot *row) {
    prefetch_to_write(index_home(&cache->index, index_hash(&cache->index, row->table, row->key)));
}

/* The slots are written after the index, since an atomic operation waits for all earlier stores. */
void cache_add_many(struct cache *cache, const uint32_t *slots, const struct slot *rows,
                    uint32_t count) {
    for (uint32_t i = 0; i < count && i < AHEAD; i++)
        prefetch_bucket(cache, &rows[i]);
    for (uint32_t i = 0; i < count; i++) {
        if (i + AHEAD < count)
            prefetch_bucket(cache, &rows[i + AHEAD]);
        prefetch_to_write(&cache->slots[slots[i]]);
        prefetch_line(&cache->chunk_places[slots[i] / CHUNK_SLOTS]);
        index_insert(&cache->index, index_hash(&cache->index, rows[i].table, rows[i].key),
                     slots[i]);
    }
    for (uint32_t i = 0; i < count; i++)
        cache->slots[slots[i]] = rows[i];
}

static void leave_index(struct cache *cache, uint32_t slot) {
    const struct slot *row = &cache->slots[slot];
    if (!(row->flags & SLOT_LOST))
        index_remove(&cache->index, index_hash(&cache->index, row->table, row->key), slot);
}

void cache_drop_many(struct cache *cache, uint32_t slot_bytes, const uint32_t *slots,
                     uint32_t count) {
    for (uint32_t i = 0; i < count && i < AHEAD; i++)
        prefetch_bucket(cache, &cache->slots[slots[i]]);
    for (uint32_t i = 0; i < count; i++) {
        if (i + AHEAD < count)
            prefetch_bucket(cache, &cache->slots[slots[i + AHEAD]]);
        assert(cache->slots[slots[i]].table && !cache->slots[slots[i]].pins);
        leave_index(cache, slots[i]);
    }
    pages_return_slots(cache, &cache->classes[slot_bytes / MIN_SLOT_BYTES], slots, count);
}

void cache_lose(struct cache *cache, uint32_t slot) {
    leave_index(cache, slot);
    cache->slots[slot].flags = SLOT_LOST;
}

static void check_class(const struct cache *cache, const struct row_class *class) {
    uint64_t slots = 0;
    for (uint32_t i = 0; i < class->chunk_count; i++) {
        const struct chunk *chunk = &cache->chunks[class->chunks[i]];
        assert(chunk->position == i && &cache->classes[chunk->class_number] == class);
        uint32_t count = chunk->slot_count;
        uint64_t place = cache->chunk_places[class->chunks[i]];
        assert(chunk->page + class->span_pages <= cache->page_count);
        assert(place >= (uint64_t)chunk->page * cache->page_bytes);
        assert(place + (uint64_t)count * class->slot_bytes <=
               (uint64_t)(chunk->page + class->span_pages) * cache->page_bytes);
        for (uint32_t page = 0; page < class->span_pages; page++)
            assert(cache->pages[chunk->page + page].span == chunk->page);
        slots += count;
    }
    for (uint64_t i = 0; i < class->free_count; i++) {
        uint32_t slot = class->free_slots[i];
        assert(&cache->classes[cache->chunks[slot / CHUNK_SLOTS].class_number] == class);
        assert(!cache->slots[slot].table && cache->slots[slot].key == i);
    }
    assert(slots == class->slot_count);
}

void cache_check(const struct cache *cache) {
    uint64_t rows = 0;
    for (uint32_t slot = 0; slot < cache_slot_end(cache); slot++) {
        const struct slot *row = &cache->slots[slot];
        assert(!row->table || slot % CHUNK_SLOTS < cache->chunks[slot / CHUNK_SLOTS].slot_count);
        rows += row->table != 0;
        if (row->table && !(row->flags & SLOT_LOST))
            assert(cache_find(cache, row->table, row->key) == slot);
    }
    assert(rows == cache_row_count(cache));
    uint64_t pages = cache->free_pages;
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        const struct row_class *class = &cache->classes[cache->used_classes[i]];
        check_class(cache, class);
        pages += class->slot_count / class->span_slots * class->span_pages;
    }
    assert(pages == cache->page_count);
}
