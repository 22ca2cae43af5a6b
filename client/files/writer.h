/* Streams rows into one shard. The format has no gaps, so the columns are laid out for the number
 * of rows that is expected, and moved together at the end if fewer came. */
#ifndef EMBC_WRITER_H
#define EMBC_WRITER_H

#include "client/files/shard.h"
#include "client/files/spool.h"

struct writer {
    struct shard_digest digest;
    struct shard shard;
    uint64_t capacity; /* in rows */
    int file;
    struct spool spool;
};

/* Creates a file that does not exist. After a success, call writer_close(). */
embc_status writer_open(struct writer *, const char *path, const struct shard *, uint64_t capacity,
                        embc_error *error);

/* Appends rows `first` to `first + count` of `rows`. They must fit within the capacity. */
embc_status writer_append(struct writer *, const struct row_set *rows, size_t first, size_t count,
                          embc_error *error);

/* Sets the checksum, writes the header and makes the file durable. */
embc_status writer_finish(struct writer *, embc_error *error);

void writer_close(struct writer *);

#endif
