/* A view is a database of its own, opened from a commit manifest. It shares the SST files and
 * writes nothing. The reclaimer may give it other files with the same rows at any time. Its
 * database then closes, and the next call opens the new one where it left off. */
#include "storage/store.h"

#include "protocol/base/memory.h"
#include "storage/sst/change_reader.h"

#include <stdlib.h>
#include <string.h>

struct store_view {
    struct store *store;
    uint64_t memory_bytes;
    struct holder holder; /* changes under the store's `views_lock` */
    LIST_ENTRY(store_view) link;

    pthread_mutex_t lock;            /* take it after `views_lock` */
    struct commit_manifest manifest; /* without its catalog */
    struct database *database;
    struct database_cursor *cursor;
    struct database_changes *changes; /* NULL until they are read */
    struct change_reader *reader;     /* of those */
    uint64_t after;
    uint32_t row_size; /* 0 unless it gives only changes */
    uint32_t table;
    uint64_t next_key;
    bool finished; /* the table has no more rows */
};

static void close_changes(struct store_view *view) {
    database_changes_close(view->changes);
    view->changes = NULL;
}

static void close_database(struct store_view *view) {
    close_changes(view);
    database_cursor_close(view->cursor);
    database_close(view->database);
    view->cursor = NULL;
    view->database = NULL;
}

static embc_status open_database(struct store_view *view, embc_error *error) {
    struct store *store = view->store;
    TRY(database_open(store->registry, &view->manifest.files, NULL, &view->database, error));
    embc_status status =
        database_cursor_open(view->database, store_progress(store), &view->cursor, error);
    if (status != EMBC_OK)
        close_database(view);
    return status;
}

static void free_view(struct store_view *view) {
    close_database(view);
    commit_manifest_free(&view->manifest);
    pthread_mutex_destroy(&view->lock);
    free(view);
}

/* It takes the manifest over, also when it fails. */
static embc_status view_manifest(struct store *store, struct commit_manifest *manifest,
                                 struct store_view **out, embc_error *error) {
    struct store_view *view = memory_new(1, sizeof *view);
    if (!view) {
        commit_manifest_free(manifest);
        return FAIL_NO_MEMORY(error, "a scan");
    }
    view->store = store;
    view->manifest = *manifest;
    view->holder.is_view = true;
    pthread_mutex_init(&view->lock, NULL);
    embc_status status = open_database(view, error);
    if (status != EMBC_OK) {
        free_view(view);
        return status;
    }
    struct level_sizes levels;
    database_level_sizes(view->database, &levels);
    view->manifest.debt_bytes = debt_of(&levels, 0, view->manifest.live_bytes);
    view->memory_bytes = sizeof *view + CHANGE_READER_BYTES + 2 * manifest->files.manifest.size +
                         database_memory_bound(view->database);
    pthread_mutex_lock(&store->views_lock);
    LIST_INSERT_HEAD(&store->views, view, link);
    holders_put(&store->holders, &view->holder, &view->manifest);
    pthread_mutex_unlock(&store->views_lock);
    *out = view;
    return EMBC_OK;
}

embc_status store_view_checkpoint(struct store *store, struct store_view **view,
                                  embc_error *error) {
    struct commit_manifest manifest;
    TRY(store_finish_checkpoint(store, &manifest, error));
    embc_status status = view_manifest(store, &manifest, view, error);
    store_forget_checkpoint(store);
    return status;
}

embc_status store_view_snapshot(struct store *store, const char *name, struct catalog *catalog,
                                struct store_view **view, embc_error *error) {
    struct commit_manifest manifest;
    TRY(commits_read_snapshot(store->commits, name, &manifest, error));
    struct catalog taken = manifest.catalog;
    manifest.catalog = (struct catalog){0};
    embc_status status = view_manifest(store, &manifest, view, error);
    if (status == EMBC_OK)
        *catalog = taken;
    else
        free(taken.bytes);
    space_update(store);
    return status;
}

uint64_t view_memory_bound(const struct store_view *view) {
    return view->memory_bytes;
}

static embc_status seek(struct store_view *view, embc_error *error) {
    if (!view->database)
        TRY(open_database(view, error));
    if (!view->row_size)
        return database_cursor_seek(view->cursor, view->table, view->next_key, error);
    if (!view->changes)
        TRY(database_changes_open(view->database, view->after, &view->changes, &view->reader,
                                  error));
    return change_reader_skip(view->reader, view->table, view->next_key, error);
}

void view_lock(struct store_view *view) {
    pthread_mutex_lock(&view->lock);
}

void view_unlock(struct store_view *view) {
    pthread_mutex_unlock(&view->lock);
}

embc_status view_seek(struct store_view *view, uint32_t table, embc_error *error) {
    return view_seek_changes(view, table, 0, 0, error);
}

embc_status view_seek_changes(struct store_view *view, uint32_t table, uint32_t size,
                              uint64_t after, embc_error *error) {
    if (table <= view->table || after != view->after)
        close_changes(view);
    view->after = after;
    view->row_size = size;
    view->table = table;
    view->next_key = 0;
    view->finished = false;
    return seek(view, error);
}

embc_status view_next(struct store_view *view, struct stored_row *row, embc_error *error) {
    *row = (struct stored_row){0};
    if (view->finished)
        return EMBC_OK;
    if (!view->database)
        TRY(seek(view, error));
    TRY(view->row_size ? change_reader_next(view->reader, view->table, view->row_size, row, error)
                       : database_cursor_next(view->cursor, row, error));
    if (row->size > MOST_ROW_BYTES)
        return FAIL(error, EMBC_CORRUPT, "model \"%s\" has a stored row of %u bytes",
                    view->store->name, row->size);
    view->finished = !row->table || row->key == UINT64_MAX;
    view->next_key = row->key + 1;
    return EMBC_OK;
}

void view_close(struct store_view *view) {
    if (!view)
        return;
    struct store *store = view->store;
    pthread_mutex_lock(&store->views_lock);
    LIST_REMOVE(view, link);
    holders_remove(&store->holders, &view->holder);
    pthread_mutex_unlock(&store->views_lock);
    free_view(view);
    space_update(store);
}

/* ---- Shrinking ---- */

static embc_status find_holder(struct store *store, uint64_t serial, struct store_view **view,
                               embc_error *error) {
    LIST_FOREACH(*view, &store->views, link) {
        if ((*view)->holder.serial == serial)
            return EMBC_OK;
    }
    return FAIL(error, EMBC_NOT_FOUND, "the view has closed");
}

embc_status views_read_holder(struct store *store, uint64_t serial,
                              struct commit_manifest *manifest, embc_error *error) {
    struct store_view *view;
    pthread_mutex_lock(&store->views_lock);
    embc_status status = find_holder(store, serial, &view, error);
    if (status == EMBC_OK) {
        *manifest = (struct commit_manifest){.live_bytes = view->manifest.live_bytes};
        if (!live_files_copy(&manifest->files, &view->manifest.files) ||
            !watermarks_copy(&manifest->watermarks, &view->manifest.watermarks))
            status = FAIL_NO_MEMORY(error, "a compaction");
    }
    pthread_mutex_unlock(&store->views_lock);
    return status;
}

embc_status views_replace_holder(struct store *store, uint64_t serial,
                                 struct commit_manifest *manifest, embc_error *error) {
    struct store_view *view;
    pthread_mutex_lock(&store->views_lock);
    embc_status status = find_holder(store, serial, &view, error);
    if (status == EMBC_OK) {
        pthread_mutex_lock(&view->lock);
        close_database(view);
        struct commit_manifest old = view->manifest;
        view->manifest = *manifest;
        *manifest = old;
        pthread_mutex_unlock(&view->lock);
        holders_put(&store->holders, &view->holder, &view->manifest);
    }
    pthread_mutex_unlock(&store->views_lock);
    return status;
}
