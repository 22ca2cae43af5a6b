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
    COLUMN_COUNT = COLUMN_STATES + MAX_STATES,
};

struct columns {
    const void *arrays[COLUMN_COUNT];
};

/* As embc_rows, with every state that a table can have. */
struct row_set {
    size_t count;
    const uint64_t *keys;
    const float *weight;
    const float *states[MAX_STATES];
    const uint64_t *stamps;
    /* Only scan_entries() gives keys with no row, and perhaps no row beside them. */
    size_t absent_count;
    const struct absent_key *absent;
};

struct columns columns_of(const struct row_set *rows);
struct row_set rows_of(const struct columns *columns, size_t count);

/* The column's bytes for one row, or 0 where the optimizer has no such array. */
size_t column_bytes(const struct table_spec *spec, enum column column);
const char *column_name(const struct table_spec *spec, enum column column);
/* Whether the column has one value for a row, whatever the dim. */
bool column_is_scalar(const struct table_spec *spec, enum column column);
struct extent *column_extent(struct rows_request *request, enum column column);

/* Checks all values as the daemon would. `first_row` only numbers the rows in the message. */
embc_status rows_check(const struct table_spec *spec, const struct row_set *rows,
                       uint64_t first_row, embc_error *error);

/* Runs one request for `request->rows.count` rows of the columns, from `first` on. */
embc_status rows_request(embc_client *client, const struct table_spec *spec,
                         struct request *request, const struct columns *columns, size_t first,
                         embc_error *error);

/* Reads into the arrays, or writes them: `type` is MESSAGE_READ or MESSAGE_WRITE. */
embc_status rows_move(const embc_table *table, enum message_type type, const struct row_set *rows,
                      embc_error *error);

/* As embc_scan_tables() and embc_scan_next(). */
const struct table_info *scan_tables(const embc_scan *scan, size_t *count);
embc_status scan_next(embc_scan *scan, struct row_set *rows, embc_error *error);
uint64_t scan_handle(const embc_scan *scan);

/* As embc_scan_table(), for the columns before `end`, and the entries that `wanted` describes: all
 * of it but the arrays and the count. */
embc_status scan_entries(embc_scan *scan, const char *name, enum column end,
                         const struct entries_request *wanted, embc_error *error);

#endif
