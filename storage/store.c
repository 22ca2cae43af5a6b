/* One model: opening and closing it, putting rows, and its snapshots. */
#include "storage/state.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"

#include <stdio.h>
#include <stdlib.h>

static void free_store(struct store *store) {
    database_close(store->database);
    finder_destroy(store->finder);
    commits_close(store->commits);
    runs_destroy(store->runs);
    free(store->floors.items);
    pthread_mutex_destroy(&store->shape_lock);
    free(store);
}

static embc_status load(struct store *store, struct store_opening *opening, embc_error *error) {
    struct storage *storage = store->storage;
    struct path path = directory_of_model(&storage->directory, opening->name);
    store->runs = runs_create(storage->io, path.text, janitor_wake, storage);
    store->finder = finder_create(storage->guides, storage->io);
    if (!store->runs || !store->finder)
        return FAIL_NO_MEMORY(error, "a model");
    struct image image = {0};
    TRY(commits_open(path.text, store->runs, &store->commits, opening->salvage ? NULL : &image,
                     error));
    fault_point("open.swept");
    embc_status status = database_open(store->runs, &image, store->finder, &store->database, error);
    if (status == EMBC_OK) {
        database_shape(store->database, &store->shape);
        store->floors = image.floors;
        opening->catalog = image.catalog;
        opening->committed_unix_ns = image.unix_ns;
        image.floors = (struct floors){0};
        image.catalog = (struct catalog){0};
    }
    image_free(&image);
    return status;
}

embc_status store_open(struct storage *storage, struct store_opening *opening, struct store **out,
                       embc_error *error) {
    TRY(directory_admit(&storage->directory, opening, error));
    struct store *store = memory_new(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY(error, "a model");
    store->storage = storage;
    pthread_mutex_init(&store->shape_lock, NULL);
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
    image_free(&store->cut.image);
    free_store(store);
}

struct store_stats store_stats(struct store *store) {
    return (struct store_stats){store->rows_read, store->rows_written, store->progress};
}

bool store_put(struct store *store, const struct stored_row *row, bool for_checkpoint) {
    struct storage *storage = store->storage;
    bool sealed = false;
    pthread_mutex_lock(&storage->lock);
    uint64_t cut = for_checkpoint ? store->cut.number : 0;
    bool taken = (cut || !merger_holds_puts(store)) &&
                 writeback_put(storage->buffer, &store->backlog, row, cut, &sealed);
    for (int kind = 0; taken && !cut && kind < MERGE_KINDS; kind++)
        store->merging[kind].put_bytes += sizeof *row + row->size;
    pthread_mutex_unlock(&storage->lock);
    if (sealed)
        storage_announce(storage);
    return taken;
}

void store_expire(struct store *store, uint32_t table, uint64_t stamp) {
    pthread_mutex_lock(&store->storage->lock);
    floors_raise(&store->floors, table, stamp);
    pthread_mutex_unlock(&store->storage->lock);
}

/* Every later merge drops the table's rows. Rewriting all the others for it now pays only where
 * the table is a good part of the model, or the model is small. */
embc_status store_drop_table(struct store *store, uint32_t table, embc_error *error) {
    enum { SMALL_MODEL_BYTES = 256 << 20 };
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    bool noted = floors_raise(&store->floors, table, UINT64_MAX);
    writeback_seal(storage->buffer, &store->backlog);
    bool written = noted && writer_drain(store, NULL) == EMBC_OK;
    uint64_t all_bytes = shape_bytes(&store->shape, 0, LEVELS);
    pthread_mutex_unlock(&storage->lock);
    if (written && (all_bytes <= SMALL_MODEL_BYTES ||
                    database_table_bytes(store->database, table) >= all_bytes / 8)) {
        pthread_mutex_lock(&storage->lock);
        merger_merge_all(store);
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
    struct image image;
    TRY(commits_read_snapshot(store->commits, name, &image, error));
    struct database *trial = NULL;
    embc_status status = database_open(store->runs, &image, NULL, &trial, error);
    database_close(trial);
    fault_point("restore.checked");
    if (status == EMBC_OK)
        status = commits_add(store->commits, &image, NULL, false, store_progress(store), error);
    fault_point("restore.promoted");
    image_free(&image);
    return status;
}

embc_status store_verify(struct store *store, uint64_t *bytes_checked, embc_error *error) {
    return commits_verify(store->commits, store_progress(store), bytes_checked, error);
}
