/* Writing a stage's files. It is an external merge sort that has nothing to merge while keys rise:
 * rows gather in one batch while a thread sorts and writes the other, and the newest runs are
 * merged when there are too many. */
#include "storage/stage.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/sst/hash_index.h"

#include <stdlib.h>

enum {
    PLACE_BYTES = 8,
    /* What the writer needs for a row, which counts towards the batch's size. */
    WRITER_BYTES_PER_ROW = 2 * sizeof(struct sortable_row) + INDEX_BUILDER_BYTES_PER_ROW,
    DATABASE_BYTES = 2 << 20, /* for the databases that it opens, and a cursor */
    SPACE_PAUSE_NS = 100 * 1000 * 1000,
};

uint64_t stage_memory_bound(uint64_t batch_bytes) {
    return 2 * batch_bytes + WRITE_BUFFER_BYTES + DATABASE_BYTES;
}

static void empty_batch(struct staged_batch *batch) {
    struct store *store = batch->stage->store;
    pthread_mutex_lock(&store->storage->lock);
    uint64_t most = (uint64_t)space_most_batch_pages(store) * WRITEBACK_PAGE_BYTES;
    pthread_mutex_unlock(&store->storage->lock);
    *batch = (struct staged_batch){batch->stage, batch->memory, .rising = true,
                                   .most_bytes = min_u64(most, batch->stage->batch_bytes)};
}

embc_status stage_open(struct store *store, uint64_t batch_bytes, uint64_t sequence,
                       struct store_stage **out, embc_error *error) {
    struct store_stage *stage = memory_new(1, sizeof *stage);
    char *memory = stage ? memory_map(2 * batch_bytes) : NULL;
    if (!memory) {
        free(stage);
        return FAIL_NO_MEMORY(error, "an import");
    }
    *stage = (struct store_stage){
        store,
        batch_bytes,
        sequence,
        {{.stage = stage, .memory = memory}, {.stage = stage, .memory = memory + batch_bytes}},
        .filling = stage->batches};
    empty_batch(stage->filling);
    *out = stage;
    return EMBC_OK;
}

/* ---- Disk space ---- */

static void give_space_back(struct staged_batch *batch) {
    struct store *store = batch->stage->store;
    pthread_mutex_lock(&store->storage->lock);
    store->space.staging_bytes -= batch->claimed_bytes;
    pthread_mutex_unlock(&store->storage->lock);
    space_update(store);
}

/* Where there is no room, the claim sets the reclaimer to work. */
static embc_status claim_space(struct staged_batch *batch, embc_error *error) {
    struct store *store = batch->stage->store;
    struct storage *storage = store->storage;
    batch->claimed_bytes = batch->used_bytes + batch->rows * ROW_OVERHEAD_BYTES;
    pthread_mutex_lock(&storage->lock);
    store->space.staging_bytes += batch->claimed_bytes;
    storage_announce(storage);
    embc_status status = EMBC_OK;
    while (space_pressure(store) == SPACE_EXHAUSTED && !(status = space_health(store, error))) {
        storage_wait(storage, monotonic_ns() + SPACE_PAUSE_NS);
        pthread_mutex_unlock(&storage->lock);
        space_sample(store);
        pthread_mutex_lock(&storage->lock);
    }
    pthread_mutex_unlock(&storage->lock);
    return status;
}

/* ---- The writer ---- */

struct sorted_rows {
    const char *memory;
    const struct sortable_row *rows;
};

static uint64_t bytes_in_batch(const struct stored_row *row) {
    return round_up(sizeof *row + row->size, PLACE_BYTES);
}

static struct stored_row row_at(void *context, size_t at) {
    const struct sorted_rows *sorted = context;
    return *(const struct stored_row *)(sorted->memory +
                                        (size_t)sorted->rows[at].place * PLACE_BYTES);
}

/* The sort is stable, so the last of equal keys is the newest. */
static struct sortable_row *list_distinct(const struct staged_batch *batch,
                                          struct sortable_row *rows, size_t *count) {
    for (size_t i = 0, at = 0; i < batch->rows; i++) {
        const struct stored_row *row = (const struct stored_row *)(batch->memory + at);
        rows[i] = (struct sortable_row){row->key, row->table, (uint32_t)(at / PLACE_BYTES)};
        at += bytes_in_batch(row);
    }
    rows = batch->rising ? rows : sort_rows(rows, batch->rows);
    *count = 0;
    for (size_t i = 0; i < batch->rows; i++)
        if (i + 1 == batch->rows || rows[i].key != rows[i + 1].key ||
            rows[i].table != rows[i + 1].table)
            rows[(*count)++] = rows[i];
    return rows;
}

static embc_status add_file(struct store_stage *stage, struct sst_file *file,
                            struct sortable_row first, struct sortable_row last) {
    struct entry_key first_key = entry_key_of(first.table, first.key);
    if (!live_files_add(&stage->files, file, NOT_IN_MANIFEST))
        return FAIL_NO_MEMORY(&stage->error, "an import");
    if (!stage->run_count || !entry_key_before(&stage->runs[stage->run_count - 1].last, &first_key))
        stage->runs[stage->run_count++] = (struct staged_run){.first_file = stage->files.count - 1};
    stage->runs[stage->run_count - 1].last = entry_key_of(last.table, last.key);
    stage->runs[stage->run_count - 1].bytes += sst_file_metadata(file).size;
    return EMBC_OK;
}

static embc_status write_rows(struct staged_batch *batch, struct sortable_row *rows) {
    struct store_stage *stage = batch->stage;
    size_t count;
    struct sorted_rows sorted = {batch->memory, list_distinct(batch, rows, &count)};
    struct sst_file *file;
    TRY(claim_space(batch, &stage->error));
    TRY(database_write_file(stage->store->registry, count, batch->used_bytes, stage->sequence,
                            row_at, &sorted, &file, &stage->error));
    fault_point("stage.written");
    embc_status status = add_file(stage, file, sorted.rows[0], sorted.rows[count - 1]);
    sst_file_unref(file);
    stage->store->rows_written += count;
    stage->store->progress++;
    return status;
}

static void *write_batch(void *argument) {
    struct staged_batch *batch = argument;
    pthread_setname_np(pthread_self(), "embc-stage");
    struct sortable_row *rows = memory_resize(NULL, 2 * batch->rows, sizeof *rows);
    if (rows)
        write_rows(batch, rows);
    else
        (void)FAIL_NO_MEMORY(&batch->stage->error, "sorting rows");
    free(rows);
    give_space_back(batch);
    return NULL;
}

static embc_status await_writer(struct store_stage *stage, embc_error *error) {
    if (stage->writing)
        pthread_join(stage->writer, NULL);
    stage->writing = false;
    if (stage->error.status != EMBC_OK)
        return FAIL(error, stage->error.status, "%s", stage->error.message);
    return EMBC_OK;
}

/* Call it with no writer running. */
static embc_status start_writer(struct store_stage *stage, embc_error *error) {
    if (!stage->filling->rows)
        return EMBC_OK;
    int number = pthread_create(&stage->writer, NULL, write_batch, stage->filling);
    if (number)
        return FAIL(error, EMBC_NO_MEMORY, "cannot start a thread: %s", strerror(number));
    stage->writing = true;
    stage->filling = &stage->batches[stage->filling == stage->batches];
    empty_batch(stage->filling);
    return EMBC_OK;
}

embc_status stage_finish(struct store_stage *stage, embc_error *error) {
    TRY(await_writer(stage, error));
    TRY(start_writer(stage, error));
    return await_writer(stage, error);
}

/* ---- Taking rows ---- */

/* A batch also ends where a long sequence of rising keys does, as at the start of another export.
 * Its file would otherwise span the keys of both. */
static bool takes(const struct staged_batch *batch, const struct stored_row *row, bool rises) {
    uint64_t bytes = batch->used_bytes + batch->rows * WRITER_BYTES_PER_ROW;
    return bytes + bytes_in_batch(row) + WRITER_BYTES_PER_ROW <= batch->most_bytes &&
           (rises || !batch->rising || bytes < batch->most_bytes / 2);
}

static bool rises(const struct staged_batch *batch, const struct stored_row *row) {
    struct entry_key key = entry_key_of(row->table, row->key);
    return entry_key_before(&batch->last, &key);
}

static void append(struct staged_batch *batch, const struct stored_row *row) {
    struct stored_row *copy = (struct stored_row *)(batch->memory + batch->used_bytes);
    *copy = *row;
    if (row->size)
        copy->bytes = memcpy(copy + 1, row->bytes, row->size);
    batch->used_bytes += bytes_in_batch(row);
    batch->rows++;
    batch->rising &= rises(batch, row);
    batch->last = entry_key_of(row->table, row->key);
}

static embc_status copy_in_order(struct store_stage *stage, struct database_cursor *cursor,
                                 embc_error *error) {
    TRY(database_cursor_seek(cursor, ALL_TABLES, 0, error));
    for (struct stored_row row;;) {
        TRY(database_cursor_next(cursor, &row, error));
        if (!row.table)
            return stage_finish(stage, error);
        if (!takes(stage->filling, &row, true)) {
            TRY(await_writer(stage, error));
            TRY(start_writer(stage, error));
        }
        append(stage->filling, &row);
    }
}

/* It takes the newest runs, for as long as they weigh half as much as the one before them. */
static embc_status merge_runs(struct store_stage *stage, embc_error *error) {
    TRY(await_writer(stage, error));
    unsigned first = stage->run_count - 2;
    for (uint64_t bytes = stage->runs[first].bytes + stage->runs[first + 1].bytes;
         first && (2 * bytes >= stage->runs[first - 1].bytes || first >= MOST_STAGED_RUNS - 1);)
        bytes += stage->runs[--first].bytes;
    size_t kept = stage->runs[first].first_file;
    struct live_files inputs = {.items = stage->files.items + kept,
                                .count = stage->files.count - kept};
    struct database *database;
    TRY(database_open_sinking(stage->store->registry, &inputs, &database, error));
    while (stage->files.count > kept)
        sst_file_unref(stage->files.items[--stage->files.count].sst);
    stage->run_count = first;
    struct database_cursor *cursor = NULL;
    embc_status status =
        database_cursor_open(database, store_progress(stage->store), &cursor, error);
    if (status == EMBC_OK)
        status = copy_in_order(stage, cursor, error);
    database_cursor_close(cursor);
    database_close(database);
    space_update(stage->store);
    return status;
}

embc_status stage_put(struct store_stage *stage, const struct stored_row *row, embc_error *error) {
    if (!takes(stage->filling, row, rises(stage->filling, row))) {
        TRY(await_writer(stage, error));
        bool crowded = stage->run_count >= MOST_STAGED_RUNS - 1;
        TRY(start_writer(stage, error));
        if (crowded)
            TRY(merge_runs(stage, error));
    }
    append(stage->filling, row);
    return EMBC_OK;
}

void stage_drop_files(struct store_stage *stage) {
    database_cursor_close(stage->cursor);
    database_close(stage->alone);
    database_close(stage->successor);
    live_files_free(&stage->files);
    stage->cursor = NULL;
    stage->alone = stage->successor = NULL;
}

void stage_close(struct store_stage *stage) {
    if (!stage)
        return;
    await_writer(stage, NULL);
    stage_call_off(stage);
    stage_drop_files(stage);
    memory_unmap(stage->batches[0].memory, 2 * stage->batch_bytes);
    space_update(stage->store);
    free(stage);
}
