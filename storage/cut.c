/* Cuts, and the commits made of them. A cut is the database as it is once all earlier puts are in
 * it, and on top of that the runs of the rows put for the cut. */
#include "storage/state.h"

#include "protocol/base/fault.h"

#include <assert.h>

void store_begin_checkpoint(struct store *store) {
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    assert(!store->cut.number);
    writeback_seal(storage->buffer, &store->backlog);
    store->cut =
        (struct cut){.number = ++store->last_cut, .capture_at = store->backlog.sealed_count};
    if (!floors_copy(&store->cut.image.floors, &store->floors))
        (void)FAIL_NO_MEMORY(&store->cut.error, "a commit");
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
}

static embc_status end_cut(struct store *store, bool wanted, struct image *image,
                           embc_error *error) {
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    writeback_seal_cut(storage->buffer, &store->backlog);
    embc_status status = wanted ? writer_drain(store, error) : EMBC_OK;
    if (status == EMBC_OK && store->cut.error.status != EMBC_OK)
        status = FAIL(error, store->cut.error.status, "%s", store->cut.error.message);
    *image = store->cut.image;
    store->cut = (struct cut){0};
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    if (status != EMBC_OK || !wanted)
        image_free(image);
    return status;
}

embc_status cut_finish(struct store *store, struct image *image, embc_error *error) {
    return end_cut(store, true, image, error);
}

void store_abandon_checkpoint(struct store *store) {
    struct image image;
    end_cut(store, false, &image, NULL);
}

embc_status store_commit(struct store *store, const struct catalog *catalog, const char *snapshot,
                         bool replace, embc_error *error) {
    struct image image;
    TRY(cut_finish(store, &image, error));
    fault_point("commit.written");
    image.catalog = *catalog;
    embc_status status =
        commits_add(store->commits, &image, snapshot, replace, store_progress(store), error);
    image.catalog = (struct catalog){0};
    image_free(&image);
    return status;
}
