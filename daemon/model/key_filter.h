/* A Bloom filter with one hash function, over the keys of a model's tables. */
#ifndef EMBC_KEY_FILTER_H
#define EMBC_KEY_FILTER_H

#include <stdbool.h>
#include <stdint.h>

struct key_filter {
    uint8_t *bits; /* zeroed at first */
    uint32_t bytes;
};

static inline uint64_t key_filter_bit(const struct key_filter *filter, uint32_t store_id,
                                      uint64_t key) {
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t hash = (key + store_id * odd) * odd;
    return ((hash ^ hash >> 32) * odd >> 32) * filter->bytes >> 29;
}

static inline void key_filter_add(struct key_filter *filter, uint32_t store_id, uint64_t key) {
    uint64_t bit = key_filter_bit(filter, store_id, key);
    filter->bits[bit / 8] |= (uint8_t)(1 << bit % 8);
}

static inline bool key_filter_may_have(const struct key_filter *filter, uint32_t store_id,
                                       uint64_t key) {
    uint64_t bit = key_filter_bit(filter, store_id, key);
    return filter->bits[bit / 8] >> bit % 8 & 1;
}

#endif
