/* Reads rows by key from a database's SST files, through their hash indexes. RocksDB only says
 * which files there are. Its own MultiGet reads one file at a time, and costs several times more
 * CPU than the disk reads do. */
#ifndef EMBC_STORAGE_SST_POINT_READER_H
#define EMBC_STORAGE_SST_POINT_READER_H

#include "storage/io/file_read.h"
#include "storage/sst/row_sort.h"
#include "storage/sst/run_list.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The most rows in one call. Each takes two reads: one for its start, and one for its bytes. */
enum { POINT_READ_ROWS = MAX_FILE_READS / 2 };

struct point_reader;

/* Returns NULL when out of memory. Call point_reader_set_files() before the first read. */
struct point_reader *point_reader_create(struct index_cache *);
void point_reader_destroy(struct point_reader *);

/* Makes later reads use these files, which are sorted by run and key, and returns once no read uses
 * the earlier ones. On failure nothing changes. Only one thread at a time may call. */
embc_status point_reader_set_files(struct point_reader *, const struct listed_sst *, size_t count,
                                   embc_error *);

/* Reads the newest version of `rows[wanted[i].place]` for each i, with all their disk reads in
 * flight together. Each row's `found` and `absent` must be false beforehand. Any thread may call.
 */
embc_status point_reader_read(struct point_reader *, const struct sortable_row *wanted,
                              size_t count, struct row_read *rows, embc_error *);

#ifdef __cplusplus
}
#endif
#endif
