/* Rows as storage sees them: opaque bytes under a table and a key, with a stamp. These types are
 * part of the interface in storage/storage.h. */
#ifndef EMBC_STORAGE_SST_ROW_H
#define EMBC_STORAGE_SST_ROW_H

#include "protocol/base/expiry.h"

enum { MOST_ROW_BYTES = (48 << 10) + 64 };

/* An entry that is written, or that a scan gives: a row, or the absence of one. */
struct stored_row {
    uint32_t table; /* from 1 */
    uint32_t size;  /* the same for all rows of a table, or 0 for an absence */
    uint64_t key;
    uint64_t stamp; /* below 2^63 */
    union {
        const void *bytes;
        struct absence absence;
    };
};

/* About what a row takes on disk besides its own bytes, its share of the hash index included. */
enum { ROW_OVERHEAD_BYTES = 52 };

/* A request for one row. */
struct row_read {
    uint32_t table;
    uint32_t size;
    uint64_t key;
    void *bytes;    /* receives the row; may be overwritten even if the row is not found */
    uint64_t stamp; /* out */
    bool found;     /* out: its newest entry is a row */
    bool absent;    /* out: its newest entry is this absence */
    struct absence absence;
};

#endif
