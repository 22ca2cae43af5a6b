/* A model's durable state: the file "commit", and a file NAME.snapshot for each snapshot. Each
 * holds a commit manifest, and is replaced by a rename once all that it names is durable. Any
 * thread may call. */
#ifndef EMBC_STORAGE_COMMITS_H
#define EMBC_STORAGE_COMMITS_H

#include "storage/holders.h"
#include "storage/io/progress.h"

struct commits;

/* Writes a new model's commit, and a snapshot too unless that is NULL, durably but for their names.
 * A NULL manifest is that of a model with no rows. */
embc_status commits_start(const char *directory, const struct commit_manifest *,
                          const char *snapshot, embc_error *);

/* What the commits of a store work with. */
struct commits_context {
    struct sst_registry *registry;
    struct holders *holders;
    uint64_t (*live_bytes_of)(const struct catalog *); /* or NULL */
};

/* Gives the newest commit, takes references to its SST files and those of the snapshots, and
 * deletes the others. With `newest` NULL it leaves that commit unread, and deletes nothing. */
embc_status commits_open(const char *directory, struct commits_context, struct commits **,
                         struct commit_manifest *newest, embc_error *);
/* Call it after all others have dropped their references to SST files: from here on, files stay. */
void commits_close(struct commits *);

/* Makes the manifest the newest commit, and a snapshot too unless that is NULL. */
embc_status commits_add(struct commits *, struct commit_manifest *, const char *snapshot,
                        bool replace, struct progress_hook, embc_error *);
embc_status commits_read_snapshot(struct commits *, const char *name, struct commit_manifest *,
                                  embc_error *);
/* These two are for shrinking the commit or snapshot that is this holder, and give EMBC_NOT_FOUND
 * once it has changed. The new manifest must have the same rows. */
embc_status commits_read_holder(struct commits *, uint64_t serial, struct commit_manifest *,
                                embc_error *);
embc_status commits_replace_holder(struct commits *, uint64_t serial,
                                   const struct commit_manifest *, struct progress_hook,
                                   embc_error *);

embc_status commits_delete_snapshot(struct commits *, const char *name, embc_error *);
embc_status commits_list_snapshots(struct commits *, embc_snapshot_info **, uint32_t *count,
                                   embc_error *);
embc_status commits_verify(struct commits *, struct progress_hook, uint64_t *bytes, embc_error *);

#endif
