/* The planner's inner loops: the distinct keys of one part, and where each is used.
 * A part is small enough that its arrays stay in one core's cache. */
#ifndef EMBC_DEDUP_H
#define EMBC_DEDUP_H

#include <stdint.h>

/* What is known of each use of a row. Arrays that are not needed are NULL. */
struct use_arrays {
    uint32_t *bags;
    uint32_t *features;
    float *scales;
};

/* The entries that dedup_keys() needs in `table`. */
uint64_t dedup_table_size(uint32_t key_count);

struct dedup {
    uint32_t count;
    const uint64_t *source; /* [count]: may change at any time, or be `keys` */
    uint64_t *keys;         /* [count]: gets the keys as they were read */
    uint32_t *rows;         /* [count]: gets each key's number */
    uint64_t *distinct;     /* [count]: gets each number's key */
    uint32_t *table;
    uint64_t seed;
};

/* Numbers the distinct keys in order of first use, and returns how many there are. */
uint32_t dedup_keys(const struct dedup *);

struct transpose {
    uint32_t count;
    uint32_t row_count;
    uint32_t first_use;    /* the part's, in the batch */
    uint32_t first_row;    /* likewise */
    uint32_t *rows;        /* [count]: from dedup_keys(); first_row is added to each */
    uint32_t *starts;      /* [row_count]: gets where each row's uses begin in `out` */
    struct use_arrays in;  /* [count] */
    struct use_arrays out; /* the batch's */
};

/* Sorts the part's uses by row, in a stable order. Returns the most uses that one row has. */
uint32_t dedup_transpose(const struct transpose *);

#endif
