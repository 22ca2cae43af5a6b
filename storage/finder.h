/* Reads rows from a database's runs, by way of their guides. RocksDB says which runs there are,
 * and takes no further part: its own reads go to one file at a time, and cost several times the
 * disk's share. */
#ifndef EMBC_STORAGE_FINDER_H
#define EMBC_STORAGE_FINDER_H

#include "storage/entry.h"
#include "storage/order.h"
#include "storage/runs.h"

#ifdef __cplusplus
extern "C" {
#endif

struct finder;
struct guide_cache;

struct listed_run {
    struct run *run;
    /* From 0 for the newest, with no gaps. The runs of one layer do not overlap. */
    uint32_t layer;
    struct entry_key first, last;
};

/* NULL when out of memory. It cannot read until it has followed some runs, or none. */
struct finder *finder_create(struct guide_cache *, struct io *);
void finder_destroy(struct finder *);

/* Makes reads use these runs, which are sorted by layer and key, or changes nothing. It returns
 * when no read uses the earlier ones. One thread at a time. */
embc_status finder_follow(struct finder *, const struct listed_run *, size_t count, embc_error *);

enum { FINDER_ROWS = MAX_FILE_READS / 2 };

/* Reads the rows at these places of `rows`, up to FINDER_ROWS, all at once. Any thread may call. */
embc_status finder_read(struct finder *, const struct ordered *, size_t count,
                        struct row_read *rows, embc_error *);

#ifdef __cplusplus
}
#endif
#endif
