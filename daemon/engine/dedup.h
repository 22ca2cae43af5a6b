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

/* Numbers the distinct keys in order of first use, and returns how many there are. `rows` gets each
 * key's number. `rows` and `distinct` have room for `count`. */
uint32_t dedup_keys(const uint64_t *keys, uint32_t count, uint64_t seed, uint32_t *table,
                    uint32_t *rows, uint64_t *distinct);

/* For the uses from `begin` to `end`, which `rows` numbers from 0: sets starts[r] to where row r's
 * uses begin in that range, sorts them there from `in` to `out` in a stable order, and adds
 * `first_row` to `rows`. Returns the most uses that one row has. */
uint32_t dedup_transpose(uint32_t *rows, uint32_t begin, uint32_t end, uint32_t first_row,
                         uint32_t row_count, uint32_t *starts, struct use_arrays in,
                         struct use_arrays out);

#endif
