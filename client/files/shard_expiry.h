/* Expiry in a table that has the rows of several shards of a job. Each shard has watermarks of its
 * own under max_rows, so the table cannot take them. The import deletes each shard's expired keys
 * instead, which it finds by scanning the table. */
#ifndef EMBC_SHARD_EXPIRY_H
#define EMBC_SHARD_EXPIRY_H

#include "client/files/chain.h"

struct shard_watermarks {
    uint64_t source;
    bool has_key;
    uint64_t key;
    struct expiry expiry; /* as of its last link in this import; else zeros */
    bool renewed;         /* the import has all of its rows, so those that the table has go */
    uint32_t number;      /* among the shards, if it has a key */
};

/* All zeros is that of a table that needs none of this. */
struct shard_expiry {
    struct shard_watermarks *shards;
    uint32_t count;
    bool on_one_shard; /* the others have never had a key of it, as when a job places it whole */
};

/* Lists the sources that the table will have rows from. With `fresh`, its old ones do not count. */
embc_status shard_expiry_list(struct shard_expiry *, const struct chain *, const char *table,
                              bool fresh, embc_error *);
struct shard_watermarks *shard_expiry_of(const struct shard_expiry *, uint64_t source);

/* Finds which shard each source is. Fails if they are not the shards of one job. */
embc_status shard_expiry_number(struct shard_expiry *, const char *table, embc_error *);

/* Whether a key that the table has must go. */
bool shard_expiry_ends(const struct shard_expiry *, uint64_t key, uint64_t stamp, bool waits);

/* For a key that comes from this source: fails unless it is that shard's, and says whether it is
 * still alive at the source's last link. */
embc_status shard_expiry_admits(const struct shard_expiry *, uint64_t source, uint64_t key,
                                uint64_t stamp, bool waits, bool *alive, embc_error *);

#endif
