/* The C interface to RocksDB. Rows go in only as whole SST files, with no memtable and no
 * write-ahead log. RocksDB starts no work by itself: each write and compaction runs on the thread
 * that asks for it. A call that fails may be repeated.
 *
 * Any thread may call. Only one at a time may add files, and compactions that run at the same time
 * must have different inputs. */
#ifndef EMBC_STORAGE_ROCKSDB_DATABASE_H
#define EMBC_STORAGE_ROCKSDB_DATABASE_H

#include "storage/io/progress.h"
#include "storage/rocksdb/live_files.h"
#include "storage/rocksdb/survey.h"
#include "storage/rocksdb/watermarks.h"
#include "storage/sst/row.h"

#ifdef __cplusplus
extern "C" {
#endif

struct change_reader;
struct database;
struct database_changes;
struct database_cursor;
struct point_reader;

/* Opens a database with these files, and writes nothing to the disk. Unless the point reader is
 * NULL, it is given the database's files now and after each change. */
embc_status database_open(struct sst_registry *, const struct live_files *, struct point_reader *,
                          struct database **, embc_error *);
/* The same, but each file that the MANIFEST does not list goes into the lowest level above which it
 * overlaps nothing, and not into level 0. Such a database is only for capturing and for cursors. */
embc_status database_open_sinking(struct sst_registry *, const struct live_files *,
                                  struct database **, embc_error *);
/* Takes over the point reader of `old`, which may then only be closed. A failure leaves it there.
 */
embc_status database_succeed(struct database *, struct database *old, embc_error *);
/* Makes the compactions that are running fail soon, and all later ones at once. */
void database_stop(struct database *);
void database_close(struct database *);

/* Fills an empty `live_files` with the database as it is now. Free it even after a failure. */
embc_status database_capture(struct database *, struct live_files *, embc_error *);

/* Writes `count` rows, of about `bytes` in all, as an SST file and ingests it into level 0.
 * `row_at` is called for each index in turn, and must give distinct rows sorted by table and key.
 * All get this sequence number. Returns a reference to the file, or NULL after a failure. */
embc_status database_add_file(struct database *, size_t count, uint64_t bytes, uint64_t sequence,
                              struct stored_row (*row_at)(void *context, size_t), void *context,
                              struct sst_file **, embc_error *);
/* The same for an import's file, which no database has yet. Erasing does not wait for it, so it is
 * never written over a recycled file. */
embc_status database_write_file(struct sst_registry *, size_t count, uint64_t sequence,
                                struct stored_row (*row_at)(void *context, size_t), void *context,
                                struct sst_file **, embc_error *);

void database_level_sizes(struct database *, struct level_sizes *);
/* Free the survey even after a failure. */
embc_status database_survey(struct database *, const struct watermarks *, struct survey *,
                            embc_error *);
/* The most RAM that it takes as it is, with one cursor but without readahead. */
uint64_t database_memory_bound(struct database *);
/* RocksDB's estimate of the disk space that a table's rows take. */
uint64_t database_table_bytes(struct database *, uint32_t table);

/* Runs a compaction. It drops overwritten rows and the rows of dropped tables, and if it writes the
 * bottommost level, all entries that are dead by their table's watermarks. A file that it cannot
 * read is noted, and avoided for a while. */
embc_status database_compact(struct database *, const struct compaction *,
                             const struct watermarks *, struct progress_hook, embc_error *);

/* While it is hurried, a compaction of several key ranges ends after the one in hand. */
void database_hurry(struct database *, bool hurried);

/* In place of a table: a cursor then goes through all. */
enum { ALL_TABLES = 0 };

/* A cursor reads rows in order, as view_seek() and view_next() in storage/storage.h describe. Only
 * one thread at a time may use it. Close it even if opening it has failed. */
embc_status database_cursor_open(struct database *, struct progress_hook, struct database_cursor **,
                                 embc_error *);
embc_status database_cursor_seek(struct database_cursor *, uint32_t table, uint64_t key,
                                 embc_error *);
embc_status database_cursor_next(struct database_cursor *, struct stored_row *, embc_error *);
void database_cursor_close(struct database_cursor *);

/* Gives a reader of the changes after this sequence number, which lasts until `database_changes` is
 * closed. The database's files must not change meanwhile. */
embc_status database_changes_open(struct database *, uint64_t after, struct database_changes **,
                                  struct change_reader **, embc_error *);
void database_changes_close(struct database_changes *);

#ifdef __cplusplus
}
#endif
#endif
