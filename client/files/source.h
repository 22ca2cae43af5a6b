/* A file as rows of one table: a shard of an export, or any safetensors file with a weight. */
#ifndef EMBC_SOURCE_H
#define EMBC_SOURCE_H

#include "client/files/shard.h"

struct source {
    struct shard_digest digest;
    struct safetensors file;
    uint64_t bytes;
    bool is_shard;
    struct shard shard; /* of another file, only the dim and the number of rows */
    const struct tensor *columns[COLUMN_COUNT]; /* NULL for those that it lacks */
};

/* `weight` names the tensor with the weights, or is NULL. `file` stays the caller's. Close the
 * source whether or not it opened. */
embc_status source_open(int file, uint64_t bytes, const char *weight, struct source *,
                        embc_error *error);
void source_close(struct source *);

/* For a file that is no shard: takes the state that it has for a table of this spec. */
embc_status source_find_state(struct source *, const embc_table_spec *, embc_error *error);

/* The most bytes that source_read() needs for a row. */
size_t source_row_bytes(const struct source *);

/* Reads and checks the next rows, into `memory`. Read all rows once, in order. */
embc_status source_read(struct source *, uint64_t first, size_t count, void *memory,
                        embc_rows *rows, embc_error *error);

/* After the last row. */
embc_status source_verify(const struct source *, embc_error *error);

#endif
