/* Keys that have no row, the order in which a table's keys expire, and how far that has got. The
 * engine, compactions and imports all decide by age_is_below(). */
#ifndef EMBC_EXPIRY_H
#define EMBC_EXPIRY_H

#include <stdbool.h>
#include <stdint.h>

enum { ABSENCE_COUNT_BITS = 20 };

/* What is kept of a key that has no row. It hides the key's older entries, as a row does. */
struct absence {
    uint64_t count : ABSENCE_COUNT_BITS; /* of its steps so far, if it waits to be admitted */
    /* The serial number of its last deletion, among those of its table and from 1, or else 0. */
    uint64_t deletion : 64 - ABSENCE_COUNT_BITS;
};

/* A place in the order of expiry: by stamp, and then by the rank of the key. */
struct age {
    uint64_t stamp;
    uint64_t rank;
};

/* A table's watermarks, which only rise. All zeros lets nothing expire. A commit manifest stores
 * this as it is, so its layout is part of the format. */
struct expiry {
    struct age rows;    /* the rows below this have expired */
    struct age waiting; /* and so have the counts of the waiting keys below this */
    uint64_t deletions; /* the deletions up to this serial number are forgotten */
};

/* SplitMix64, so no two keys have the same rank. The constant makes it independent of the key's
 * shard. It is part of the format. */
static inline uint64_t key_rank(uint64_t key) {
    key += UINT64_C(0x9e3779b97f4a7c15);
    key = (key ^ key >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    key = (key ^ key >> 27) * UINT64_C(0x94d049bb133111eb);
    return key ^ key >> 31;
}

static inline bool age_is_below(uint64_t key, uint64_t stamp, struct age watermark) {
    return stamp == watermark.stamp ? key_rank(key) < watermark.rank : stamp < watermark.stamp;
}

static inline bool age_before(struct age a, struct age b) {
    return a.stamp == b.stamp ? a.rank < b.rank : a.stamp < b.stamp;
}

static inline struct age age_max(struct age a, struct age b) {
    return age_before(a, b) ? b : a;
}

#endif
