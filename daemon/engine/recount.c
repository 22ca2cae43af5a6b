#include "daemon/engine/recount.h"

#include "daemon/engine/state.h"
#include "daemon/model/row_count.h"
#include "daemon/model/row_scan.h"
#include "protocol/base/fault.h"

static embc_status count_keys(struct job *job) {
    struct store_view *view;
    TRY(store_view_checkpoint(job->served->model.store, &view, &job->error));
    fault_point("recount_scanning");
    embc_status status = row_count_rebuild(&job->served->recount.counted, view,
                                           &job->served->recount.called_off, &job->error);
    view_close(view);
    return status;
}

static embc_status counted(struct job *job) {
    struct recount_work *recount = &job->served->recount;
    if (job->status != EMBC_OK) {
        row_count_free(&recount->counted);
        return FAIL(&job->error, job->status, "cannot count the rows of table \"%s\": %s",
                    recount->counted.info.name, job->error.message);
    }
    model_replace_record(recount->table, &recount->counted);
    recount->table = NULL;
    job->engine->moved = true;
    return job_next(job, recount->then);
}

static embc_status start_counting(struct job *job) {
    struct recount_work *recount = &job->served->recount;
    const struct table_record *present = &recount->table->record;
    recount->counted = (struct table_record){.info = present->info, .store_id = present->store_id};
    retention_set(&recount->counted.info, recount->retention);
    return job_offload(job, count_keys, counted);
}

/* The checkpoint waits at the gate for a change that is under way. */
embc_status recount_table(struct job *job, struct table *table, struct retention retention,
                          job_phase *then) {
    job->served->recount = (struct recount_work){table, retention, .then = then};
    job->is_long = true;
    return checkpoint_take(job, start_counting);
}

bool recount_holds(const struct job *job, const struct table *table) {
    return job->served->recount.table == table;
}

embc_status recount_await(struct job *job) {
    job->is_long = true;
    return job_wait(job, "the rows of its table to be counted");
}
