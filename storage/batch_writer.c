/* The batch writer. It writes each store's batches in the order that they were sealed, and captures
 * a checkpoint before the first batch that is not part of it. A batch that cannot be written stays
 * in the buffer, and is tried again. */
#include "storage/store.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>

/* The capture is as late as it can be, since compactions cannot free the files that it holds. */
bool batch_writer_may_capture(const struct store *store) {
    const struct store_checkpoint *checkpoint = &store->checkpoint;
    const struct write_batch *next = STAILQ_FIRST(&store->backlog.sealed);
    return checkpoint->number && !checkpoint->captured &&
           store->backlog.written_count >= checkpoint->earlier_batches &&
           (next ? next->checkpoint != checkpoint->number : checkpoint->ending);
}

static void capture(struct store *store) {
    struct storage *storage = store->storage;
    uint64_t number = store->checkpoint.number;
    struct live_files files = {0};
    embc_error error = {0};
    pthread_mutex_unlock(&storage->lock);
    embc_status status = database_capture(store->database, &files, &error);
    fault_point("commit.captured");
    pthread_mutex_lock(&storage->lock);
    if (store->checkpoint.number == number) {
        store->checkpoint.manifest.files = files;
        store->checkpoint.captured = true;
        store->checkpoint.levels = store->levels;
        store_count_checkpoint_debt(store);
        if (status != EMBC_OK)
            store->checkpoint.error = error;
        return;
    }
    pthread_mutex_unlock(&storage->lock);
    live_files_free(&files);
    pthread_mutex_lock(&storage->lock);
}

struct sorted_batch {
    const struct writeback *buffer;
    const struct sortable_row *rows;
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

/* They may be what has filled the disk. */
static size_t leave_out_dropped(struct store *store, struct sortable_row *rows, size_t count) {
    size_t kept = 0;
    bool dropped = false;
    for (size_t i = 0, table = 0; i < count; i++) {
        if (rows[i].table != table) {
            table = rows[i].table;
            pthread_mutex_lock(&store->storage->lock);
            dropped = is_dropped(watermarks_get(&store->watermarks, rows[i].table));
            pthread_mutex_unlock(&store->storage->lock);
        }
        if (!dropped)
            rows[kept++] = rows[i];
    }
    return kept;
}

/* It gives no file if no row is left to write. */
static embc_status write_file(struct store *store, const struct write_batch *batch,
                              struct sst_file **file, embc_error *error) {
    struct writeback *buffer = store->storage->buffer;
    struct sortable_row *rows = memory_resize(NULL, 2 * batch->entries, sizeof *rows);
    if (!rows)
        return FAIL_NO_MEMORY(error, "sorting rows");
    writeback_list(buffer, batch, rows);
    struct sortable_row *in_order = sort_rows(rows, batch->entries);
    struct sorted_batch sorted = {buffer, in_order,
                                  leave_out_dropped(store, in_order, batch->entries)};
    embc_status status = sorted.count
                             ? database_add_file(store->database, sorted.count, batch->bytes,
                                                 batch->sequence, row_at, &sorted, file, error)
                             : EMBC_OK;
    free(rows);
    if (status == EMBC_OK) {
        store_update_levels(store);
        space_update(store);
    }
    return status;
}

static void note_file(struct store *store, const struct write_batch *batch, struct sst_file *file) {
    struct store_checkpoint *checkpoint = &store->checkpoint;
    if (checkpoint->captured && batch->checkpoint == checkpoint->number) {
        if (!live_files_add(&checkpoint->manifest.files, file, NOT_IN_MANIFEST))
            (void)FAIL_NO_MEMORY(&checkpoint->error, "a commit");
        checkpoint->on_top_bytes += sst_file_metadata(file).size;
        store_count_checkpoint_debt(store);
    }
    for (int kind = 0; kind < COMPACTION_KINDS; kind++) {
        store->compactions[kind].added_bytes += sst_file_metadata(file).size;
        store->compactions[kind].added_files++;
    }
    store->rows_written += batch->entries - batch->absences;
    /* The rows that it hides may be in files that have been filtered already. A checkpoint
     * has its own copy of the version, which must rise too if the batch belongs to it. */
    store->watermarks.version += batch->has_deletions;
    if (checkpoint->number && (store->backlog.written_count < checkpoint->earlier_batches ||
                               batch->checkpoint == checkpoint->number))
        checkpoint->manifest.watermarks.version += batch->has_deletions;
    store->progress++;
}

static void write_batch(struct store *store) {
    struct storage *storage = store->storage;
    const struct write_batch *batch = STAILQ_FIRST(&store->backlog.sealed);
    struct sst_file *file = NULL;
    embc_error error = {0};
    pthread_mutex_unlock(&storage->lock);
    embc_status status = write_file(store, batch, &file, &error);
    fault_point("writeback.ingested");
    pthread_mutex_lock(&storage->lock);
    bool news = store_note_attempt(store, &store->writing, "writing rows", &error);
    if (status == EMBC_OK) {
        if (file)
            note_file(store, batch, file);
        while (writeback_retire_page(storage->buffer, &store->backlog)) {
            /* Lets puts and reads in between. */
            pthread_mutex_unlock(&storage->lock);
            pthread_mutex_lock(&storage->lock);
        }
    }
    pthread_mutex_unlock(&storage->lock);
    sst_file_unref(file);
    if (status == EMBC_OK || news)
        storage_wake(storage);
    pthread_mutex_lock(&storage->lock);
}

static struct store *next_store(struct storage *storage, uint64_t *until_ns) {
    struct store *store;
    TAILQ_FOREACH(store, &storage->stores, turn) {
        if (store->closing)
            continue;
        if (batch_writer_may_capture(store)
                ? !reclaimer_delays_capture(store)
                : !STAILQ_EMPTY(&store->backlog.sealed) &&
                      retry_is_due(&store->writing, until_ns) && !compactor_holds_files(store))
            break;
    }
    return store;
}

void *batch_writer_main(void *argument) {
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
        if (batch_writer_may_capture(store))
            capture(store);
        else
            write_batch(store);
        store_leave(store);
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}

embc_status batch_writer_drain(struct store *store, embc_error *error) {
    uint64_t sealed = store->backlog.sealed_count;
    retry_at_once(&store->writing);
    storage_announce(store->storage);
    while (store->backlog.written_count < sealed ||
           (store->checkpoint.number && !store->checkpoint.captured)) {
        const embc_error *cause = &store->writing.error;
        if (retry_is_failing(&store->writing))
            return FAIL(error, cause->status, "%s", cause->message);
        storage_wait(store->storage, UINT64_MAX);
    }
    return EMBC_OK;
}
