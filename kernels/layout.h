/* The row layout: where a row's weights and state lie. The same bytes are in a slot on any back
 * end, in the RAM tier and on disk, so a change here is a change of store format.
 *
 * The arrays follow each other, weights first. Each is aligned to one of its values, or to four
 * where its width is a multiple of 4. Gaps are zero. */
#ifndef EMBC_LAYOUT_H
#define EMBC_LAYOUT_H

#include "protocol/base/table_spec.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MIN_SLOT_BYTES = 16, MAX_SLOT_BYTES = 3 * 4 * EMBC_MAX_DIM + 64 };

struct row_array {
    uint32_t offset; /* bytes from the start of the row */
    uint32_t width;  /* values; 0 where the optimizer has no such array */
    embc_dtype dtype;
};

/* All that a kernel needs to know of a table. Plain data, so that it can be copied to a device. */
struct row_layout {
    embc_optimizer optimizer;
    struct row_array weight;
    struct row_array states[MAX_STATES];
    uint32_t elementwise_states; /* how many of them, from the first, are as wide as `weight` */
    bool rowwise;                /* whether the next one is a row-wise scalar */
    uint32_t row_bytes;          /* what is stored */
    uint32_t slot_bytes;         /* row_bytes, padded; a multiple of MIN_SLOT_BYTES */
    embc_init init;
    float init_scale;
    float initial_states[MAX_STATES]; /* what each state array starts as, before rounding */
    uint64_t random_key;              /* from the seed and the table's name */
};

/* `spec` must be valid. */
struct row_layout row_layout_of(const char *table_name, const struct table_spec *spec);

/* Makes a row from fp32 values, rounding to nearest. A NULL state array gets its initial value. */
void row_pack(const struct row_layout *layout, const float *weight,
              const float *const states[MAX_STATES], void *row);

/* Widens a row, which need not be aligned, to fp32. NULL arrays are skipped. */
void row_unpack(const struct row_layout *layout, const void *row, float *weight,
                float *const states[MAX_STATES]);

/* Writes the row_bytes of a key's initial weights and state. */
void row_initialize(const struct row_layout *layout, uint64_t key, void *row);

#ifdef __cplusplus
}
#endif
#endif
