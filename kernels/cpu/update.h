/* The update's inner loops, compiled once for each instruction set: a row's gradient is summed and
 * applied in one visit, while later rows are on their way from memory. */
#ifndef EMBC_CPU_UPDATE_H
#define EMBC_CPU_UPDATE_H

#include "kernels/cpu/gradients.h"
#include "protocol/base/optimizer.h"

enum { UPDATE_BYTES_IN_FLIGHT = 3072, TOUCH_ROWS = 8 };

/* A table's layout and settings. In the specialised loops all are compile-time constants. */
struct row_shape {
    embc_optimizer optimizer;
    uint32_t dim;
    embc_dtype dtype;
    embc_dtype state_dtype;
    uint32_t state_offsets[MAX_STATES];
    uint32_t bytes;
    bool aligned;
    bool max_norm;
    bool per_row_step;
};

/* Runs the statement with each `column`. Unrolled where the dim is fixed, so that a row stays in
 * registers. */
#define FOR_COLUMNS(dim, statement)                                                                \
    do {                                                                                           \
        if (IS_FIXED(dim)) {                                                                       \
            UNROLLED                                                                               \
            for (uint32_t column = 0; column < (dim); column += LANES)                             \
                (statement);                                                                       \
        } else {                                                                                   \
            for (uint32_t column = 0; column < (dim); column += LANES)                             \
                (statement);                                                                       \
        }                                                                                          \
    } while (0)

/* Adds the weight decay to `g`, and gives its squares. */
SHARED lanes decay_columns(const struct row_shape *shape, const struct coefficients *c,
                           const char *row, uint32_t column, lanes *g) {
    lanes weight = load_array(row, shape->dtype, column, lesser(shape->dim - column, LANES));
    lanes decayed = g[column / LANES] = decayed_gradient(c, g[column / LANES], weight);
    return decayed * decayed;
}

/* Adds the weight decay to `g`, and advances the row's scalar. */
SHARED float decay_rowwise(const struct row_shape *shape, const struct coefficients *c,
                           struct update_rate rate, char *row, lanes *g) {
    lanes squares = lanes_of(0);
    FOR_COLUMNS(shape->dim, squares += decay_columns(shape, c, row, column, g));
    float *scalar = (float *)(row + shape->state_offsets[elementwise_states(shape->optimizer)]);
    return rowwise_factor(shape->optimizer, c, rate, lanes_sum(squares), shape->dim, scalar);
}

static void store_within_max_norm(char *row, embc_dtype dtype, uint32_t dim, double factor,
                                  lanes *weights, uint64_t noise) {
    for (uint32_t column = 0; column < dim; column += LANES) {
        lanes weight = weights[column / LANES];
        for (uint32_t lane = 0; lane < LANES; lane++)
            weight[lane] = (float)(weight[lane] * factor);
        store_array(row, dtype, column, lesser(dim - column, LANES), weight, noise, 0);
    }
}

SHARED void prefetch_column(const char *array, embc_dtype dtype, uint32_t column) {
    if (column * dtype_bytes(dtype) % LINE_BYTES == 0)
        __builtin_prefetch(array + column * dtype_bytes(dtype), 0, 2);
}

/* A core has few lines in flight, so a whole row's prefetches at once would stall it, and then
 * leave memory idle during the arithmetic. Each column fetches its own share of a later row. */
SHARED void prefetch_columns(const struct row_shape *shape, const char *later, uint32_t column) {
    prefetch_column(later, shape->dtype, column);
    for (uint32_t state = 0; state < elementwise_states(shape->optimizer); state++)
        prefetch_column(later + shape->state_offsets[state], shape->state_dtype, column);
}

/* With max_norm, the new weights wait in `g` until their norm is known. */
SHARED void update_columns(const struct row_shape *shape, const struct coefficients *c, char *row,
                           const char *later, uint32_t column, lanes *g, struct update_rate rate,
                           float factor, uint64_t noise) {
    prefetch_columns(shape, later, column);
    bool rowwise = is_rowwise(shape->optimizer);
    uint32_t states = elementwise_states(shape->optimizer);
    uint32_t count = lesser(shape->dim - column, LANES);
    char *first = row + shape->state_offsets[0];
    char *second = row + shape->state_offsets[1];
    struct element e = {.weight = load_array(row, shape->dtype, column, count)};
    if (states > 0)
        e.states[0] = load_array(first, shape->state_dtype, column, count);
    if (states > 1)
        e.states[1] = load_array(second, shape->state_dtype, column, count);
    lanes sum = g[column / LANES];
    update_element(shape->optimizer, rowwise, c, rate,
                   rowwise ? sum : decayed_gradient(c, sum, e.weight), factor, &e);
    if (shape->max_norm)
        g[column / LANES] = e.weight;
    else
        store_array(row, shape->dtype, column, count, e.weight, noise, 0);
    if (states > 0)
        store_array(first, shape->state_dtype, column, count, e.states[0], noise, 1);
    if (states > 1)
        store_array(second, shape->state_dtype, column, count, e.states[1], noise, 2);
}

SHARED void update_row(const struct row_shape *shape, const struct coefficients *c, char *row,
                       const char *later, lanes *g, uint64_t noise) {
    if (is_rowwise(shape->optimizer) || shape->per_row_step || !shape->aligned)
        __builtin_prefetch(later + shape->bytes - 1, 0, 2);
    struct update_rate rate = c->rate;
    if (shape->per_row_step)
        rate = advance_row_step(c, (float *)(row + shape->state_offsets[STEP_STATE]));
    float factor = is_rowwise(shape->optimizer) ? decay_rowwise(shape, c, rate, row, g) : 0;
    FOR_COLUMNS(shape->dim, update_columns(shape, c, row, later, column, g, rate, factor, noise));
    if (shape->max_norm)
        store_within_max_norm(row, shape->dtype, shape->dim,
                              max_norm_factor(c, squared_norm(g, shape->dim)), g, noise);
}

/* Where pages are small, as under many hypervisors, each row costs a walk of the page tables.
 * Walks overlap only if they are started close together, and a row's update is too long for that.
 */
SHARED void touch_pages(const char *memory, const uint64_t *places, uint32_t begin, uint32_t end,
                        uint32_t row_bytes) {
    for (uint32_t row = begin; row < end; row++) {
        __builtin_prefetch(memory + places[row], 0, 2);
        __builtin_prefetch(memory + places[row] + row_bytes - 1, 0, 2);
    }
}

SHARED void update_shaped(const struct update_range *range, const struct row_shape *shape,
                          lanes *g) {
    /* Copies, which the compiler can keep in registers across the stores to rows. */
    const struct coefficients c = range->coefficients;
    const struct uses uses = uses_of(range, &c);
    const struct uses passed_uses = uses_of(range, &range->coefficients);
    char *memory = range->memory;
    const uint64_t *places = range->places;
    const uint32_t *row_uses = range->batch->row_uses;
    const uint64_t *row_keys = range->batch->row_keys;
    uint32_t end = range->end;

    bool rounds = shape->dtype != EMBC_FP32 || shape->state_dtype != EMBC_FP32;
    uint32_t ahead = prefetch_distance(shape->bytes, UPDATE_BYTES_IN_FLIGHT);
    touch_pages(memory, places, range->begin, lesser(range->begin + TOUCH_ROWS + ahead, end),
                shape->bytes);
    for (uint32_t row = range->begin; row < lesser(range->begin + ahead, end); row++)
        prefetch_bytes(memory + places[row], shape->bytes, shape->aligned);
    for (uint32_t row = range->begin; row < end; row++) {
        if ((row - range->begin) % TOUCH_ROWS == 0)
            touch_pages(memory, places, row + TOUCH_ROWS + ahead,
                        lesser(row + 2 * TOUCH_ROWS + ahead, end), shape->bytes);
        const char *later = memory + places[lesser(row + ahead, end - 1)];
        uint64_t noise = rounds ? row_noise(c.noise, row_keys[row]) : 0;
        if (IS_FIXED(shape->dim) && shape->dim <= MAX_BLOCK_VECTORS * LANES) {
            lanes in_registers[MAX_BLOCK_VECTORS] = {0};
            if (uses.plain)
                sum_row(&uses, true, shape->dim, row_uses[row], row_uses[row + 1], in_registers);
            else
                sum_row(&uses, false, shape->dim, row_uses[row], row_uses[row + 1], in_registers);
            update_row(shape, &c, memory + places[row], later, in_registers, noise);
        } else {
            sum_any_row(&passed_uses, shape->dim, row_uses[row], row_uses[row + 1], g);
            update_row(shape, &c, memory + places[row], later, g, noise);
        }
    }
}

SHARED void update_fp32(const struct update_range *range, embc_optimizer optimizer, uint32_t dim,
                        lanes *g) {
    uint32_t array = dim * sizeof(float);
    const struct row_shape shape = {
        .optimizer = optimizer,
        .dim = dim,
        .state_offsets = {array, 2 * array},
        .bytes =
            array * (1 + elementwise_states(optimizer)) + is_rowwise(optimizer) * sizeof(float),
        .aligned = true,
    };
    update_shaped(range, &shape, g);
}

SHARED void update_with(const struct update_range *range, embc_optimizer optimizer, lanes *g) {
    const struct row_layout *layout = range->table->layout;
    bool narrow_state = layout->states[0].dtype != EMBC_FP32;
    const struct row_shape shape = {
        .optimizer = optimizer,
        .dim = layout->weight.width,
        .dtype = layout->weight.dtype,
        .state_dtype = narrow_state ? EMBC_BF16 : EMBC_FP32,
        .state_offsets = {layout->states[0].offset, layout->states[1].offset,
                          layout->states[2].offset},
        .bytes = layout->row_bytes,
        .aligned = layout->slot_bytes % LINE_BYTES == 0,
        .max_norm = range->coefficients.max_norm > 0,
        .per_row_step = optimizer_traits[optimizer].has_betas && layout->states[STEP_STATE].width,
    };
    bool common = SPECIALISED && shape.dtype == EMBC_FP32 && !narrow_state && shape.aligned &&
                  !shape.max_norm && !shape.per_row_step;
    if (common && shape.dim == 32)
        update_fp32(range, optimizer, 32, g);
    else if (common && shape.dim == 64)
        update_fp32(range, optimizer, 64, g);
    else if (common && shape.dim == 128)
        update_fp32(range, optimizer, 128, g);
    else
        update_shaped(range, &shape, g);
}

static void update(const struct update_range *range) {
    lanes g[MAX_ROW_VECTORS];
    switch (range->table->layout->optimizer) {
    case EMBC_SGD:
        update_with(range, EMBC_SGD, g);
        break;
    case EMBC_ADAGRAD:
        update_with(range, EMBC_ADAGRAD, g);
        break;
    case EMBC_ROWWISE_ADAGRAD:
        update_with(range, EMBC_ROWWISE_ADAGRAD, g);
        break;
    case EMBC_PARTIAL_ROWWISE_ADAM:
        update_with(range, EMBC_PARTIAL_ROWWISE_ADAM, g);
        break;
    case EMBC_ADAM:
    case EMBC_SPARSE_ADAM: /* they differ in their coefficients alone */
        update_with(range, EMBC_ADAM, g);
        break;
    case EMBC_FTRL:
        update_with(range, EMBC_FTRL, g);
        break;
    }
}

#endif
