/* Reading and writing rows by key, a chunk at a time. */
#include "client/lib/rows.h"

#include "client/lib/client.h"
#include "protocol/base/optimizer.h"
#include "protocol/base/util.h"
#include "protocol/options.h"
#include "protocol/validate.h"

#include <string.h>

struct columns columns_of(const struct row_set *rows) {
    return (struct columns){{rows->keys, rows->stamps, rows->weight, rows->states[0],
                             rows->states[1], rows->states[2]}};
}

struct row_set rows_of(const struct columns *columns, size_t count) {
    const void *const *arrays = columns->arrays;
    return (struct row_set){
        .count = count,
        .keys = arrays[COLUMN_KEYS],
        .stamps = arrays[COLUMN_STAMPS],
        .weight = arrays[COLUMN_WEIGHT],
        .states = {arrays[COLUMN_STATES], arrays[COLUMN_STATES + 1], arrays[COLUMN_STATES + 2]}};
}

size_t column_bytes(const struct table_spec *spec, enum column column) {
    if (column < COLUMN_WEIGHT)
        return sizeof(uint64_t);
    return sizeof(float) *
           (column == COLUMN_WEIGHT ? spec->dim : state_width(spec, column - COLUMN_STATES));
}

const char *column_name(const struct table_spec *spec, enum column column) {
    static const char *const names[] = {"keys", "stamps", "weight"};
    return column < COLUMN_STATES ? names[column] : state_of(spec, column - COLUMN_STATES).name;
}

bool column_is_scalar(const struct table_spec *spec, enum column column) {
    if (column < COLUMN_STATES)
        return column != COLUMN_WEIGHT;
    return state_of(spec, column - COLUMN_STATES).rowwise;
}

struct extent *column_extent(struct rows_request *request, enum column column) {
    struct extent *extents[] = {&request->keys,      &request->stamps,    &request->weight,
                                &request->states[0], &request->states[1], &request->states[2]};
    return extents[column];
}

embc_status rows_check(const struct table_spec *spec, const struct row_set *rows,
                       uint64_t first_row, embc_error *error) {
    struct columns columns = columns_of(rows);
    for (enum column column = COLUMN_WEIGHT; column < COLUMN_COUNT; column++) {
        const char *name = column_name(spec, column);
        if (!columns.arrays[column] || !name)
            continue;
        bool squares =
            column >= COLUMN_STATES && state_of(spec, column - COLUMN_STATES).never_negative;
        TRY(validate_values(name, columns.arrays[column], first_row, rows->count,
                            (uint32_t)(column_bytes(spec, column) / sizeof(float)), squares,
                            error));
    }
    return EMBC_OK;
}

embc_status rows_request(embc_client *client, const struct table_spec *spec,
                         struct request *request, const struct columns *columns, size_t first,
                         embc_error *error) {
    struct parcel parcels[COLUMN_COUNT];
    size_t count = 0;
    for (enum column column = 0; column < COLUMN_COUNT; column++) {
        size_t row_bytes = column_bytes(spec, column);
        if (columns->arrays[column])
            parcels[count++] = (struct parcel){
                .array = (const char *)columns->arrays[column] + first * row_bytes,
                .bytes = request->rows.count * row_bytes,
                .extent = column_extent(&request->rows, column),
                .is_output = request->type == MESSAGE_READ && column != COLUMN_KEYS};
    }
    struct call call = {0};
    embc_status status = buffers_place(client, &call, parcels, count, &call.staging, error);
    if (!status)
        status = call_run(client, &call, request, error);
    for (size_t i = 0; !status && i < count; i++)
        if (parcels[i].is_output && parcels[i].staged)
            memcpy((void *)parcels[i].array, parcels[i].staged, parcels[i].bytes);
    call_end(client, &call);
    return status;
}

embc_status rows_move(const embc_table *table, enum message_type type, const struct row_set *rows,
                      embc_error *error) {
    struct request request = {.type = type};
    TRY(table_id(NULL, table, &request.rows.table, error));
    if (!rows->count) /* still says whether the table and the daemon are there */
        return embc_describe(table, &(embc_table_info){0}, error);
    if (!rows->keys || (type == MESSAGE_WRITE && !rows->weight))
        return FAIL(error, EMBC_INVALID, "the rows have no %s", rows->keys ? "weight" : "keys");
    struct columns columns = columns_of(rows);
    size_t row_bytes = 0;
    for (enum column column = 0; column < COLUMN_COUNT; column++) {
        if (columns.arrays[column] && !column_name(&table->spec, column))
            return FAIL(error, EMBC_INVALID, "table \"%s\" has no state array %d", table->name,
                        column - COLUMN_STATES);
        row_bytes += column_bytes(&table->spec, column);
    }
    if (type == MESSAGE_WRITE)
        TRY(rows_check(&table->spec, rows, 0, error));
    size_t chunk = buffers_chunk_rows(table->client, row_bytes);
    for (size_t first = 0; first < rows->count; first += chunk) {
        request.rows.count = (uint32_t)min_u64(chunk, rows->count - first);
        if (first)
            TRY(channel_check_interrupt(table->client, error));
        TRY(rows_request(table->client, &table->spec, &request, &columns, first, error));
    }
    return EMBC_OK;
}

static const struct option_set row_options = {
    "a read or a write", {{"step", FIELD_POINTER, offsetof(struct row_set, states[STEP_STATE])}}};

embc_status embc_read_with(const embc_table *table, const uint64_t *keys, size_t count,
                           const embc_row_buffers *buffers, const embc_option *options,
                           size_t option_count, embc_error *error) {
    struct row_set set = {count,
                          keys,
                          buffers->weight,
                          {buffers->states[0], buffers->states[1]},
                          .stamps = buffers->stamps};
    TRY(options_apply(&row_options, options, option_count, &set, error));
    return rows_move(table, MESSAGE_READ, &set, error);
}

embc_status embc_write_with(const embc_table *table, const embc_rows *rows,
                            const embc_option *options, size_t option_count, embc_error *error) {
    struct row_set set = {rows->count,
                          rows->keys,
                          rows->weight,
                          {rows->states[0], rows->states[1]},
                          .stamps = rows->stamps};
    TRY(options_apply(&row_options, options, option_count, &set, error));
    return rows_move(table, MESSAGE_WRITE, &set, error);
}

embc_status embc_read(const embc_table *table, const uint64_t *keys, size_t count,
                      const embc_row_buffers *buffers, embc_error *error) {
    return embc_read_with(table, keys, count, buffers, NULL, 0, error);
}

embc_status embc_write(const embc_table *table, const embc_rows *rows, embc_error *error) {
    return embc_write_with(table, rows, NULL, 0, error);
}

embc_status embc_delete(const embc_table *table, const uint64_t *keys, size_t count,
                        embc_error *error) {
    return rows_move(table, MESSAGE_DELETE, &(struct row_set){.count = count, .keys = keys}, error);
}
