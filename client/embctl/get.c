/* get. */
#include "client/embctl/commands.h"
#include "client/lib/client.h"
#include "client/lib/rows.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct fetched_rows {
    const struct table_spec *spec;
    size_t count;
    enum column end;
    void *arrays[COLUMN_COUNT];
};

static const float *values_of(const struct fetched_rows *reading, enum column column, size_t row,
                              size_t *width) {
    *width = column_bytes(reading->spec, column) / sizeof(float);
    return (const float *)reading->arrays[column] + row * *width;
}

static json_t *describe_row(const struct fetched_rows *reading, size_t row) {
    const uint64_t *keys = reading->arrays[COLUMN_KEYS], *stamps = reading->arrays[COLUMN_STAMPS];
    json_t *stamp = stamps[row] == EMBC_ABSENT ? json_null() : json_integer(integer(stamps[row]));
    json_t *object = json_pack("{sI so}", "key", integer(keys[row]), "stamp", stamp);
    for (enum column column = COLUMN_WEIGHT; column < reading->end; column++) {
        size_t width;
        const float *values = values_of(reading, column, row, &width);
        json_t *value = column_is_scalar(reading->spec, column) ? json_real(*values) : json_array();
        for (size_t i = 0; json_is_array(value) && i < width; i++)
            json_array_append_new(value, json_real(values[i]));
        json_object_set_new(object, column_name(reading->spec, column), value);
    }
    return object;
}

static void print_row(const struct fetched_rows *reading, size_t row, const char *key) {
    uint64_t stamp = ((const uint64_t *)reading->arrays[COLUMN_STAMPS])[row];
    if (stamp == EMBC_ABSENT)
        printf("key %s, which does not exist; its initial value:\n", key);
    else
        printf("key %s, changed at step %" PRIu64 ":\n", key, stamp);
    for (enum column column = COLUMN_WEIGHT; column < reading->end; column++) {
        size_t width;
        const float *values = values_of(reading, column, row, &width);
        printf("  %-10s", column_name(reading->spec, column));
        for (size_t i = 0; i < width; i++)
            printf(" %g", values[i]);
        putchar('\n');
    }
}

static embc_status read_rows(struct run *run, struct fetched_rows *reading, embc_error *error) {
    const char *const *operands = run->arguments.operands;
    void **arrays = reading->arrays;
    uint64_t *keys = arrays[COLUMN_KEYS] = calloc(reading->count, sizeof *keys);
    if (!keys)
        return FAIL_NO_MEMORY(error, "keys");
    for (size_t i = 0; i < reading->count; i++)
        if (parse_key(&run->arguments, operands[i + 1], &keys[i], error))
            return MISUSE(run, error, "%s", error->message);
    embc_table *table;
    TRY(run_connect(run, REACH_SNAPSHOT, error));
    TRY(embc_open_table(run->client, operands[0], &table, error));
    reading->spec = &table->spec;
    enum column most = run->arguments.given[OPTION_STATE] ? COLUMN_COUNT : COLUMN_STATES;
    enum column column = COLUMN_STAMPS;
    do {
        if (!(arrays[column] = calloc(reading->count, column_bytes(reading->spec, column))))
            return FAIL_NO_MEMORY(error, "rows");
    } while (++column < most && column_name(reading->spec, column));
    reading->end = column;
    struct columns columns;
    memcpy(columns.arrays, arrays, sizeof columns.arrays);
    struct row_set rows = rows_of(&columns, reading->count);
    return rows_move(table, MESSAGE_READ, &rows, error);
}

embc_status command_get(struct run *run, embc_error *error) {
    struct fetched_rows reading = {.count = run->arguments.operand_count - 1};
    embc_status status = read_rows(run, &reading, error);
    if (!status && run->json) {
        json_t *list = json_array();
        for (size_t row = 0; row < reading.count; row++)
            json_array_append_new(list, describe_row(&reading, row));
        print_json(list, FLT_DECIMAL_DIG);
    }
    for (size_t row = 0; !status && !run->json && row < reading.count; row++)
        print_row(&reading, row, run->arguments.operands[row + 1]);
    for (enum column column = 0; column < COLUMN_COUNT; column++)
        free(reading.arrays[column]);
    return status;
}
