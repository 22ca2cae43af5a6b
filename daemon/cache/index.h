/* The index from (table, key) to slot: open addressing over buckets of one cache line, with
 * overflow counts in place of tombstones, as in Folly's F14.
 * A bucket holds tag bytes and slot numbers; the keys are in the slots. Many threads may use it at
 * once if they all look things up, all insert, or all remove. */
#ifndef EMBC_INDEX_H
#define EMBC_INDEX_H

#include "daemon/cache/hash.h"
#include "daemon/cache/slot.h"
#include "kernels/pool.h"

#include <stdbool.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    BUCKET_ENTRIES = 12,
    BUCKET_LOAD = 8, /* the most entries a bucket has on average */
};

struct bucket {
    uint8_t tags[BUCKET_ENTRIES]; /* 0: empty */
    uint32_t passed;              /* entries that found this bucket full and lie beyond it */
    uint32_t slots[BUCKET_ENTRIES];
};

struct index {
    struct bucket *buckets;
    uint64_t bucket_count;
    uint64_t seed;
};

static inline uint64_t index_seed(const struct index *index, uint32_t table) {
    return index->seed + table * UINT64_C(0xa0761d6478bd642f);
}

static inline uint64_t index_hash(const struct index *index, uint32_t table, uint64_t key) {
    return hash_key(key, index_seed(index, table));
}

static inline struct bucket *index_home(const struct index *index, uint64_t hash) {
    return &index->buckets[(hash >> 32) * index->bucket_count >> 32];
}

static inline uint8_t index_tag(uint64_t hash) {
    uint8_t tag = (uint8_t)(hash >> 24);
    return tag ? tag : 1;
}

/* A bit for each entry that has the tag. Other threads may be changing the bucket's tags. */
static inline uint32_t bucket_match(const struct bucket *bucket, uint8_t tag) {
    typedef uint64_t __attribute__((may_alias)) word;
    uint64_t low = __atomic_load_n((const word *)bucket, __ATOMIC_RELAXED);
    uint64_t high = __atomic_load_n((const word *)bucket + 1, __ATOMIC_RELAXED);
#ifdef __SSE2__
    __m128i tags = _mm_set_epi64x((int64_t)high, (int64_t)low);
    uint32_t bits = (uint32_t)_mm_movemask_epi8(_mm_cmpeq_epi8(tags, _mm_set1_epi8((char)tag)));
    return bits & ((1U << BUCKET_ENTRIES) - 1);
#else
    uint32_t bits = 0;
    for (unsigned i = 0; i < BUCKET_ENTRIES; i++)
        bits |= (uint32_t)((uint8_t)((i < 8 ? low : high) >> i % 8 * 8) == tag) << i;
    return bits;
#endif
}

/* Makes room for `slot_count` entries, entering the first `used` slots anew if it has to grow. */
bool index_reserve(struct index *, struct pool *, uint64_t slot_count, const struct slot *slots,
                   uint32_t used);
void index_free(struct index *);

uint32_t index_find(const struct index *, const struct slot *slots, uint32_t table, uint64_t key);
void index_insert(struct index *, uint64_t hash, uint32_t slot);
void index_remove(struct index *, uint64_t hash, uint32_t slot);

#endif
