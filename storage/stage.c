/* Writing a stage's files. It is an external merge sort that has nothing to merge while keys rise:
 * rows gather in one batch while threads sort and write the others, and the newest runs are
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

/* A writer is slower than a disk, so several share the work where their buffers matter little. */
static unsigned count_batches(uint64_t batch_bytes) {
    return batch_bytes < 4 * WRITE_BUFFER_BYTES ? 2 : MOST_STAGED_BATCHES;
}

uint64_t stage_memory_bound(uint64_t batch_bytes) {
    uint64_t count = count_batches(batch_bytes);
    return count * batch_bytes + (count - 1) * WRITE_BUFFER_BYTES + DATABASE_BYTES;
}

static bool comes_before(struct sortable_row a, struct sortable_row b) {
    return a.table == b.table ? a.key < b.key : a.table < b.table;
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
    unsigned count = count_batches(batch_bytes);
    char *memory = stage ? memory_map(count * batch_bytes) : NULL;
    if (!memory) {
        free(stage);
        return FAIL_NO_MEMORY(error, "an import");
    }
    *stage = (struct store_stage){.store = store,
                                  .batch_bytes = batch_bytes,
                                  .sequence = sequence,
                                  .filling = stage->batches,
                                  .batch_count = count};
    for (unsigned i = 0; i < count; i++)
        stage->batches[i] =
            (struct staged_batch){.stage = stage, .memory = memory + i * batch_bytes};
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
    size_t count;
};

static uint64_t bytes_in_batch(const struct stored_row *row) {
    return round_up(sizeof *row + row->size, PLACE_BYTES);
}

static const char *place_of(const struct sorted_rows *sorted, size_t at) {
    return sorted->memory + (size_t)sorted->rows[at].place * PLACE_BYTES;
}

static struct stored_row row_at(void *context, size_t at) {
    enum { AHEAD = 4, LINE_BYTES = 64 };
    const struct sorted_rows *sorted = context;
    const struct stored_row *row = (const struct stored_row *)place_of(sorted, at);
    const char *later = place_of(sorted, min_u64(at + AHEAD, sorted->count - 1));
    for (uint64_t offset = 0; offset < min_u64(bytes_in_batch(row), KIB); offset += LINE_BYTES)
        prefetch_line(later + offset);
    return *row;
}

/* The sort is stable, so the last of equal keys is the newest. */
static struct sortable_row *list_distinct(const struct staged_batch *batch,
                                          struct sortable_row *rows, size_t *count) {
    for (size_t i = 0, at = 0; i < batch->rows; i++) {
        const struct stored_row *row = (const struct stored_row *)(batch->memory + at);
        rows[i] = (struct sortable_row){row->key, row->table, (uint32_t)(at / PLACE_BYTES)};
        at += bytes_in_batch(row);
        prefetch_line(batch->memory + at + 16 * bytes_in_batch(row));
    }
    rows = batch->rising ? rows : sort_rows(rows, batch->rows);
    *count = 0;
    for (size_t i = 0; i < batch->rows; i++)
        if (i + 1 == batch->rows || rows[i].key != rows[i + 1].key ||
            rows[i].table != rows[i + 1].table)
            rows[(*count)++] = rows[i];
    return rows;
}

static embc_status write_rows(struct staged_batch *batch, struct sortable_row *rows) {
    struct store *store = batch->stage->store;
    struct sorted_rows sorted = {.memory = batch->memory};
    sorted.rows = list_distinct(batch, rows, &sorted.count);
    batch->first = sorted.rows[0];
    batch->last = sorted.rows[sorted.count - 1];
    TRY(claim_space(batch, &batch->error));
    TRY(database_write_file(store->registry, sorted.count, batch->stage->sequence, row_at, &sorted,
                            &batch->file, &batch->error));
    fault_point("stage.written");
    store->rows_written += sorted.count;
    store->progress++;
    return EMBC_OK;
}

static void *write_batch(void *argument) {
    struct staged_batch *batch = argument;
    pthread_setname_np(pthread_self(), "embc-stage");
    struct sortable_row *rows = memory_resize(NULL, 2 * batch->rows, sizeof *rows);
    if (rows)
        write_rows(batch, rows);
    else
        (void)FAIL_NO_MEMORY(&batch->error, "sorting rows");
    free(rows);
    give_space_back(batch);
    return NULL;
}

/* ---- The ring of batches ---- */

static embc_status add_file(struct store_stage *stage, const struct staged_batch *batch,
                            embc_error *error) {
    if (batch->error.status != EMBC_OK)
        return FAIL(error, batch->error.status, "%s", batch->error.message);
    if (!live_files_add(&stage->files, batch->file, NOT_IN_MANIFEST))
        return FAIL_NO_MEMORY(error, "an import");
    if (!stage->run_count || !comes_before(stage->runs[stage->run_count - 1].last, batch->first))
        stage->runs[stage->run_count++] = (struct staged_run){.first_file = stage->files.count - 1};
    stage->runs[stage->run_count - 1].last = batch->last;
    stage->runs[stage->run_count - 1].bytes += sst_file_metadata(batch->file).size;
    return EMBC_OK;
}

/* Has the filling batch written, and goes on to the oldest, once that is done. */
static embc_status turn_ring(struct store_stage *stage, embc_error *error) {
    struct staged_batch *batch = stage->filling;
    int number = batch->rows ? pthread_create(&batch->writer, NULL, write_batch, batch) : 0;
    if (number)
        return FAIL(error, EMBC_NO_MEMORY, "cannot start a thread: %s", strerror(number));
    batch->writing = batch->rows > 0;
    batch = stage->filling = &stage->batches[(batch - stage->batches + 1) % stage->batch_count];
    embc_status status = EMBC_OK;
    if (batch->writing) {
        pthread_join(batch->writer, NULL);
        status = add_file(stage, batch, error);
        sst_file_unref(batch->file);
    }
    empty_batch(batch);
    return status;
}

embc_status stage_finish(struct store_stage *stage, embc_error *error) {
    for (unsigned i = 0; i < stage->batch_count; i++)
        TRY(turn_ring(stage, error));
    return EMBC_OK;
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
    return comes_before(batch->last, (struct sortable_row){row->key, row->table, 0});
}

static void append(struct staged_batch *batch, const struct stored_row *row) {
    struct stored_row *copy = (struct stored_row *)(batch->memory + batch->used_bytes);
    *copy = *row;
    if (row->size)
        copy->bytes = memcpy(copy + 1, row->bytes, row->size);
    batch->used_bytes += bytes_in_batch(row);
    batch->rows++;
    batch->rising &= rises(batch, row);
    batch->last = (struct sortable_row){row->key, row->table, 0};
}

static embc_status copy_in_order(struct store_stage *stage, struct database_cursor *cursor,
                                 embc_error *error) {
    TRY(database_cursor_seek(cursor, ALL_TABLES, 0, error));
    for (struct stored_row row;;) {
        TRY(database_cursor_next(cursor, &row, error));
        if (!row.table)
            return stage_finish(stage, error);
        if (!takes(stage->filling, &row, true))
            TRY(turn_ring(stage, error));
        append(stage->filling, &row);
    }
}

/* It takes the newest runs, for as long as they weigh half as much as the one before them. */
static embc_status merge_runs(struct store_stage *stage, embc_error *error) {
    TRY(stage_finish(stage, error));
    unsigned first = stage->run_count - 2;
    for (uint64_t bytes = stage->runs[first].bytes + stage->runs[first + 1].bytes;
         first && (2 * bytes >= stage->runs[first - 1].bytes || first >= MOST_STAGED_RUNS - 2);)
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
        TRY(turn_ring(stage, error));
        if (stage->run_count >= MOST_STAGED_RUNS)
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
    for (struct staged_batch *batch = stage->batches; batch < stage->batches + stage->batch_count;
         batch++) {
        if (batch->writing)
            pthread_join(batch->writer, NULL);
        sst_file_unref(batch->file);
    }
    stage_call_off(stage);
    stage_drop_files(stage);
    memory_unmap(stage->batches[0].memory, stage->batch_count * stage->batch_bytes);
    space_update(stage->store);
    free(stage);
}
