/* Checkpoints, and the commits made of them. A checkpoint is the database as it is before any later
 * put is in it, and on top of that the SST files of its rows that were still to come. */
#include "storage/store.h"

#include "protocol/base/fault.h"
#include "protocol/base/util.h"

#include <assert.h>

void store_begin_checkpoint(struct store *store) {
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    assert(!store->checkpoint.number);
    writeback_seal(storage->buffer, &store->backlog);
    store->backlog.checkpoint_sequence = store->backlog.sequence;
    store->checkpoint = (struct store_checkpoint){.number = ++store->last_checkpoint,
                                                  .active_ns = monotonic_ns(),
                                                  .earlier_batches = store->backlog.sealed_count,
                                                  .manifest.live_bytes = store->space.live_bytes};
    if (!watermarks_copy(&store->checkpoint.manifest.watermarks, &store->watermarks))
        (void)FAIL_NO_MEMORY(&store->checkpoint.error, "a commit");
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
}

void store_count_checkpoint_debt(struct store *store) {
    struct store_checkpoint *checkpoint = &store->checkpoint;
    store->space.checkpoint_debt = checkpoint->manifest.debt_bytes =
        debt_of(&checkpoint->levels, checkpoint->on_top_bytes, checkpoint->manifest.live_bytes);
}

void store_forget_checkpoint(struct store *store) {
    space_update(store);
    pthread_mutex_lock(&store->storage->lock);
    store->finishing = false;
    store->space.checkpoint_debt = 0;
    storage_announce(store->storage);
    pthread_mutex_unlock(&store->storage->lock);
    storage_wake(store->storage);
}

static embc_status end_checkpoint(struct store *store, bool wanted,
                                  struct commit_manifest *manifest, embc_error *error) {
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    writeback_seal_checkpoint(storage->buffer, &store->backlog);
    store->checkpoint.ending = true;
    embc_status status = wanted ? batch_writer_drain(store, error) : EMBC_OK;
    if (status == EMBC_OK && store->checkpoint.error.status != EMBC_OK)
        status = FAIL(error, store->checkpoint.error.status, "%s", store->checkpoint.error.message);
    *manifest = store->checkpoint.manifest;
    store->checkpoint = (struct store_checkpoint){0};
    store->finishing = true;
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    if (status != EMBC_OK || !wanted) {
        commit_manifest_free(manifest);
        store_forget_checkpoint(store);
    }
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
    embc_status status = directory_upgrade(&store->storage->directory, catalog->format, error);
    if (status == EMBC_OK)
        status =
            commits_add(store->commits, &manifest, snapshot, replace, store_progress(store), error);
    pthread_mutex_lock(&store->storage->lock);
    store->space.manifest_bytes = commit_manifest_bytes(&manifest);
    pthread_mutex_unlock(&store->storage->lock);
    manifest.catalog = (struct catalog){0};
    commit_manifest_free(&manifest);
    store_forget_checkpoint(store);
    return status;
}
