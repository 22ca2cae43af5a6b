/* An import under way, as import.c and import_keys.c see it. */
#ifndef EMBC_IMPORT_H
#define EMBC_IMPORT_H

#include "client/files/import_plan.h"
#include "client/files/progress.h"

struct import {
    struct import_request request;
    struct import_plan plan;
    uint64_t stage; /* 0 if the daemon has none for it */
    void *chunk;
    size_t chunk_bytes;
    bool *kept; /* for each row of a chunk */
    struct watch watch;
    embc_tensor_report *report;
};

/* Sets `kept` for these keys: those that the caller wants, and that have not expired in a shard. */
embc_status import_choose(struct import *, const struct planned_file *, const struct row_set *,
                          embc_error *);

/* Reads a key file, and stages its keys if there is a stage. */
embc_status import_key_file(struct import *, const struct planned_file *, embc_error *);

/* Stages the deletions that shard_expiry.h describes. They must come before the files, whose rows
 * then go over them. */
embc_status import_expired_keys(struct import *, embc_error *);

#endif
