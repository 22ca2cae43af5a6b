/* HISTORY: where a scan, a snapshot or the model itself stands in the model's history. */
#include "daemon/engine/scans.h"
#include "daemon/requests/requests.h"
#include "protocol/base/memory.h"

#include <stdlib.h>
#include <string.h>

static embc_status read_snapshot(struct job *job) {
    struct catalog catalog;
    struct model_record record;
    TRY(store_snapshot_catalog(job->served->model.store, job->request.history.snapshot, &catalog,
                               &job->error));
    embc_status status = catalog_decode(catalog.bytes, catalog.size, &record, &job->error);
    if (status == EMBC_OK)
        status = lineage_of_catalog(&catalog, &record, &job->reply.history.lineage, &job->error);
    job->reply.history.step_count = catalog.step_count;
    model_record_clear(&record);
    free(catalog.bytes);
    return status;
}

/* A fork does not have the snapshot that it came from, but remembers it. */
static embc_status have_read(struct job *job) {
    const struct history_record *record = &job->served->model.history.record;
    if (job->status != EMBC_NOT_FOUND ||
        strcmp(record->fork_name, job->request.history.snapshot) != 0)
        return job_conclude(job);
    TRY(lineage_copy(&job->reply.history.lineage, &record->fork, &job->error));
    job->status = EMBC_OK;
    return job_finish(job);
}

static embc_status describe_model(struct job *job) {
    const struct model *model = &job->served->model;
    const struct import_marks *marks = &model->history.record.marks;
    struct import_mark *items = memory_new(marks->count, sizeof *items);
    if (!items)
        return FAIL_NO_MEMORY(&job->error, "a history");
    for (uint32_t i = 0; i < marks->count; i++)
        items[i] = marks->items[i];
    job->reply.history.marks = (struct import_marks){marks->count, items};
    job->reply.history.moved = history_has_moved(model);
    job->reply.history.step_count = model->step_count;
    TRY(lineage_copy(&job->reply.history.lineage, &model->history.record.lineage, &job->error));
    return job_finish(job);
}

/* A snapshot takes a turn, since it holds a whole catalog while it is read. */
static embc_status start_history(struct job *job) {
    TRY(job_wanted(job));
    if (job->request.history.scan) {
        struct scan *scan;
        TRY(scan_find(job, job->request.history.scan, &scan));
        job->reply.history.step_count = scan->record.step_count;
        TRY(lineage_copy(&job->reply.history.lineage, &scan->lineage, &job->error));
        return job_finish(job);
    }
    if (!job->request.history.snapshot[0])
        return describe_model(job);
    return served_take_turn(job) ? job_offload(job, read_snapshot, have_read)
                                 : served_await_turn(job);
}

static void end_history(struct job *job) {
    lineage_free(&job->reply.history.lineage);
    free(job->reply.history.marks.items);
}

const struct job_kind history_request = {.name = "history",
                                         .start = start_history,
                                         .flags = JOB_AFTER_ALL | JOB_LONG,
                                         .end = end_history};
