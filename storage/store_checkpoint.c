/* Checkpoints, and the commits made of them. A checkpoint is the database as it is once all earlier
 * puts are in it, and on top of that the SST files of the rows that were put for the checkpoint. */
#include "storage/store.h"

#include "protocol/base/fault.h"

#include <assert.h>

void store_begin_checkpoint(struct store *store) {
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    assert(!store->checkpoint.number);
    writeback_seal(storage->buffer, &store->backlog);
    store->checkpoint = (struct store_checkpoint){.number = ++store->last_checkpoint,
                                                  .capture_at = store->backlog.sealed_count};
    if (!watermarks_copy(&store->checkpoint.manifest.watermarks, &store->watermarks))
        (void)FAIL_NO_MEMORY(&store->checkpoint.error, "a commit");
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
}

static embc_status end_checkpoint(struct store *store, bool wanted,
                                  struct commit_manifest *manifest, embc_error *error) {
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    writeback_seal_checkpoint(storage->buffer, &store->backlog);
    embc_status status = wanted ? batch_writer_drain(store, error) : EMBC_OK;
    if (status == EMBC_OK && store->checkpoint.error.status != EMBC_OK)
        status = FAIL(error, store->checkpoint.error.status, "%s", store->checkpoint.error.message);
    *manifest = store->checkpoint.manifest;
    store->checkpoint = (struct store_checkpoint){0};
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    if (status != EMBC_OK || !wanted)
        commit_manifest_free(manifest);
    return status;
}

embc_status store_finish_checkpoint(struct store *store, struct commit_manifest *manifest,
                                    embc_error *error) {
    return end_checkpoint(store, true, manifest, error);
}

void store_abandon_checkpoint(struct store *store) {
    struct commit_manifest manifest;
    end_checkpoint(store, false, &manifest, NULL);
}

embc_status store_commit(struct store *store, const struct catalog *catalog, const char *snapshot,
                         bool replace, embc_error *error) {
    struct commit_manifest manifest;
    TRY(store_finish_checkpoint(store, &manifest, error));
    fault_point("commit.written");
    manifest.catalog = *catalog;
    embc_status status =
        commits_add(store->commits, &manifest, snapshot, replace, store_progress(store), error);
    manifest.catalog = (struct catalog){0};
    commit_manifest_free(&manifest);
    return status;
}
