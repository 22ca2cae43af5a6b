/* A plan as the kernels see it: the keys of some features, their distinct rows, and the transpose,
 * which lists the uses of each row. It does not say where rows are cached, and its arrays never
 * change once made. All arrays are in host memory.
 */
#ifndef EMBC_BATCH_H
#define EMBC_BATCH_H

#include "kernels/layout.h"

struct batch_table {
    const struct row_layout *layout;
    uint32_t first_row; /* the tables' rows follow each other, in order */
    uint32_t row_count;
    uint32_t feature_count;
    uint32_t first_feature; /* the lowest index among its features */
    bool scaled;            /* one of its features has weights, or pools by mean */
};

struct batch_feature {
    uint32_t table; /* index into `tables` */
    embc_pooling pooling;
    bool weighted;
    uint32_t first_key; /* into the per-key arrays, where a table's features lie together */
    uint32_t key_count;
    uint32_t bag_count;    /* equals key_count with EMBC_NONE */
    uint32_t first_offset; /* into `offsets`; unused with EMBC_NONE */
};

struct batch {
    uint32_t table_count;
    uint32_t feature_count;
    uint32_t key_count;
    uint32_t row_count;
    uint32_t offset_count;
    struct batch_table *tables;
    struct batch_feature *features;

    /* The first three of these are NULL in a batch that is for a step alone. */
    uint32_t *offsets;  /* bag_count + 1 for each pooled feature, from 0 to its key_count */
    uint32_t *key_rows; /* [key_count]: each key's row */
    float *key_weights; /* [key_count], set for weighted features; NULL if there is none */
    uint64_t *row_keys; /* [row_count] */

    /* The transpose; all NULL in a batch that is for a lookup alone. Row r is used at
     * row_uses[r] up to row_uses[r + 1], in the order of the request. */
    uint32_t *row_uses;     /* [row_count + 1] */
    uint32_t *use_bags;     /* [key_count]: which row of its feature's gradient */
    uint32_t *use_features; /* [key_count], set for tables of several features; else may be NULL */
    /* [key_count], set for scaled tables: the key's weight, over its bag's length for mean. */
    float *use_scales;

    /* The caller raises this whenever it changes the `places` that it passes with the batch, so
     * that a device need not be sent the same ones twice. With 0 they are sent every time. */
    uint64_t places_version;
    void *attachment; /* private to the back end, between attach() and detach() */
};

#endif
