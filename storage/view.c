/* A view is a database of its own, opened from a commit manifest. It shares the SST files and
 * writes nothing. */
#include "storage/store.h"

#include "protocol/base/memory.h"

#include <stdlib.h>

struct store_view {
    struct database *database;
    struct database_cursor *cursor;
    uint64_t memory_bytes;
};

static embc_status view_manifest(struct store *store, const struct commit_manifest *manifest,
                                 struct store_view **out, embc_error *error) {
    struct store_view *view = memory_new(1, sizeof *view);
    if (!view)
        return FAIL_NO_MEMORY(error, "a scan");
    embc_status status =
        database_open(store->registry, &manifest->files, NULL, &view->database, error);
    if (status == EMBC_OK)
        status = database_cursor_open(view->database, store_progress(store), &view->cursor, error);
    if (status == EMBC_OK) {
        view->memory_bytes = database_memory_bound(view->database);
        *out = view;
    } else {
        view_close(view);
    }
    return status;
}

embc_status store_view_checkpoint(struct store *store, struct store_view **view,
                                  embc_error *error) {
    struct commit_manifest manifest;
    TRY(store_finish_checkpoint(store, &manifest, error));
    embc_status status = view_manifest(store, &manifest, view, error);
    commit_manifest_free(&manifest);
    return status;
}

embc_status store_view_snapshot(struct store *store, const char *name, struct catalog *catalog,
                                struct store_view **view, embc_error *error) {
    struct commit_manifest manifest;
    TRY(commits_read_snapshot(store->commits, name, &manifest, error));
    embc_status status = view_manifest(store, &manifest, view, error);
    if (status == EMBC_OK) {
        *catalog = manifest.catalog;
        manifest.catalog = (struct catalog){0};
    }
    commit_manifest_free(&manifest);
    return status;
}

uint64_t view_memory_bound(const struct store_view *view) {
    return view->memory_bytes;
}

embc_status view_seek(struct store_view *view, uint32_t table, embc_error *error) {
    return database_cursor_seek(view->cursor, table, error);
}

embc_status view_next(struct store_view *view, struct stored_row *row, embc_error *error) {
    return database_cursor_next(view->cursor, row, error);
}

void view_close(struct store_view *view) {
    if (!view)
        return;
    database_cursor_close(view->cursor);
    database_close(view->database);
    free(view);
}
