/* The adapter to RocksDB. Rows go in only as whole sorted runs, and RocksDB does nothing by itself:
 * every write and merge happens in the thread that asks for it. A call that fails may be repeated.
 * Any thread may call, but only one at a time may add runs. */
#ifndef EMBC_STORAGE_DATABASE_H
#define EMBC_STORAGE_DATABASE_H

#include "storage/finder.h"
#include "storage/image.h"
#include "storage/shape.h"

#ifdef __cplusplus
extern "C" {
#endif

struct database;
struct database_cursor;

/* Writes nothing to the disk. It keeps the finder, unless that is NULL, told of its runs. */
embc_status database_open(struct runs *, const struct image *, struct finder *, struct database **,
                          embc_error *);
/* Makes merges give up soon, from now on. */
void database_stop(struct database *);
void database_close(struct database *);

/* Fills the manifest and the runs of an empty image. */
embc_status database_capture(struct database *, struct image *, embc_error *);

/* Writes rows, of about `bytes` in all, as the newest run, and gives a hold on it. `row_at` is
 * asked for each in turn. */
embc_status database_add_run(struct database *, size_t count, uint64_t bytes,
                             struct stored_row (*row_at)(void *context, size_t), void *context,
                             struct run **, embc_error *);

void database_shape(struct database *, struct shape *);
uint64_t database_table_bytes(struct database *, uint32_t table);
embc_status database_merge(struct database *, const struct merge *, const struct floors *,
                           struct progress, embc_error *);

/* As the views of storage.h. */
embc_status cursor_open(struct database *, struct progress, struct database_cursor **,
                        embc_error *);
embc_status cursor_seek(struct database_cursor *, uint32_t table, embc_error *);
embc_status cursor_next(struct database_cursor *, struct stored_row *, embc_error *);
void cursor_close(struct database_cursor *);

#ifdef __cplusplus
}
#endif
#endif
