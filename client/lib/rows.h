/* Rows as columns: the arrays that reads, writes, scans and files all carry, in one order. */
#ifndef EMBC_CLIENT_ROWS_H
#define EMBC_CLIENT_ROWS_H

#include "client/embcache.h"
#include "protocol/messages.h"

enum column {
    COLUMN_KEYS,
    COLUMN_STAMPS,
    COLUMN_WEIGHT,
    COLUMN_STATES,
    COLUMN_COUNT = COLUMN_STATES + EMBC_MAX_STATES,
};

struct columns {
    const void *arrays[COLUMN_COUNT];
};

struct columns columns_of(const embc_rows *rows);
embc_rows rows_of(const struct columns *columns, size_t count);

/* The column's bytes for one row, or 0 where the optimizer has no such array. */
size_t column_bytes(const embc_table_spec *spec, enum column column);
const char *column_name(const embc_table_spec *spec, enum column column);
/* Whether the column has one value for a row, whatever the dim. */
bool column_is_scalar(const embc_table_spec *spec, enum column column);
struct extent *column_extent(struct rows_request *request, enum column column);

/* Checks all values as the daemon would. `first_row` only numbers the rows in the message. */
embc_status rows_check(const embc_table_spec *spec, const embc_rows *rows, uint64_t first_row,
                       embc_error *error);

#endif
