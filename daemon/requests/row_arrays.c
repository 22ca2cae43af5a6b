#include "daemon/requests/row_arrays.h"

#include "daemon/engine/buffers.h"
#include "protocol/base/optimizer.h"
#include "protocol/validate.h"

#include <inttypes.h>
#include <string.h>

embc_status row_arrays_resolve(struct job *job, const struct table_info *table,
                               struct row_arrays *arrays) {
    const struct connection *connection = job->connection;
    const struct rows_request *rows = &job->request.rows;
    const struct optimizer_traits *traits = &optimizer_traits[table->spec.optimizer];
    embc_error *error = &job->error;
    uint64_t count = rows->count;
    TRY(buffers_array(connection, rows->keys, count * sizeof(uint64_t), "keys", &arrays->keys,
                      error));
    TRY(buffers_array(connection, rows->stamps, count * sizeof(uint64_t), "stamps", &arrays->stamps,
                      error));
    TRY(buffers_array(connection, rows->weight, count * table->spec.dim * sizeof(float), "weight",
                      &arrays->weight, error));
    for (uint32_t s = 0; s < MAX_STATES; s++) {
        if (s >= state_count(&table->spec) && rows->states[s].buffer)
            return FAIL(error, EMBC_INVALID, "table \"%s\" uses %s, which has %u state arrays",
                        table->name, traits->name, state_count(&table->spec));
        TRY(buffers_array(connection, rows->states[s],
                          count * state_width(&table->spec, s) * sizeof(float),
                          state_of(&table->spec, s).name, &arrays->states[s], error));
    }
    return EMBC_OK;
}

void row_arrays_fill(const struct row_arrays *arrays, uint64_t at, const struct row_layout *layout,
                     const void *row) {
    float *states[MAX_STATES];
    for (uint32_t s = 0; s < MAX_STATES; s++)
        states[s] = arrays->states[s] ? arrays->states[s] + at * layout->states[s].width : NULL;
    row_unpack(layout, row, arrays->weight ? arrays->weight + at * layout->weight.width : NULL,
               states);
}

embc_status row_arrays_check(const struct table_info *table, const struct row_arrays *values,
                             uint64_t first, uint64_t count, embc_error *error) {
    const struct table_spec *spec = &table->spec;
    TRY(validate_values("weight", values->weight, first, count, spec->dim, false, error));
    for (uint32_t s = 0; s < state_count(spec); s++)
        if (values->states[s])
            TRY(validate_values(state_of(spec, s).name, values->states[s], first, count,
                                state_width(spec, s), state_of(spec, s).never_negative, error));
    for (uint64_t i = 0; values->stamps && i < count; i++)
        if (values->stamps[i] > table->step)
            return FAIL(error, EMBC_INVALID,
                        "stamps[%" PRIu64 "] is %" PRIu64 ", but table \"%s\" is at step %" PRIu64,
                        first + i, values->stamps[i], table->name, table->step);
    return EMBC_OK;
}

static float *copy_values(float *to, const float *array, uint64_t at, uint32_t width) {
    return array ? memcpy(to, array + at * width, width * sizeof *to) : NULL;
}

embc_status row_arrays_pack(const struct row_arrays *given, uint64_t at,
                            const struct table_info *table, const struct row_layout *layout,
                            void *row, uint64_t *stamp, embc_error *error) {
    float values[1 + MAX_STATES][EMBC_MAX_DIM];
    *stamp = given->stamps ? given->stamps[at] : table->step;
    struct row_arrays copy = {
        .stamps = stamp, .weight = copy_values(values[0], given->weight, at, layout->weight.width)};
    for (uint32_t s = 0; s < MAX_STATES; s++)
        copy.states[s] = copy_values(values[1 + s], given->states[s], at, layout->states[s].width);
    TRY(row_arrays_check(table, &copy, at, 1, error));
    row_pack(layout, copy.weight, (const float *const *)copy.states, row);
    return EMBC_OK;
}
