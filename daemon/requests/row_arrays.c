#include "daemon/requests/row_arrays.h"

#include "daemon/engine/buffers.h"
#include "protocol/base/optimizer.h"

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
