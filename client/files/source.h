/* A file as rows of one table: a shard of an export, or any safetensors file with a weight. */
#ifndef EMBC_SOURCE_H
#define EMBC_SOURCE_H

#include "client/files/shard.h"

struct row_source {
    struct shard_digest digest;
    struct safetensors file;
    uint64_t bytes;
    bool is_shard;
    struct shard shard; /* unless `is_shard`, only its dim and row count are set */
    const struct tensor *columns[COLUMN_COUNT]; /* NULL for those that it lacks */
};

/* `weight` names the tensor with the weights, or is NULL. `file` stays the caller's. Close the
 * source whether or not it opened. */
embc_status source_open(int file, uint64_t bytes, const char *weight, struct row_source *,
                        embc_error *error);
void source_close(struct row_source *);

/* For a file that is no shard: finds the tensors that hold this spec's optimizer state, if any. */
embc_status source_find_state(struct row_source *, const struct table_spec *, embc_error *error);

/* The most bytes that source_read() needs for a row. */
size_t source_row_bytes(const struct row_source *);

/* Reads and checks the next rows, into `memory`. Read all rows once, in order. */
embc_status source_read(struct row_source *, uint64_t first, size_t count, void *memory,
                        struct row_set *rows, embc_error *error);

/* Compares a shard's checksum with that of the rows read. Call it after the last row. */
embc_status source_verify(const struct row_source *, embc_error *error);

#endif
