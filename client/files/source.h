/* Files as rows of one table: a shard of an export, or a foreign checkpoint, which may be one
 * safetensors file or a Hugging Face folder. Every error names its file. */
#ifndef EMBC_SOURCE_H
#define EMBC_SOURCE_H

#include "client/files/shard.h"
#include "client/files/table_parts.h"

struct row_source {
    struct shard_digest digest;
    struct tensor_set tensors;
    struct table_parts parts;
    uint64_t bytes; /* of the files that it reads */
    bool is_shard;
    struct shard shard; /* unless `is_shard`, only its dim and row count are set */
    size_t part;        /* where reading has come to */
    uint64_t part_start;
    uint64_t last_key;
    bool keys_rise; /* so far */
};

/* Whether the path is the folder of an export, whose manifest lists the sources. */
bool source_is_export(const char *path);

/* `weight` names the tensors with the weights, or is NULL. `path` must outlast the source. Close
 * that whether or not it opened. */
embc_status source_open(const char *path, const char *weight, struct row_source *,
                        embc_error *error);
void source_close(struct row_source *);

/* Unless it is a shard: finds the tensors that hold this spec's optimizer state, if any. */
embc_status source_find_state(struct row_source *, const struct table_spec *, embc_error *error);

/* Without the keys' column, the keys are 0 to N - 1. */
bool source_has(const struct row_source *, enum column);

/* The most bytes that source_read() needs for a row. */
size_t source_row_bytes(const struct row_source *);

/* Reads and checks the next rows, into `memory`. Read all rows once, in order. */
embc_status source_read(struct row_source *, uint64_t first, size_t count, void *memory,
                        struct row_set *rows, embc_error *error);

/* After the last row: checks a shard's checksum, and that no key of another file came twice. */
embc_status source_verify(struct row_source *, embc_error *error);

/* Adds a foreign checkpoint's tensors to `*report`, which is NULL at first. */
embc_status source_report(const struct row_source *, embc_tensor_report **report,
                          embc_error *error);

#endif
