#include "daemon/cache/cache.h"

#include "daemon/cache/pages.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <assert.h>
#include <stdlib.h>
#include <sys/random.h>

embc_status cache_init(struct cache *cache, const struct policy *policy,
                       const struct reservations *reservations, embc_error *error) {
    *cache = (struct cache){
        .policy = policy, .reservations = reservations, .first_unused_chunk = NO_CHUNK};
    if (getrandom(&cache->index.seed, sizeof cache->index.seed, GRND_NONBLOCK) < 0)
        cache->index.seed = monotonic_ns();
    cache->classes = memory_new(CLASS_COUNT, sizeof *cache->classes);
    if (!cache->classes || !pages_reserve_chunks(cache, 1) ||
        !index_reserve(&cache->index, 0, NULL, 0))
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
    return slots * sizeof(struct slot) + slots / CHUNK_SLOTS * per_chunk +
           buckets * sizeof(struct bucket) + (bytes ? 2 * (uint64_t)HUGE_PAGE_BYTES : 0);
}

void cache_find_many(const struct cache *cache, uint32_t table, const uint64_t *keys,
                     uint32_t count, uint32_t *slots) {
    enum { AHEAD = 32 };
    const struct index index = cache->index;
    const struct slot *all = cache->slots;
    uint64_t seed = index_seed(&index, table);
    for (uint32_t i = 0; i < count && i < AHEAD; i++)
        __builtin_prefetch(index_home(&index, hash_key(keys[i], seed)));

    /* Guess from the tags alone, which is nearly always right, and fetch the guessed slots. */
    for (uint32_t i = 0; i < count; i++) {
        if (i + AHEAD < count)
            __builtin_prefetch(index_home(&index, hash_key(keys[i + AHEAD], seed)));
        uint64_t hash = hash_key(keys[i], seed);
        const struct bucket *bucket = index_home(&index, hash);
        uint32_t bits = bucket_match(bucket, index_tag(hash));
        uint32_t guess = bucket->slots[__builtin_ctz(bits | 1U << (BUCKET_ENTRIES - 1))];
        guess = bits ? guess : 0;
        __builtin_prefetch(&all[guess], 1);
        __builtin_prefetch(&cache->chunk_places[guess / CHUNK_SLOTS]);
        slots[i] = guess;
    }
    for (uint32_t i = 0; i < count; i++) {
        const struct slot *guess = &all[slots[i]];
        if (guess->key != keys[i] || guess->table != table || (guess->flags & SLOT_LOST))
            slots[i] = index_find(&index, all, table, keys[i]);
    }
}

uint32_t cache_claim(struct cache *cache, uint32_t slot_bytes, const struct slot *row) {
    uint32_t slot = pages_take_slot(cache, slot_bytes);
    if (slot == NO_SLOT)
        return NO_SLOT;
    cache->slots[slot] = *row;
    index_insert(&cache->index, index_hash(&cache->index, row->table, row->key), slot);
    return slot;
}

void cache_drop(struct cache *cache, uint32_t slot) {
    struct slot *row = &cache->slots[slot];
    assert(row->table && !(row->flags & SLOT_LOST));
    index_remove(&cache->index, index_hash(&cache->index, row->table, row->key), slot);
    cache->removals++;
    row->flags = SLOT_LOST;
    row->dirty = 0;
    if (!row->pins)
        pages_return_slot(cache, slot);
}

void cache_unpin(struct cache *cache, uint32_t slot) {
    struct slot *row = &cache->slots[slot];
    assert(row->pins > 0);
    if (--row->pins == 0 && (row->flags & SLOT_LOST))
        pages_return_slot(cache, slot);
}

static void check_class(const struct cache *cache, const struct row_class *class) {
    uint64_t slots = 0;
    uint64_t free_slots = 0;
    for (uint32_t i = 0; i < class->chunk_count; i++) {
        const struct chunk *chunk = &cache->chunks[class->chunks[i]];
        assert(chunk->position == i && &cache->classes[chunk->class_number] == class);
        uint32_t count = (uint32_t)__builtin_popcountll(chunk->all);
        uint64_t place = cache->chunk_places[class->chunks[i]];
        assert(chunk->page + class->span_pages <= cache->page_count);
        assert(place >= (uint64_t)chunk->page * cache->page_bytes);
        assert(place + (uint64_t)count * class->slot_bytes <=
               (uint64_t)(chunk->page + class->span_pages) * cache->page_bytes);
        for (uint32_t page = 0; page < class->span_pages; page++)
            assert(cache->pages[chunk->page + page].span == chunk->page);
        slots += count;
    }
    for (uint32_t at = class->first_open; at != NO_CHUNK; at = cache->chunks[at].next_open)
        free_slots += (uint64_t)__builtin_popcountll(cache->chunks[at].free);
    assert(slots == class->slot_count && free_slots == class->free_count);
}

void cache_check(const struct cache *cache) {
    uint64_t rows = 0;
    for (uint32_t slot = 0; slot < cache_slot_end(cache); slot++) {
        const struct slot *row = &cache->slots[slot];
        const struct chunk *chunk = &cache->chunks[slot / CHUNK_SLOTS];
        assert((row->table != 0) == ((chunk->all & ~chunk->free) >> slot % CHUNK_SLOTS & 1));
        rows += row->table != 0;
        if (row->table && !(row->flags & SLOT_LOST))
            assert(cache_find(cache, row->table, row->key) == slot);
    }
    assert(rows == cache->row_count);
    uint64_t pages = cache->free_pages;
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        const struct row_class *class = &cache->classes[cache->used_classes[i]];
        check_class(cache, class);
        pages += class->slot_count / class->span_slots * class->span_pages;
    }
    assert(pages == cache->page_count);
}
