/* One model: opening and closing it, putting rows, and its snapshots. */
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
    TRY(commits_open(path.text, store->registry, &store->commits,
                     opening->salvage ? NULL : &manifest, error));
    fault_point("open.swept");
    embc_status status =
        database_open(store->registry, &manifest.files, store->reader, &store->database, error);
    if (status == EMBC_OK) {
        database_level_sizes(store->database, &store->levels);
        store->watermarks = manifest.watermarks;
        opening->catalog = manifest.catalog;
        opening->committed_unix_ns = manifest.unix_ns;
        manifest.watermarks = (struct watermarks){0};
        manifest.catalog = (struct catalog){0};
    }
    commit_manifest_free(&manifest);
    return status;
}

embc_status store_open(struct storage *storage, struct store_opening *opening, struct store **out,
                       embc_error *error) {
    TRY(directory_admit(&storage->directory, opening, error));
    struct store *store = memory_new(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY(error, "a model");
    store->storage = storage;
    pthread_mutex_init(&store->levels_lock, NULL);
    snprintf(store->name, sizeof store->name, "%s", opening->name);
    embc_status status = load(store, opening, error);
    if (status != EMBC_OK) {
        free_store(store);
        return status;
    }
    pthread_mutex_lock(&storage->lock);
    writeback_join(storage->buffer, &store->backlog);
    TAILQ_INSERT_TAIL(&storage->stores, store, turn);
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    *out = store;
    return EMBC_OK;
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
    free_store(store);
}

struct store_stats store_stats(struct store *store) {
    return (struct store_stats){store->rows_read, store->rows_written, store->progress};
}

static uint64_t checkpoint_of(const struct store *store, const struct store_write *write) {
    return write->for_checkpoint ? store->checkpoint.number : 0;
}

bool store_reserve(struct store *store, struct store_write *write) {
    struct storage *storage = store->storage;
    uint32_t page_rows = writeback_page_rows(write->largest_size);
    uint32_t pages = (uint32_t)divide_up(write->count, page_rows);
    pthread_mutex_lock(&storage->lock);
    if (!checkpoint_of(store, write) && compactor_holds_puts(store))
        pages = 0;
    write->private_pages = writeback_reserve(storage->buffer, pages, write->background);
    pthread_mutex_unlock(&storage->lock);
    write->count = (uint32_t)min_u64(write->count, (uint64_t)write->private_pages * page_rows);
    return write->count > 0;
}

/* A page's worth of rows goes in at a time, so it takes one of the reserved pages at most, and
 * readers do not wait long for the lock. */
void store_put(struct store *store, const struct store_write *write,
               const struct stored_row *rows) {
    struct storage *storage = store->storage;
    uint32_t page_rows = writeback_page_rows(write->largest_size);
    bool sealed = false;
    for (uint32_t page = 0, i = 0; page < write->private_pages; page++) {
        pthread_mutex_lock(&storage->lock);
        writeback_unreserve(storage->buffer, 1);
        uint64_t checkpoint = checkpoint_of(store, write);
        for (uint64_t end = min_u64(write->count, (uint64_t)i + page_rows); i < end; i++) {
            sealed |= writeback_put(storage->buffer, &store->backlog, &rows[i], checkpoint);
            for (int kind = 0; !checkpoint && kind < COMPACTION_KINDS; kind++)
                store->compactions[kind].put_bytes += sizeof *rows + rows[i].size;
        }
        if (sealed)
            storage_announce(storage);
        sealed = false;
        pthread_mutex_unlock(&storage->lock);
    }
}

embc_status store_health(struct store *store, embc_error *error) {
    embc_status status = EMBC_OK;
    pthread_mutex_lock(&store->storage->lock);
    if (retry_is_failing(&store->writing))
        status = FAIL(error, store->writing.error.status, "%s", store->writing.error.message);
    pthread_mutex_unlock(&store->storage->lock);
    return status;
}

void store_retry(struct store *store) {
    pthread_mutex_lock(&store->storage->lock);
    if (retry_is_failing(&store->writing))
        retry_at_once(&store->writing);
    storage_announce(store->storage);
    pthread_mutex_unlock(&store->storage->lock);
}

void store_expire(struct store *store, uint32_t table, uint64_t stamp) {
    pthread_mutex_lock(&store->storage->lock);
    watermarks_raise(&store->watermarks, table, stamp);
    pthread_mutex_unlock(&store->storage->lock);
}

/* Every later compaction drops the table's rows. Rewriting all the others for it now pays only
 * where the table is a good part of the model, or the model is small. */
embc_status store_drop_table(struct store *store, uint32_t table, embc_error *error) {
    enum { SMALL_MODEL_BYTES = 256 << 20 };
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    bool noted = watermarks_raise(&store->watermarks, table, WATERMARK_DROPPED);
    writeback_seal(storage->buffer, &store->backlog);
    bool written = noted && batch_writer_drain(store, NULL) == EMBC_OK;
    uint64_t all_bytes = level_bytes(&store->levels, 0, LEVEL_COUNT);
    pthread_mutex_unlock(&storage->lock);
    if (written && (all_bytes <= SMALL_MODEL_BYTES ||
                    database_table_bytes(store->database, table) >= all_bytes / 8)) {
        pthread_mutex_lock(&storage->lock);
        compactor_compact_all(store);
        pthread_mutex_unlock(&storage->lock);
    }
    return noted ? EMBC_OK : FAIL_NO_MEMORY(error, "dropping a table");
}

embc_status store_list_snapshots(struct store *store, embc_snapshot_info **list, uint32_t *count,
                                 embc_error *error) {
    return commits_list_snapshots(store->commits, list, count, error);
}

embc_status store_delete_snapshot(struct store *store, const char *name, embc_error *error) {
    return commits_delete_snapshot(store->commits, name, error);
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
