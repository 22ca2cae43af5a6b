#include "storage/sst/hash_index.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <xxhash.h>

enum {
    /* The mean load of a page: three quarters of its 504 slots. A page is then six standard
     * deviations away from overflowing. */
    ROWS_PER_PAGE = 378,
    /* If a page does overflow, the index is built again with an eighth more pages. */
    MOST_TRIES = 16,
};

_Static_assert(sizeof(struct index_bucket) == 64, "a bucket is a cache line");
_Static_assert(sizeof(struct index_page) == 4096, "a page is one aligned read");

struct index_position hash_index_position(const struct entry_key *key, uint64_t seed,
                                          uint32_t page_count) {
    uint64_t hash = XXH3_64bits_withSeed(key, sizeof *key, seed);
    return (struct index_position){(uint32_t)((hash >> 32) * page_count >> 32),
                                   (uint16_t)(hash >> 16) * INDEX_PAGE_BUCKETS >> 16,
                                   (uint16_t)hash};
}

static uint64_t page_checksum(const struct index_page *page, uint64_t seed, uint32_t number) {
    return XXH3_64bits_withSeed(page, offsetof(struct index_page, checksum), seed + number);
}

bool hash_index_page_is_valid(const struct index_page *page, uint64_t seed, uint32_t number) {
    return page->checksum == page_checksum(page, seed, number);
}

static bool is_full(const struct index_bucket *bucket) {
    return bucket->offsets[INDEX_BUCKET_SLOTS - 1] != 0;
}

struct index_value hash_index_probe(const struct index_page *page, struct index_position position,
                                    uint32_t skipped) {
    for (uint32_t step = 0; step < INDEX_PAGE_BUCKETS; step++) {
        const struct index_bucket *bucket =
            &page->buckets[(position.bucket + step) % INDEX_PAGE_BUCKETS];
#pragma GCC unroll 8
        for (uint32_t i = 0; i < INDEX_BUCKET_SLOTS; i++)
            if (bucket->tags[i] == position.tag && skipped-- == 0)
                return (struct index_value){bucket->offsets[i], bucket->fingerprints[i]};
        if (!is_full(bucket))
            break;
    }
    return (struct index_value){0};
}

void index_builder_add(struct index_builder *builder, const struct entry_key *key, uint64_t offset,
                       uint16_t fingerprint) {
    assert(offset != 0); /* which marks a free slot */
    if (offset > UINT32_MAX)
        builder->error = EFBIG;
    if (!builder->error && builder->count == builder->capacity) {
        builder->capacity = max_u64(2 * builder->capacity, 1024);
        struct index_record *records =
            memory_resize(builder->records, builder->capacity, sizeof *records);
        if (records)
            builder->records = records;
        else
            builder->error = ENOMEM;
    }
    if (!builder->error)
        builder->records[builder->count++] =
            (struct index_record){*key, {(uint32_t)offset, fingerprint}};
}

/* Returns false if the page is full. */
static bool insert(struct index_page *page, struct index_position position,
                   struct index_value value) {
    for (uint32_t step = 0; step < INDEX_PAGE_BUCKETS; step++) {
        struct index_bucket *bucket = &page->buckets[(position.bucket + step) % INDEX_PAGE_BUCKETS];
        uint32_t used = 0;
        for (uint32_t i = 0; i < INDEX_BUCKET_SLOTS; i++)
            used += bucket->offsets[i] != 0;
        if (used < INDEX_BUCKET_SLOTS) {
            bucket->tags[used] = position.tag;
            bucket->fingerprints[used] = value.fingerprint;
            bucket->offsets[used] = value.offset;
            return true;
        }
    }
    return false;
}

/* Keys are hashed and prefetched in groups, so that their cache misses overlap. */
static bool insert_all(const struct index_builder *builder, uint64_t seed, struct index_page *pages,
                       uint32_t page_count) {
    enum { GROUP = 32 };
    for (size_t first = 0; first < builder->count; first += GROUP) {
        const struct index_record *records = builder->records + first;
        struct index_position positions[GROUP];
        size_t count = min_u64(builder->count - first, GROUP);
        for (size_t i = 0; i < count; i++) {
            positions[i] = hash_index_position(&records[i].key, seed, page_count);
            __builtin_prefetch(pages[positions[i].page].buckets[positions[i].bucket].offsets, 1);
        }
        for (size_t i = 0; i < count; i++)
            if (!insert(&pages[positions[i].page], positions[i], records[i].value))
                return false;
    }
    return true;
}

int index_builder_finish(const struct index_builder *builder, uint64_t seed, struct bytes *out) {
    if (builder->error)
        return builder->error;
    uint32_t count = (uint32_t)(builder->count / ROWS_PER_PAGE + 1);
    for (int tries = 0; tries < MOST_TRIES; tries++, count += count / 8 + 1) {
        struct index_page *pages = memory_new(count, sizeof *pages);
        if (!pages)
            return ENOMEM;
        if (insert_all(builder, seed, pages, count)) {
            for (uint32_t i = 0; i < count; i++)
                pages[i].checksum = page_checksum(&pages[i], seed, i);
            *out = (struct bytes){pages, count * sizeof *pages};
            return 0;
        }
        free(pages);
    }
    return EOVERFLOW;
}

void index_builder_free(struct index_builder *builder) {
    free(builder->records);
    *builder = (struct index_builder){0};
}
