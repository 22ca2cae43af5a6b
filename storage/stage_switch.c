/* Bringing a stage's files into the working copy. A second database is opened with the files of
 * both, and takes the place of the first, which is never changed. So a failure leaves nothing to
 * undo, and the switch itself only hands the point reader a new list of files. */
#include "storage/stage.h"

#include "protocol/base/fault.h"
#include "protocol/base/util.h"

#include <semaphore.h>

/* ---- Comparing ---- */

struct blocking_read {
    struct store_read read;
    sem_t done;
};

static void on_read(struct store_read *read) {
    sem_post(&CONTAINER_OF(read, struct blocking_read, read)->done);
}

static embc_status read_now(struct store *store, struct row_read *rows, uint32_t count,
                            embc_error *error) {
    struct blocking_read awaited = {.read = {.rows = rows, .count = count, .done = on_read}};
    sem_init(&awaited.done, 0, 0);
    store_read(store, &awaited.read);
    while (sem_wait(&awaited.done)) {
    }
    sem_destroy(&awaited.done);
    const embc_error *cause = &awaited.read.error;
    return cause->status ? FAIL(error, cause->status, "%s", cause->message) : EMBC_OK;
}

/* The batches are done with, so their memory serves for the reads. */
embc_status stage_compare(struct store_stage *stage, uint32_t table, uint32_t row_size,
                          stage_visitor *visit, void *context, embc_error *error) {
    enum { MOST_READS = 1 << 14 };
    struct store *store = stage->store;
    if (!stage->alone) {
        TRY(database_open_sinking(store->registry, &stage->files, &stage->alone, error));
        TRY(database_cursor_open(stage->alone, store_progress(store), &stage->cursor, error));
    }
    TRY(database_cursor_seek(stage->cursor, table, 0, error));
    uint64_t most = min_u64(MOST_READS, stage->batch_bytes / (sizeof(struct stored_row) +
                                                              sizeof(struct row_read) + row_size));
    struct stored_row *staged = (struct stored_row *)stage->batches[0].memory;
    struct row_read *present = (struct row_read *)(staged + most);
    char *bytes = (char *)(present + most);
    for (uint32_t count = (uint32_t)most; count == most;) {
        for (count = 0; count < most; count++) {
            TRY(database_cursor_next(stage->cursor, &staged[count], error));
            if (!staged[count].table)
                break;
            present[count] = (struct row_read){.table = table,
                                               .size = row_size,
                                               .key = staged[count].key,
                                               .bytes = bytes + (size_t)count * row_size};
        }
        if (count)
            TRY(read_now(store, present, count, error));
        for (uint32_t i = 0; i < count; i++)
            visit(context, &staged[i], &present[i]);
        store->progress++;
    }
    return EMBC_OK;
}

/* ---- Switching ---- */

static embc_status hold_still(struct store_stage *stage, struct level_sizes *levels,
                              uint64_t *room_bytes, embc_error *error) {
    struct store *store = stage->store;
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    writeback_seal(storage->buffer, &store->backlog);
    embc_status status = batch_writer_drain(store, error);
    store->switching = stage->holding = status == EMBC_OK;
    database_hurry(store->database, true);
    while (store->switching && store->workers)
        storage_wait(storage, UINT64_MAX);
    database_hurry(store->database, false);
    *levels = store->levels;
    *room_bytes = space_room_bytes(store);
    pthread_mutex_unlock(&storage->lock);
    return status;
}

void stage_call_off(struct store_stage *stage) {
    struct storage *storage = stage->store->storage;
    pthread_mutex_lock(&storage->lock);
    stage->store->switching &= !stage->holding;
    stage->holding = false;
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
}

/* Files in level 0 are soon written again, so many had better go below it. Each time that may take
 * another level, though, and it is the compaction of level 0 that keeps those few. */
static bool is_bulk(const struct store_stage *stage, const struct level_sizes *levels) {
    return stage->files.count >= (level_count_used(levels, LEVEL_COUNT) < MOST_STAGED_RUNS
                                      ? FEWEST_LEVEL0_INPUTS
                                      : MOST_LEVEL0_INPUTS);
}

/* No file can go below one that it overlaps. If this cannot be done, the switch still works. */
static void empty_level0(struct store *store, const struct level_sizes *levels,
                         uint64_t room_bytes) {
    unsigned end = level_next_used(levels, 1);
    if (!levels->level0_files || end == 1 || levels->bytes[0] > room_bytes)
        return;
    struct compaction compaction = {.level0_files = levels->level0_files,
                                    .first = 1,
                                    .end = end,
                                    .output = end - 1,
                                    .input_bytes = levels->bytes[0]};
    struct watermarks watermarks = {0};
    pthread_mutex_lock(&store->storage->lock);
    bool copied = store_copy_watermarks(store, &watermarks);
    pthread_mutex_unlock(&store->storage->lock);
    embc_error ignored;
    if (copied)
        database_compact(store->database, &compaction, &watermarks, store_progress(store),
                         &ignored);
    watermarks_free(&watermarks);
    store_update_levels(store);
}

static embc_status sink(struct store *store, struct live_files *files, embc_error *error) {
    struct database *database;
    TRY(database_open_sinking(store->registry, files, &database, error));
    live_files_free(files);
    embc_status status = database_capture(database, files, error);
    database_close(database);
    return status;
}

static embc_status open_successor(struct store_stage *stage, bool bulk, struct live_files *files,
                                  embc_error *error) {
    struct store *store = stage->store;
    TRY(database_capture(store->database, files, error));
    for (size_t i = 0; i < stage->files.count; i++)
        if (!live_files_add(files, stage->files.items[i].sst, NOT_IN_MANIFEST))
            return FAIL_NO_MEMORY(error, "an import");
    if (bulk)
        TRY(sink(store, files, error));
    return database_open(store->registry, files, NULL, &stage->successor, error);
}

embc_status stage_prepare(struct store_stage *stage, embc_error *error) {
    if (!stage->files.count)
        return EMBC_OK;
    struct level_sizes levels;
    uint64_t room_bytes;
    TRY(hold_still(stage, &levels, &room_bytes, error));
    bool bulk = is_bulk(stage, &levels);
    if (bulk)
        empty_level0(stage->store, &levels, room_bytes);
    struct live_files files = {0};
    embc_status status = open_successor(stage, bulk, &files, error);
    live_files_free(&files);
    fault_point("stage.prepared");
    return status;
}

embc_status stage_switch(struct store_stage *stage, embc_error *error) {
    struct store *store = stage->store;
    struct database *old = store->database;
    if (!stage->files.count)
        return EMBC_OK;
    TRY(database_succeed(stage->successor, old, error));
    store->database = stage->successor;
    stage->successor = NULL;
    database_close(old);
    stage_drop_files(stage);
    store_update_levels(store);
    fault_point("stage.switched");
    stage_call_off(stage);
    return EMBC_OK;
}
