/* The lookup's inner loops, compiled once for each instruction set. A bag is summed in the order
 * of its keys, a block of columns at a time, in registers. */
#ifndef EMBC_CPU_GATHER_H
#define EMBC_CPU_GATHER_H

#include "kernels/cpu/arrays.h"

enum { GATHER_BYTES_IN_FLIGHT = 8192, OUTPUTS_AHEAD = 4 };

/* In the specialised loops all of these are compile-time constants. */
struct gather_shape {
    uint32_t dim;
    embc_dtype dtype;
    bool weighted;
    bool aligned;
};

struct gather {
    struct gather_shape shape;
    const char *memory;
    const uint64_t *places;
    const uint32_t *key_rows;
    const float *key_weights;
    uint32_t ahead;
    uint32_t last_key;
};

struct bag {
    uint32_t first_key;
    uint32_t end_key;
    float scale;
    float *output;
};

SHARED const char *row_of_key(const struct gather *g, uint32_t key) {
    return g->memory + g->places[g->key_rows[key]];
}

SHARED void prefetch_key(const struct gather *g, uint32_t key) {
    prefetch_bytes(row_of_key(g, lesser(key, g->last_key)),
                   g->shape.dim * dtype_bytes(g->shape.dtype), g->shape.aligned);
}

SHARED void pool_columns(const struct gather *g, struct bag bag, uint32_t column, uint32_t vectors,
                         uint32_t count) {
    lanes sums[MAX_BLOCK_VECTORS];
    /* Adding to -0 changes nothing, not even the sign of a zero. */
    UNROLLED
    for (uint32_t v = 0; v < vectors; v++)
        sums[v] = lanes_of(bag.first_key < bag.end_key ? -0.0F : 0.0F);
    for (uint32_t key = bag.first_key; key < bag.end_key; key++) {
        if (column == 0)
            prefetch_key(g, key + g->ahead);
        const char *row = row_of_key(g, key);
        UNROLLED
        for (uint32_t v = 0; v < vectors; v++) {
            lanes value = load_array(row, g->shape.dtype, column + v * LANES, count);
            sums[v] += g->shape.weighted ? value * g->key_weights[key] : value;
        }
    }
    UNROLLED
    for (uint32_t v = 0; v < vectors; v++)
        store_floats(bag.output + column + v * LANES, count, sums[v] * bag.scale);
}

SHARED void pool_bag(const struct gather *g, struct bag bag) {
    uint32_t dim = g->shape.dim;
    uint32_t column = 0;
    if (IS_FIXED(dim) && dim % LANES == 0 && dim <= MAX_BLOCK_VECTORS * LANES) {
        pool_columns(g, bag, 0, dim / LANES, LANES);
        return;
    }
    for (; column + 4 * LANES <= dim; column += 4 * LANES)
        pool_columns(g, bag, column, 4, LANES);
    for (; column < dim; column += LANES)
        pool_columns(g, bag, column, 1, lesser(dim - column, LANES));
}

SHARED void gather_shaped(const struct bag_range *range, struct gather_shape shape) {
    const struct batch *batch = range->batch;
    const struct batch_feature *feature = range->feature;
    bool mean = feature->pooling == EMBC_MEAN;
    const uint32_t *offsets =
        feature->pooling == EMBC_NONE ? NULL : batch->offsets + feature->first_offset;
    uint32_t first_key = offsets ? offsets[range->begin] : range->begin;
    uint32_t end_key = offsets ? offsets[range->end] : range->end;
    if (first_key == end_key) {
        memset(range->output + (size_t)range->begin * shape.dim, 0,
               (size_t)(range->end - range->begin) * shape.dim * sizeof(float));
        return;
    }
    const struct gather g = {
        .shape = shape,
        .memory = range->memory,
        .places = range->places,
        .key_rows = batch->key_rows + feature->first_key,
        .key_weights = shape.weighted ? batch->key_weights + feature->first_key : NULL,
        .ahead = prefetch_distance(shape.dim * dtype_bytes(shape.dtype), GATHER_BYTES_IN_FLIGHT),
        .last_key = end_key - 1,
    };
    for (uint32_t key = first_key; key < lesser(first_key + g.ahead, end_key); key++)
        prefetch_key(&g, key);
    struct bag bag = {.end_key = first_key,
                      .output = range->output + (size_t)range->begin * shape.dim};
    for (uint32_t b = range->begin, end = range->end; b < end; b++, bag.output += shape.dim) {
        prefetch_bytes(bag.output + OUTPUTS_AHEAD * shape.dim, shape.dim * sizeof(float), true);
        bag.first_key = bag.end_key;
        bag.end_key = offsets ? offsets[b + 1] : b + 1;
        uint32_t length = bag.end_key - bag.first_key;
        bag.scale = mean && length > 1 ? 1.0F / (float)length : 1.0F;
        pool_bag(&g, bag);
    }
}

static void gather(const struct bag_range *range) {
    const struct row_layout *layout = range->batch->tables[range->feature->table].layout;
    struct gather_shape shape = {layout->weight.width, layout->weight.dtype,
                                 range->feature->weighted, layout->slot_bytes % LINE_BYTES == 0};
    bool plain = SPECIALISED && shape.dtype == EMBC_FP32 && !shape.weighted;
    bool common = plain && shape.aligned;
    if (plain && shape.dim == 4) /* its MIN_SLOT_BYTES never reach into a second line */
        gather_shaped(range, (struct gather_shape){4, EMBC_FP32, false, true});
    else if (plain && shape.dim == 8)
        gather_shaped(range, (struct gather_shape){8, EMBC_FP32, false, false});
    else if (common && shape.dim == 16)
        gather_shaped(range, (struct gather_shape){16, EMBC_FP32, false, true});
    else if (common && shape.dim == 32)
        gather_shaped(range, (struct gather_shape){32, EMBC_FP32, false, true});
    else if (common && shape.dim == 64)
        gather_shaped(range, (struct gather_shape){64, EMBC_FP32, false, true});
    else if (common && shape.dim == 128)
        gather_shaped(range, (struct gather_shape){128, EMBC_FP32, false, true});
    else
        gather_shaped(range, shape);
}

#endif
