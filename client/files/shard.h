/* A shard: one safetensors file of an export, with some rows of one table and all that is needed
 * to declare it. docs/embctl.md describes the format. */
#ifndef EMBC_SHARD_H
#define EMBC_SHARD_H

#include "client/files/packing.h"
#include "client/files/safetensors.h"
#include "client/lib/rows.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

/* A shard has format 1 unless the first release would misread it. */
enum { EXPORT_FORMAT = 1, NEWEST_EXPORT_FORMAT = 2, SHARD_HEADER_BYTES = 4096 };

struct shard {
    struct table_info table; /* its id means nothing, and its rows are this shard's */
    uint64_t step_count;     /* the model's */
    uint64_t since_step;
    bool state;
    bool delta;           /* it is part of one, and means nothing without its manifest */
    enum packing packing; /* of its weights */
    uint64_t checksum;
};

/* The number of columns that the shard has, counted from COLUMN_KEYS. */
enum column shard_columns(const struct shard *);

/* Whether the column is stored in another form than in memory, and its bytes for one row. */
bool shard_packs(const struct shard *, enum column column);
size_t shard_column_bytes(const struct shard *, enum column column);

/* Where a column starts in a shard of `rows` rows. After the last column, the file ends. */
uint64_t shard_offset(const struct shard *, enum column column, uint64_t rows);

embc_status shard_encode(const struct shard *, char header[SHARD_HEADER_BYTES], embc_error *error);

/* Whether an export wrote the file. */
bool is_shard(const struct safetensors *);

/* Reads a shard's description from the file's metadata, which lacks the number of rows. */
embc_status shard_decode(const struct safetensors *, struct shard *, embc_error *error);

/* The checksum covers the values and not their offsets, so it still matches after another program
 * has saved the file again. */
struct shard_digest {
    XXH3_state_t columns[COLUMN_COUNT];
};

void digest_start(struct shard_digest *);
void digest_add(struct shard_digest *, enum column column, const void *bytes, size_t size);
uint64_t digest_finish(const struct shard_digest *, const struct shard *);

#endif
