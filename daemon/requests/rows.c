/* READ, WRITE and DELETE. They go through the first tier, a piece at a time, so they see what a
 * lookup sees and have no size limit. */
#include "daemon/engine/plans.h"
#include "daemon/requests/old_clients.h"
#include "daemon/requests/requests.h"
#include "daemon/requests/row_arrays.h"
#include "protocol/base/memory.h"

#include <stdlib.h>

struct rows {
    struct job job;
    struct table *table; /* it holds a reference */
    struct row_arrays arrays;
    uint32_t done;     /* keys before the piece in hand */
    struct plan *plan; /* of that piece */
    struct claim claim;
    struct row_staging *staging;
    uint64_t fence;
};

static bool is_write(const struct rows *rows) {
    return rows->job.request.type == MESSAGE_WRITE;
}

static bool is_read(const struct rows *rows) {
    return rows->job.request.type == MESSAGE_READ;
}

static char *staged_row(const struct rows *rows, uint32_t key) {
    return rows->staging->buffer.host +
           rows->staging->moves[rows->plan->batch.key_rows[key]].offset;
}

/* Of a repeated key, the last wins. */
static embc_status write_piece(struct rows *rows) {
    struct backend *backend = rows->job.engine->backend;
    const struct plan *plan = rows->plan;
    uint64_t stamps[TRANSFER_ROWS] = {0};
    for (uint32_t i = 0; i < plan->batch.key_count; i++)
        TRY(row_arrays_pack(&rows->arrays, rows->done + i, &rows->table->record.info,
                            &rows->table->layout, staged_row(rows, i),
                            &stamps[plan->batch.key_rows[i]], &rows->job.error));
    backend->ops->upload(backend, &rows->staging->buffer, rows->staging->moves,
                         plan->batch.row_count);
    claim_note_writes(rows->job.engine->tiering, &rows->claim, stamps);
    for (uint32_t i = 0; i < plan->batch.row_count; i++)
        history_note_stamp(rows->table, stamps[i]);
    rows->job.served->model.changes++;
    return EMBC_OK;
}

static void read_piece(struct rows *rows) {
    struct engine *engine = rows->job.engine;
    const struct plan *plan = rows->plan;
    engine->backend->ops->download(engine->backend, &rows->staging->buffer, rows->staging->moves,
                                   plan->batch.row_count);
    for (uint32_t i = 0; rows->arrays.stamps && i < plan->batch.key_count; i++) {
        uint64_t stamp;
        bool exists =
            claim_stamp_of(engine->tiering, &rows->claim, plan->batch.key_rows[i], &stamp);
        rows->arrays.stamps[rows->done + i] = exists ? stamp : ABSENT_STAMP;
    }
}

static embc_status delete_piece(struct rows *rows) {
    struct model *model = &rows->job.served->model;
    if ((rows->table->record.info.deletions + TRANSFER_ROWS) >> (64 - ABSENCE_COUNT_BITS))
        return FAIL(&rows->job.error, EMBC_LIMIT,
                    "table \"%s\" has reached the limit of 2^%d deletions",
                    rows->table->record.info.name, 64 - ABSENCE_COUNT_BITS);
    if (claim_delete_rows(rows->job.engine->tiering, &rows->claim)) {
        model_need_format_2(model);
        model_report_expiry(rows->table);
        model->changes++;
    }
    return EMBC_OK;
}

/* ---- Pieces ---- */

static job_phase plan_piece;

static void end_piece(struct rows *rows) {
    claim_end(rows->job.engine->tiering, &rows->claim);
    plan_release(rows->job.engine, rows->plan);
    rows->plan = NULL;
    if (rows->staging)
        rows->staging->taken = false;
    rows->staging = NULL;
}

static embc_status await_piece(struct job *job) {
    struct rows *rows = (struct rows *)job;
    if (!await_fence(job, rows->fence))
        return EMBC_OK;
    for (uint32_t i = 0; is_read(rows) && i < rows->plan->batch.key_count; i++)
        row_arrays_fill(&rows->arrays, rows->done + i, &rows->table->layout, staged_row(rows, i));
    rows->done += rows->plan->batch.key_count;
    end_piece(rows);
    return rows->done == job->request.rows.count ? job_finish(job) : job_yield(job, plan_piece);
}

static uint32_t piece_keys(const struct rows *rows) {
    const struct engine *engine = rows->job.engine;
    uint64_t bytes =
        min_u64(engine->stagings.bytes, tiering_usage(engine->tiering, TIER_DEVICE).size_bytes / 4);
    return (uint32_t)min_u64(min_u64(bytes / rows->table->layout.slot_bytes, TRANSFER_ROWS),
                             rows->job.request.rows.count - rows->done);
}

static embc_status move_piece(struct job *job) {
    struct rows *rows = (struct rows *)job;
    struct engine *engine = job->engine;
    bool ready;
    embc_status status = await_claim(job, &rows->claim, &ready);
    if (status == EMBC_CACHE_TOO_SMALL && piece_keys(rows) < rows->plan->batch.key_count) {
        end_piece(rows);
        return job_next(job, plan_piece);
    }
    TRY(status);
    if (!ready)
        return EMBC_OK;
    if (!is_read(rows) && recount_holds(job, rows->table)) {
        end_piece(rows);
        return job_next(job, plan_piece);
    }
    if (job->request.type == MESSAGE_DELETE) {
        TRY(delete_piece(rows));
        return job_next(job, await_piece);
    }
    rows->staging = row_staging_take(&engine->stagings);
    if (!rows->staging)
        return job_wait(job, "other reads and writes to free a staging buffer");
    uint32_t bytes = rows->table->layout.slot_bytes;
    for (uint32_t i = 0; i < rows->plan->batch.row_count; i++)
        rows->staging->moves[i] =
            (struct row_move){rows->plan->placement.places[i], i * bytes, bytes};
    if (is_write(rows))
        TRY(write_piece(rows));
    else
        read_piece(rows);
    rows->fence = engine->backend->ops->fence(engine->backend);
    claim_end(engine->tiering, &rows->claim);
    return job_next(job, await_piece);
}

static embc_status plan_piece(struct job *job) {
    struct rows *rows = (struct rows *)job;
    TRY(job_wanted(job));
    TRY(table_check_alive(rows->table, &job->error));
    if (!is_read(rows) && recount_holds(job, rows->table))
        return recount_await(job);
    uint32_t count = piece_keys(rows);
    struct plan_source source = {.table = rows->table,
                                 .pooling = EMBC_NONE,
                                 .key_count = count,
                                 .bag_count = count,
                                 .keys = rows->arrays.keys + rows->done};
    TRY(plan_make(&job->engine->planner, &job->served->account, &source, 1, 0, &rows->plan,
                  &job->error));
    rows->claim = claim_for(job, rows->plan, is_read(rows) ? CLAIM_READ : CLAIM_CHANGE);
    return job_next(job, move_piece);
}

static embc_status start_rows(struct job *job) {
    struct rows *rows = (struct rows *)job;
    struct table *table;
    TRY(model_need_table(&job->served->model, job->request.rows.table, &table, &job->error));
    TRY(row_arrays_resolve(job, &table->record.info, &rows->arrays));
    if (table->record.info.spec.per_row_step && rows->arrays.states[0])
        TRY(check_client_can_copy(job, &table->record.info));
    if (!job->request.rows.count)
        return job_finish(job);
    if (is_write(rows))
        TRY(row_arrays_check(&table->record.info, &rows->arrays, 0, job->request.rows.count,
                             &job->error));
    rows->table = table;
    table->references++;
    return job_next(job, plan_piece);
}

static void end_rows(struct job *job) {
    struct rows *rows = (struct rows *)job;
    end_piece(rows);
    if (rows->table)
        table_release(rows->table);
}

const struct job_kind read_request = {"read", start_rows,
                                      JOB_READS_ROWS | JOB_USES_BUFFERS | JOB_LONG,
                                      sizeof(struct rows), end_rows};
const struct job_kind write_request = {
    "write", start_rows, JOB_CHANGES | JOB_USES_BUFFERS | JOB_LONG, sizeof(struct rows), end_rows};
const struct job_kind delete_request = {
    "delete", start_rows, JOB_CHANGES | JOB_USES_BUFFERS | JOB_LONG, sizeof(struct rows), end_rows};
