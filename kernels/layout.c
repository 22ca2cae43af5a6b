#include "kernels/layout.h"

#include "kernels/initial.h"
#include "protocol/base/optimizer.h"
#include "protocol/base/util.h"

#include <xxhash.h>

enum { CACHE_LINE_BYTES = 64 };

/* An array whose width is a multiple of 4 can be moved 4 values at a time. */
static struct row_array append_array(uint32_t *bytes, uint32_t width, embc_dtype dtype) {
    if (width == 0)
        return (struct row_array){.offset = *bytes};
    uint32_t offset = round_up(*bytes, dtype_bytes(dtype) * (width % 4 == 0 ? 4 : 1));
    *bytes = offset + width * dtype_bytes(dtype);
    return (struct row_array){offset, width, dtype};
}

/* Whole cache lines are faster, and worth up to a quarter more room. */
static uint32_t slot_bytes_for(uint32_t row_bytes) {
    uint32_t lines = round_up(row_bytes, CACHE_LINE_BYTES);
    return lines <= row_bytes + row_bytes / 4 ? lines : round_up(row_bytes, MIN_SLOT_BYTES);
}

struct row_layout row_layout_of(const char *table_name, const struct table_spec *spec) {
    struct row_layout layout = {
        .optimizer = spec->optimizer,
        .elementwise_states = elementwise_states(spec->optimizer),
        .rowwise = is_rowwise(spec->optimizer),
        .init = spec->init,
        .init_scale = (float)fmin(spec->init_scale, FP32_MAX),
        .random_key = XXH64(table_name, strlen(table_name), spec->seed),
    };
    layout.weight = append_array(&layout.row_bytes, spec->dim, spec->dtype);
    for (uint32_t s = 0; s < MAX_STATES; s++) {
        struct optimizer_state state = state_of(spec, s);
        layout.states[s] = append_array(&layout.row_bytes, state_width(spec, s),
                                        state.rowwise ? EMBC_FP32 : spec->state_dtype);
        if (state.starts_at_accumulator)
            layout.initial_states[s] = (float)fmin(spec->initial_accumulator, FP32_MAX);
    }
    layout.slot_bytes = slot_bytes_for(layout.row_bytes);
    return layout;
}

static void pack_array(struct row_array array, const float *values, char *row) {
    char *to = row + array.offset;
    if (array.dtype == EMBC_FP32) {
        memcpy(to, values, array.width * sizeof *values);
        return;
    }
    for (uint32_t i = 0; i < array.width; i++) {
        uint16_t half = narrow_nearest(array.dtype, values[i]);
        memcpy(to + i * sizeof half, &half, sizeof half);
    }
}

static void unpack_array(struct row_array array, const char *row, float *values) {
    const char *from = row + array.offset;
    if (array.dtype == EMBC_FP32) {
        memcpy(values, from, array.width * sizeof *values);
        return;
    }
    for (uint32_t i = 0; i < array.width; i++) {
        uint16_t half;
        memcpy(&half, from + i * sizeof half, sizeof half);
        values[i] = widen(array.dtype, half);
    }
}

static void fill_array(struct row_array array, float value, char *row) {
    uint32_t bytes = dtype_bytes(array.dtype);
    for (uint32_t i = 0; i < array.width; i++)
        pack_array((struct row_array){array.offset + i * bytes, 1, array.dtype}, &value, row);
}

void row_pack(const struct row_layout *layout, const float *weight,
              const float *const states[MAX_STATES], void *row) {
    uint32_t weight_bytes = layout->weight.width * dtype_bytes(layout->weight.dtype);
    pack_array(layout->weight, weight, row);
    memset((char *)row + weight_bytes, 0, layout->row_bytes - weight_bytes);
    for (uint32_t s = 0; s < MAX_STATES; s++) {
        if (states && states[s])
            pack_array(layout->states[s], states[s], row);
        else if (layout->initial_states[s] != 0)
            fill_array(layout->states[s], layout->initial_states[s], row);
    }
}

void row_unpack(const struct row_layout *layout, const void *row, float *weight,
                float *const states[MAX_STATES]) {
    if (weight)
        unpack_array(layout->weight, row, weight);
    for (uint32_t s = 0; states && s < MAX_STATES; s++)
        if (states[s])
            unpack_array(layout->states[s], row, states[s]);
}

void row_initialize(const struct row_layout *layout, uint64_t key, void *row) {
    float weights[EMBC_MAX_DIM];
    for (uint32_t block = 0; block * INITIAL_BLOCK < layout->weight.width; block++)
        initial_weights(layout, key, block, &weights[block * INITIAL_BLOCK]);
    row_pack(layout, weights, NULL, row);
}
