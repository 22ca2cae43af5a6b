/* A commit manifest: all that is needed to open a model as it was at one checkpoint. The file of a
 * commit or a snapshot holds one; docs/storage.md has its format. */
#ifndef EMBC_STORAGE_COMMIT_MANIFEST_H
#define EMBC_STORAGE_COMMIT_MANIFEST_H

#include "storage/rocksdb/live_files.h"
#include "storage/rocksdb/watermarks.h"
#include "storage/storage.h"

/* All zeros is the manifest of a model with no rows. */
struct commit_manifest {
    struct live_files files;
    struct watermarks watermarks;
    struct catalog catalog;
    int64_t unix_ns;
    /* These are not stored. See `struct holder`. */
    uint64_t live_bytes, debt_bytes, origin;
};

void commit_manifest_free(struct commit_manifest *);

/* The size of its file. */
uint64_t commit_manifest_bytes(const struct commit_manifest *);
/* The bytes of its file, checksum included. Release them with free(). */
embc_status commit_manifest_encode(const struct commit_manifest *, struct bytes *, embc_error *);
/* The caller has checked the checksum. `path` is for messages. */
embc_status commit_manifest_decode(struct bytes, const char *path, struct sst_registry *,
                                   struct commit_manifest *, embc_error *);

#endif
