/* The inner loops that read gradients, compiled once for each instruction set. */
#ifndef EMBC_CPU_GRADIENTS_H
#define EMBC_CPU_GRADIENTS_H

#include "kernels/cpu/arrays.h"

enum { MAX_ROW_VECTORS = EMBC_MAX_DIM / LANES, GRADIENT_BYTES_IN_FLIGHT = 2048 };

/* Where the uses of one table's rows find their gradients. */
struct uses {
    const uint32_t *bags;
    const uint32_t *features; /* NULL if there is one, whose gradient is `values` */
    const float *scales;      /* NULL if all are 1 */
    const float *values;
    const struct span *gradients;
    const struct coefficients *coefficients;
    uint32_t last; /* the last use of the range of rows */
    bool plain;    /* there is one feature, and nothing to scale or clamp */
};

SHARED struct uses uses_of(const struct update_range *range, const struct coefficients *c) {
    const struct batch_table *table = range->table;
    return (struct uses){
        .bags = range->batch->use_bags,
        .features = table->feature_count > 1 ? range->batch->use_features : NULL,
        .scales = table->scaled ? range->batch->use_scales : NULL,
        .values = span_values(range->gradients[table->first_feature]),
        .gradients = range->gradients,
        .coefficients = c,
        .last = range->batch->row_uses[range->end] - 1,
        .plain = table->feature_count == 1 && !table->scaled && c->grad_scale == 1 &&
                 c->max_gradient == FP32_MAX,
    };
}

SHARED const float *gradient_of_use(const struct uses *uses, bool plain, uint32_t dim,
                                    uint32_t use) {
    const float *values = uses->values;
    if (!plain && uses->features) {
        const struct span *span = &uses->gradients[uses->features[use]];
        values = (const float *)(span->buffer->host + span->offset);
    }
    return values + (size_t)uses->bags[use] * dim;
}

/* Sums a block of columns over uses `first` to `end` into the row's vectors `g`. */
SHARED void sum_columns(const struct uses *uses, bool plain, uint32_t dim, uint32_t first,
                        uint32_t end, uint32_t column, uint32_t vectors, uint32_t count, lanes *g) {
    uint32_t ahead = prefetch_distance(dim * sizeof(float), GRADIENT_BYTES_IN_FLIGHT);
    uint32_t use = first;
    do {
        bool first_chunk = use == first;
        lanes sums[MAX_BLOCK_VECTORS];
        UNROLLED
        for (uint32_t v = 0; v < vectors; v++)
            sums[v] = lanes_of(0);
        for (uint32_t stop = lesser(use + SUM_CHUNK_USES, end); use < stop; use++) {
            if (column == 0)
                prefetch_bytes(gradient_of_use(uses, plain, dim, lesser(use + ahead, uses->last)),
                               dim * sizeof(float), true);
            const float *values = gradient_of_use(uses, plain, dim, use) + column;
            float scale = !plain && uses->scales ? uses->scales[use] : 1;
            UNROLLED
            for (uint32_t v = 0; v < vectors; v++) {
                lanes value = load_floats(values + v * LANES, count);
                sums[v] += plain ? value : scaled_gradient(uses->coefficients, value) * scale;
            }
        }
        UNROLLED
        for (uint32_t v = 0; v < vectors; v++)
            g[column / LANES + v] = first_chunk ? sums[v] : g[column / LANES + v] + sums[v];
    } while (use < end);
}

SHARED void sum_row(const struct uses *uses, bool plain, uint32_t dim, uint32_t first, uint32_t end,
                    lanes *g) {
    uint32_t column = 0;
    if (IS_FIXED(dim) && dim <= MAX_BLOCK_VECTORS * LANES) {
        sum_columns(uses, plain, dim, first, end, 0, dim / LANES, LANES, g);
        return;
    }
    for (; column + 4 * LANES <= dim; column += 4 * LANES)
        sum_columns(uses, plain, dim, first, end, column, 4, LANES, g);
    for (; column < dim; column += LANES)
        sum_columns(uses, plain, dim, first, end, column, 1, lesser(dim - column, LANES), g);
}

/* One copy serves every case that is not worth inlining. */
static __attribute__((noinline)) void sum_any_row(const struct uses *uses, uint32_t dim,
                                                  uint32_t first, uint32_t end, lanes *g) {
    if (uses->plain)
        sum_row(uses, true, dim, first, end, g);
    else
        sum_row(uses, false, dim, first, end, g);
}

/* As doubles, which neither overflow nor lose small values. */
static double squared_norm(const lanes *values, uint32_t dim) {
    typedef double wide __attribute__((vector_size(8 * LANES)));
    wide sums = {0};
    for (uint32_t column = 0; column < dim; column += LANES) {
        wide value = __builtin_convertvector(values[column / LANES], wide);
        sums += value * value;
    }
    double sum = 0;
    for (uint32_t lane = 0; lane < LANES; lane++)
        sum += sums[lane];
    return sum;
}

static double measure(const struct update_range *range) {
    struct uses uses = uses_of(range, &range->coefficients);
    uint32_t dim = range->table->layout->weight.width;
    const uint32_t *row_uses = range->batch->row_uses;
    lanes g[MAX_ROW_VECTORS];
    double sum = 0;
    for (uint32_t row = range->begin; row < range->end; row++) {
        sum_any_row(&uses, dim, row_uses[row], row_uses[row + 1], g);
        sum += squared_norm(g, dim);
    }
    return sum;
}

SHARED lane_bits magnitude_bits(const float *values, uint32_t count) {
    return lanes_to_bits(load_floats(values, count)) & 0x7FFFFFFFU;
}

static uint32_t largest_bits(const float *values, size_t count) {
    lane_bits most = {0};
    size_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES)
        most = bits_max(most, bits_max(magnitude_bits(values + at, LANES),
                                       magnitude_bits(values + at + LANES, LANES)));
    for (; at < count; at += LANES)
        most = bits_max(most, magnitude_bits(values + at, lesser(count - at, LANES)));
    uint32_t largest = 0;
    for (uint32_t lane = 0; lane < LANES; lane++)
        largest = most[lane] > largest ? most[lane] : largest;
    return largest;
}

#endif
