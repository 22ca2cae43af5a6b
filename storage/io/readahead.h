/* Readahead for compactions, scans and checksum checks, which read several files front to back.
 * Each file is double-buffered: while one chunk is used, the next is in flight. This changes speed
 * and nothing else. Only one thread at a time may use a readahead. */
#ifndef EMBC_STORAGE_IO_READAHEAD_H
#define EMBC_STORAGE_IO_READAHEAD_H

#include "storage/io/file_read.h"
#include "storage/io/progress.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The most RAM that all readaheads of the process hold together. */
enum { READAHEAD_BUDGET_BYTES = 48 << 20 };

struct readahead;

/* Makes one for about `files` files at a time, or returns NULL when out of memory. It reports its
 * progress about once for each mebibyte read. */
struct readahead *readahead_create(struct io *, unsigned files, struct progress_hook);
void readahead_destroy(struct readahead *);

/* Makes it serve the calling thread's readahead_read() calls, until this is called with NULL. The
 * choice goes by thread because those calls come from inside RocksDB. */
void readahead_use(struct readahead *);

/* As file_read() of one read, but through the thread's readahead if it has one. */
void readahead_read(struct file_read *);

#ifdef __cplusplus
}
#endif
#endif
