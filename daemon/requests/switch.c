/* SWITCH, which brings a stage into its model at once.
 *
 *  1. It takes the model's turn, so no checkpoint sees a part of it, and holds changes back.
 *  2. A checkpoint hands all dirty rows to the store. The cache now has only copies.
 *  3. The rows are counted, and the store prepares. Lookups go on until here.
 *  4. It holds lookups back too, and drops the copies of the staged keys.
 *  5. The store switches, which is the last thing that can fail, and then the tables do.
 *  6. Requests go on, while the dropped tables leave the cache and the disk. */
#include "daemon/engine/holds.h"
#include "daemon/engine/stages.h"
#include "daemon/model/import_marks.h"
#include "daemon/model/live_bytes.h"
#include "daemon/requests/requests.h"
#include "protocol/base/fault.h"
#include "protocol/base/log.h"

struct switching {
    struct job job;
    struct import_stage *stage;
    struct sweep sweep;
    embc_status outcome;
};

static struct import_stage *stage_of(struct job *job) {
    return ((struct switching *)job)->stage;
}

/* ---- After it, or after its failure ---- */

/* The tables are gone whatever the disk does. All are marked first, so that one pass frees them. */
static embc_status free_dropped(struct job *job) {
    const struct staged_tables *tables = &stage_of(job)->tables;
    embc_error cause;
    if (store_drop_tables(job->served->model.store, tables->dropped, tables->dropped_count, &cause))
        log_line(LEVEL_WARNING, "model \"%s\": replaced rows keep their disk space: %s",
                 job->served->model.name, cause.message);
    return EMBC_OK;
}

static embc_status purged(struct job *job) {
    TRY(((struct switching *)job)->outcome);
    model_report_live_bytes(&job->served->model);
    return stage_of(job)->tables.dropped_count ? job_offload(job, free_dropped, job_conclude)
                                               : job_finish(job);
}

static embc_status purge(struct job *job) {
    return served_purge(job, purged);
}

static void apply_marks(struct job *job) {
    const struct switch_request *request = &job->request.switch_in;
    const struct staged_tables *tables = &stage_of(job)->tables;
    struct import_marks *marks = &job->served->model.history.record.marks;
    if (request->whole)
        marks->count = 0;
    for (uint32_t i = 0; i < tables->count; i++)
        if (tables->items[i].fresh || tables->items[i].action == TABLE_DROP)
            import_marks_drop(marks, tables->items[i].record.info.name);
    import_marks_add(marks, &request->marks);
}

static void apply(struct job *job) {
    struct model *model = &job->served->model;
    const struct switch_request *request = &job->request.switch_in;
    apply_marks(job);
    staged_tables_apply(&stage_of(job)->tables);
    model->step_count =
        request->whole ? request->step_count : max_u64(model->step_count, request->step_count);
    if (request->restores)
        connections_make_stale(job->served, job->connection, "restored by another connection");
    fault_point("import_switched");
}

static embc_status switched(struct job *job) {
    struct served_model *served = job->served;
    const struct staged_tables *tables = &stage_of(job)->tables;
    bool worked = (((struct switching *)job)->outcome = job->status) == EMBC_OK;
    if (worked)
        apply(job);
    served->purge = (struct sweep){0};
    for (const struct staged_table *table = tables->items; table < tables->items + tables->count;
         table++) {
        struct table *ending = !worked                      ? table->added
                               : present_table_stays(table) ? NULL
                                                            : table->present;
        if (table->present)
            table->present->replaced = false;
        if (ending)
            served_kill_table(served, ending);
    }
    tiering_end_forgetting(job->engine->tiering, &served->model);
    release_requests(served);
    return job_next(job, purge);
}

/* ---- While lookups wait ---- */

static embc_status switch_in_store(struct job *job) {
    return stage_switch(stage_of(job)->rows, &job->error);
}

static embc_status forget_copies(struct job *job) {
    enum outcome end =
        tiering_forget(job->engine->tiering, &job->served->model, &stage_of(job)->tables.keys,
                       &((struct switching *)job)->sweep);
    if (end == OUTCOME_BLOCKED)
        return job_wait(job, "prefetched rows to be loaded");
    return end == OUTCOME_DONE ? job_offload(job, switch_in_store, switched)
                               : job_yield(job, forget_copies);
}

static embc_status hold_lookups(struct job *job) {
    TRY(job->status);
    TRY(job_wanted(job));
    if (!hold_requests(job, JOB_CHANGES | JOB_READS_ROWS))
        return EMBC_OK;
    job->status = staged_tables_add(&stage_of(job)->tables, &job->error);
    return job_next(job, job->status == EMBC_OK ? forget_copies : switched);
}

/* ---- While only changes wait ---- */

static embc_status prepare(struct job *job) {
    struct import_stage *stage = stage_of(job);
    struct store_view *view = NULL;
    if (stage->tables.needs_view)
        TRY(store_view_checkpoint(job->served->model.store, &view, &job->error));
    else
        store_abandon_checkpoint(job->served->model.store);
    embc_status status = staged_tables_count(&stage->tables, stage->rows, view, &job->error);
    view_close(view);
    TRY(status);
    return stage_prepare(stage->rows, &job->error);
}

static embc_status rows_saved(struct job *job) {
    return job_offload(job, prepare, hold_lookups);
}

static embc_status hold_changes(struct job *job) {
    TRY(job->status);
    TRY(job_wanted(job));
    if (!served_take_turn(job))
        return served_await_turn(job);
    if (!hold_requests(job, JOB_CHANGES))
        return EMBC_OK;
    TRY(import_marks_prepare(&job->served->model.history.record.marks,
                             &job->request.switch_in.expected, &job->request.switch_in.marks,
                             job->request.switch_in.whole, &job->error));
    TRY(staged_tables_match(&stage_of(job)->tables, job->request.switch_in.whole, &job->error));
    return checkpoint_take(job, rows_saved);
}

static embc_status finish_files(struct job *job) {
    return stage_finish(stage_of(job)->rows, &job->error);
}

static embc_status start_switch(struct job *job) {
    uint64_t handle = job->request.switch_in.stage;
    TRY(import_stage_find(job, handle, &((struct switching *)job)->stage));
    import_stage_release(handles_remove(&job->connection->stages, handle));
    return job_offload(job, finish_files, hold_changes);
}

static void end_switch(struct job *job) {
    if (job->served && job->served->turn == job) {
        release_requests(job->served);
        stage_call_off(stage_of(job)->rows);
    }
    import_stage_release(stage_of(job));
}

const struct job_kind switch_request = {"import", start_switch,
                                        JOB_CHANGES | JOB_AFTER_ALL | JOB_LONG,
                                        sizeof(struct switching), end_switch};
