/* One model: opening and closing it, its tables, and its snapshots. */
#include "storage/store.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/sst/point_reader.h"

#include <stdio.h>
#include <stdlib.h>

static void free_store(struct store *store) {
    database_close(store->database);
    point_reader_destroy(store->reader);
    commits_close(store->commits);
    sst_registry_destroy(store->registry);
    watermarks_free(&store->watermarks);
    reclaimer_free(&store->reclaim);
    pthread_mutex_destroy(&store->views_lock);
    pthread_mutex_destroy(&store->holders.lock);
    pthread_mutex_destroy(&store->levels_lock);
    free(store);
}

static embc_status load(struct store *store, struct store_opening *opening, embc_error *error) {
    struct storage *storage = store->storage;
    struct path path = directory_of_model(&storage->directory, opening->name);
    store->registry = sst_registry_create(storage->io, path.text, janitor_wake, storage);
    store->reader = point_reader_create(storage->indexes);
    if (!store->registry || !store->reader)
        return FAIL_NO_MEMORY(error, "a model");
    struct commit_manifest manifest = {0};
    struct commits_context context = {store->registry, &store->holders,
                                      storage->options.live_bytes_of};
    TRY(commits_open(path.text, context, &store->commits, opening->salvage ? NULL : &manifest,
                     error));
    fault_point("open.swept");
    embc_status status =
        database_open(store->registry, &manifest.files, store->reader, &store->database, error);
    if (status == EMBC_OK) {
        database_level_sizes(store->database, &store->levels);
        store->watermarks = manifest.watermarks;
        store->space.live_bytes = manifest.live_bytes;
        store->space.manifest_bytes = commit_manifest_bytes(&manifest);
        opening->catalog = manifest.catalog;
        opening->committed_unix_ns = manifest.unix_ns;
        manifest.watermarks = (struct watermarks){0};
        manifest.catalog = (struct catalog){0};
    }
    commit_manifest_free(&manifest);
    return status;
}

static embc_status open_store(struct storage *storage, struct store_opening *opening,
                              struct store **out, embc_error *error) {
    TRY(directory_admit(&storage->directory, opening, error));
    struct store *store = memory_new(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY(error, "a model");
    store->storage = storage;
    store->salvage = opening->salvage;
    store->is_private = opening->is_private;
    pthread_mutex_init(&store->levels_lock, NULL);
    pthread_mutex_init(&store->holders.lock, NULL);
    pthread_mutex_init(&store->views_lock, NULL);
    STAILQ_INIT(&store->reads.readings);
    STAILQ_INIT(&store->reads.parts);
    snprintf(store->name, sizeof store->name, "%s", opening->name);
    embc_status status = load(store, opening, error);
    if (status != EMBC_OK) {
        free_store(store);
        return status;
    }
    space_update(store);
    pthread_mutex_lock(&storage->lock);
    writeback_join(storage->buffer, &store->backlog);
    TAILQ_INSERT_TAIL(&storage->stores, store, turn);
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    *out = store;
    return EMBC_OK;
}

embc_status store_open(struct storage *storage, struct store_opening *opening, struct store **out,
                       embc_error *error) {
    embc_status status = open_store(storage, opening, out, error);
    if (status != EMBC_OK && opening->is_private)
        disk_remove(directory_of_model(&storage->directory, opening->name).text);
    return status;
}

void store_close(struct store *store) {
    if (!store)
        return;
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    store->closing = true;
    pthread_mutex_unlock(&storage->lock);
    database_stop(store->database);
    pthread_mutex_lock(&storage->lock);
    while (store->workers)
        storage_wait(storage, UINT64_MAX);
    TAILQ_REMOVE(&storage->stores, store, turn);
    writeback_leave(storage->buffer, &store->backlog);
    pthread_mutex_unlock(&storage->lock);
    storage_wake(storage);
    commit_manifest_free(&store->checkpoint.manifest);
    struct path folder = directory_of_model(&storage->directory, store->name);
    bool is_private = store->is_private;
    free_store(store);
    if (is_private)
        disk_remove(folder.text);
}

struct store_stats store_stats(struct store *store) {
    return (struct store_stats){store->rows_read, store->rows_written, store->progress};
}

/* An open checkpoint keeps the rows that have expired since it began. */
void store_set_live_bytes(struct store *store, uint64_t bytes) {
    struct space_account *space = &store->space;
    pthread_mutex_lock(&store->storage->lock);
    if (store->checkpoint.number)
        bytes = max_u64(bytes, store->checkpoint.manifest.live_bytes);
    if (bytes < space->live_bytes) {
        space->changes++;
        storage_announce(store->storage);
    }
    space->live_bytes = bytes;
    pthread_mutex_unlock(&store->storage->lock);
}

bool store_expire(struct store *store, uint32_t table, struct expiry expiry) {
    pthread_mutex_lock(&store->storage->lock);
    bool noted = watermarks_raise(&store->watermarks, table, expiry);
    pthread_mutex_unlock(&store->storage->lock);
    return noted;
}

/* Every later compaction drops the table's rows. Rewriting all the others for it now pays only
 * where the table is a good part of the model, or the model is small. */
embc_status store_drop_tables(struct store *store, const uint32_t *tables, uint32_t count,
                              embc_error *error) {
    enum { SMALL_MODEL_BYTES = 256 << 20 };
    struct storage *storage = store->storage;
    if (disk_space(storage->directory.path).free_bytes < 4 * MIB)
        janitor_drop_ballast(storage);
    space_update(store);
    pthread_mutex_lock(&storage->lock);
    bool noted = true;
    for (uint32_t i = 0; i < count; i++)
        noted &= watermarks_raise(&store->watermarks, tables[i],
                                  (struct expiry){.rows.stamp = WATERMARK_DROPPED});
    writeback_seal(storage->buffer, &store->backlog);
    (void)batch_writer_drain(store, NULL); /* rows that stay in the buffer are left out later */
    uint64_t all_bytes = level_bytes(&store->levels, 0, LEVEL_COUNT);
    pthread_mutex_unlock(&storage->lock);
    uint64_t dropped_bytes = 0;
    for (uint32_t i = 0; i < count && all_bytes > SMALL_MODEL_BYTES; i++)
        dropped_bytes += database_table_bytes(store->database, tables[i]);
    if (noted && (all_bytes <= SMALL_MODEL_BYTES || dropped_bytes >= all_bytes / 8)) {
        pthread_mutex_lock(&storage->lock);
        reclaimer_await_pass(store, reclaimer_start_pass(store), UINT64_MAX);
        pthread_mutex_unlock(&storage->lock);
    }
    return noted ? EMBC_OK : FAIL_NO_MEMORY(error, "dropping a table");
}

embc_status store_list_snapshots(struct store *store, embc_snapshot_info **list, uint32_t *count,
                                 embc_error *error) {
    return commits_list_snapshots(store->commits, list, count, error);
}

embc_status store_snapshot_catalog(struct store *store, const char *name, struct catalog *catalog,
                                   embc_error *error) {
    struct commit_manifest manifest;
    TRY(commits_read_snapshot(store->commits, name, &manifest, error));
    *catalog = manifest.catalog;
    manifest.catalog = (struct catalog){0};
    commit_manifest_free(&manifest);
    return EMBC_OK;
}

embc_status store_delete_snapshot(struct store *store, const char *name, embc_error *error) {
    embc_status status = commits_delete_snapshot(store->commits, name, error);
    space_update(store);
    return status;
}

embc_status store_promote_snapshot(struct store *store, const char *name, embc_error *error) {
    struct commit_manifest manifest;
    TRY(commits_read_snapshot(store->commits, name, &manifest, error));
    struct database *trial = NULL;
    embc_status status = database_open(store->registry, &manifest.files, NULL, &trial, error);
    database_close(trial);
    fault_point("restore.checked");
    if (status == EMBC_OK)
        status = commits_add(store->commits, &manifest, NULL, false, store_progress(store), error);
    fault_point("restore.promoted");
    commit_manifest_free(&manifest);
    return status;
}

embc_status store_verify(struct store *store, uint64_t *bytes_checked, embc_error *error) {
    return commits_verify(store->commits, store_progress(store), bytes_checked, error);
}
