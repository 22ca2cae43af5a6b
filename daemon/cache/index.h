/* The index from (table, key) to slot: open addressing over buckets of one cache line, with
 * overflow counts in place of tombstones, as in Folly's F14.
 * A bucket holds tag bytes and slot numbers; the keys are in the slots. Many threads may look
 * things up while none changes it. */
#ifndef EMBC_INDEX_H
#define EMBC_INDEX_H

#include "daemon/cache/hash.h"
#include "daemon/cache/slot.h"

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

/* A bit for each entry that has the tag. */
static inline uint32_t bucket_match(const struct bucket *bucket, uint8_t tag) {
#ifdef __SSE2__
    __m128i tags = _mm_load_si128((const __m128i *)bucket);
    uint32_t bits = (uint32_t)_mm_movemask_epi8(_mm_cmpeq_epi8(tags, _mm_set1_epi8((char)tag)));
    return bits & ((1U << BUCKET_ENTRIES) - 1);
#else
    uint32_t bits = 0;
    for (unsigned i = 0; i < BUCKET_ENTRIES; i++)
        bits |= (uint32_t)(bucket->tags[i] == tag) << i;
    return bits;
#endif
}

/* Makes room for `slot_count` entries, entering the first `used` slots anew if it has to grow. */
bool index_reserve(struct index *, uint64_t slot_count, const struct slot *slots, uint32_t used);
void index_free(struct index *);

uint32_t index_find(const struct index *, const struct slot *slots, uint32_t table, uint64_t key);
void index_insert(struct index *, uint64_t hash, uint32_t slot);
void index_remove(struct index *, uint64_t hash, uint32_t slot);

#endif
