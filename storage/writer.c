/* The writer. For each store it writes batches in the order sealed, and captures a cut between the
 * last batch before it and the first one after. What fails stays in the buffer, and is tried again.
 */
#include "storage/state.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>

static bool capture_is_due(const struct store *store) {
    return store->cut.number && !store->cut.captured &&
           store->backlog.written_count == store->cut.capture_at;
}

static void capture(struct store *store) {
    struct storage *storage = store->storage;
    uint64_t number = store->cut.number;
    struct image image = {0};
    embc_error error = {0};
    pthread_mutex_unlock(&storage->lock);
    embc_status status = database_capture(store->database, &image, &error);
    fault_point("commit.captured");
    pthread_mutex_lock(&storage->lock);
    if (store->cut.number == number) {
        image.floors = store->cut.image.floors;
        store->cut.image = image;
        store->cut.captured = true;
        if (status != EMBC_OK)
            store->cut.error = error;
        return;
    }
    pthread_mutex_unlock(&storage->lock);
    image_free(&image);
    pthread_mutex_lock(&storage->lock);
}

struct sorted_batch {
    const struct writeback *buffer;
    const struct ordered *rows;
    size_t count;
};

static struct stored_row row_at(void *context, size_t at) {
    enum { AHEAD = 4 };
    const struct sorted_batch *batch = context;
    struct stored_row row = writeback_row(batch->buffer, batch->rows[at].place);
    if (at + AHEAD < batch->count)
        writeback_prefetch(batch->buffer, batch->rows[at + AHEAD].place, row.size);
    return row;
}

static embc_status make_run(struct store *store, const struct batch *batch, struct run **run,
                            embc_error *error) {
    struct writeback *buffer = store->storage->buffer;
    struct ordered *rows = memory_resize(NULL, 2 * batch->rows, sizeof *rows);
    if (!rows)
        return FAIL_NO_MEMORY(error, "sorting rows");
    writeback_list(buffer, batch, rows);
    struct sorted_batch sorted = {buffer, order_rows(rows, batch->rows), batch->rows};
    embc_status status =
        database_add_run(store->database, batch->rows, batch->bytes, row_at, &sorted, run, error);
    free(rows);
    if (status == EMBC_OK)
        store_update_shape(store);
    return status;
}

static void note_run(struct store *store, const struct batch *batch, struct run *run) {
    if (batch->cut && batch->cut == store->cut.number && !image_add_run(&store->cut.image, run, 0))
        (void)FAIL_NO_MEMORY(&store->cut.error, "a commit");
    for (int kind = 0; kind < MERGE_KINDS; kind++) {
        store->merging[kind].added_bytes += run_facts(run).size;
        store->merging[kind].added_runs++;
    }
    store->rows_written += batch->rows;
    store->progress++;
}

static void write_batch(struct store *store) {
    struct storage *storage = store->storage;
    const struct batch *batch = STAILQ_FIRST(&store->backlog.sealed);
    struct run *run = NULL;
    embc_error error = {0};
    pthread_mutex_unlock(&storage->lock);
    embc_status status = make_run(store, batch, &run, &error);
    fault_point("writeback.ingested");
    pthread_mutex_lock(&storage->lock);
    bool news = setback_note(&store->writing, store, "writing rows", &error);
    if (status == EMBC_OK) {
        note_run(store, batch, run);
        while (writeback_retire_page(storage->buffer, &store->backlog)) {
            /* Lets puts and reads in between. */
            pthread_mutex_unlock(&storage->lock);
            pthread_mutex_lock(&storage->lock);
        }
    }
    pthread_mutex_unlock(&storage->lock);
    run_release(run);
    if (status == EMBC_OK || news)
        storage_wake(storage);
    pthread_mutex_lock(&storage->lock);
}

static struct store *next_store(struct storage *storage, uint64_t *until_ns) {
    struct store *store;
    TAILQ_FOREACH(store, &storage->stores, turn) {
        if (store->closing)
            continue;
        if (capture_is_due(store) ||
            (!STAILQ_EMPTY(&store->backlog.sealed) && setback_over(&store->writing, until_ns) &&
             !merger_holds_runs(store)))
            break;
    }
    return store;
}

void *writer_main(void *argument) {
    struct storage *storage = argument;
    pthread_setname_np(pthread_self(), "embc-writer");
    pthread_mutex_lock(&storage->lock);
    while (!storage->stopping) {
        uint64_t until_ns = UINT64_MAX;
        struct store *store = next_store(storage, &until_ns);
        if (!store) {
            storage_wait(storage, until_ns);
            continue;
        }
        store_enter(store);
        if (capture_is_due(store))
            capture(store);
        else
            write_batch(store);
        store_leave(store);
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}

embc_status writer_drain(struct store *store, embc_error *error) {
    uint64_t sealed = store->backlog.sealed_count;
    setback_doubt(&store->writing);
    storage_announce(store->storage);
    while (store->backlog.written_count < sealed || (store->cut.number && !store->cut.captured)) {
        const embc_error *cause = &store->writing.error;
        if (setback_stands(&store->writing))
            return FAIL(error, cause->status, "%s", cause->message);
        storage_wait(store->storage, UINT64_MAX);
    }
    return EMBC_OK;
}
