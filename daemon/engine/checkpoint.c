#include "daemon/engine/checkpoint.h"

#include "daemon/engine/holds.h"
#include "daemon/engine/state.h"
#include "protocol/base/fault.h"

#include <stdlib.h>

static embc_status abandon_in_store(struct job *job) {
    store_abandon_checkpoint(job->served->model.store);
    return job->error.status;
}

static embc_status save_rows(struct job *job) {
    struct engine *engine = job->engine;
    struct served_model *served = job->served;
    enum outcome end =
        tiering_save_checkpoint(engine->tiering, &served->model, &served->checkpoint.sweep);
    if (end == OUTCOME_DONE) {
        fault_point("checkpoint_rows_put");
        return job_next(job, served->then);
    }
    if (end == OUTCOME_PAUSED) {
        fault_point("checkpoint_sweeping");
        return job_yield(job, save_rows);
    }
    if (served->checkpoint.sweep.holdup.obstacle != OBSTACLE_STORE ||
        store_health(served->model.store, &job->error) == EMBC_OK)
        return job_wait(job, "its rows to go into the write-back buffer");
    tiering_abandon_checkpoint(engine->tiering, &served->model);
    history_abandon_checkpoint(&served->model);
    return job_offload(job, abandon_in_store, job_conclude);
}

static embc_status begin(struct job *job) {
    struct model *model = &job->served->model;
    struct checkpoint *checkpoint = &job->served->checkpoint;
    if (!job_pass_gate(job, false))
        return EMBC_OK;
    if (!tiering_may_checkpoint(job->engine->tiering, model))
        return job_wait(job, "its model's rows to leave the eviction queue");
    free(checkpoint->catalog.bytes);
    *checkpoint = (struct checkpoint){.changes = model->changes};
    TRY(model_encode(model, &checkpoint->catalog, &job->error));
    TRY(history_encode(model, &checkpoint->catalog, &job->error));
    tiering_begin_checkpoint(model);
    history_begin_checkpoint(model);
    job_leave_gate(job);
    if (job->connection)
        hold_at_step(job->connection, 0);
    fault_point("checkpoint_begun");
    if (!job->served->recount.table) /* else its effect is still to come */
        job_took_effect(job);
    return job_next(job, save_rows);
}

embc_status checkpoint_take(struct job *job, job_phase *then) {
    /* The disk may have been mended since the last write failed, so that must not count yet. */
    store_retry(job->served->model.store);
    job->served->then = then;
    return job_next(job, begin);
}
