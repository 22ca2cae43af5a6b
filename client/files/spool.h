/* Writes several streams of bytes into one file at the disk's pace. Each stream gathers blocks, and
 * a thread writes the full ones with direct I/O while the caller goes on. So an export neither pays
 * for the page cache nor pushes the trainers' data out of it. A small file needs no thread. */
#ifndef EMBC_SPOOL_H
#define EMBC_SPOOL_H

#include "protocol/base/error.h"

#include <pthread.h>
#include <stddef.h>

enum { SPOOL_STREAMS = 8, STREAM_BLOCKS = 3 };

struct spool_stream {
    uint64_t start; /* in the file */
    uint64_t end;   /* of what has been appended */
    uint64_t limit; /* of `end` */
    char *blocks;   /* they take turns */
    size_t block_bytes;
    uint64_t filled;  /* counts the blocks that were handed to the thread */
    uint64_t written; /* and those that it has finished */
};

struct spool {
    int file; /* stays the caller's, who may use it again after spool_drain() */
    struct spool_stream streams[SPOOL_STREAMS];
    size_t stream_count;
    bool running;
    pthread_t thread;
    pthread_mutex_t lock; /* of `filled`, `written` and all below */
    pthread_cond_t changed;
    bool draining;
    embc_error failure;
};

/* Call spool_close() afterwards. */
void spool_open(struct spool *, int file);

/* Adds the next stream, of `most_bytes` or fewer. Streams must not overlap. */
embc_status spool_add_stream(struct spool *, uint64_t start, uint64_t most_bytes,
                             embc_error *error);

embc_status spool_append(struct spool *, size_t stream, const void *bytes, size_t size,
                         embc_error *error);

/* Waits for the full blocks. No more may be appended. */
embc_status spool_drain(struct spool *, embc_error *error);

/* After spool_drain(), for each stream in the file's order: completes it at `start`, which may be
 * before the start that it had. The bytes before the first stream are then the caller's to write.
 */
embc_status spool_place(struct spool *, size_t stream, uint64_t start, embc_error *error);

void spool_close(struct spool *);

#endif
