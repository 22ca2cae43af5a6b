/* Commits, asked for or due, and the requests about snapshots that leave the model as it is. */
#include "daemon/engine/requests/requests.h"
#include "daemon/engine/state.h"
#include "protocol/base/fault.h"
#include "protocol/base/log.h"

#include <inttypes.h>
#include <stdlib.h>

enum { RETRY_MS = 10 * 1000 };

/* ---- COMMIT and SNAPSHOT ---- */

struct commit {
    struct job job;
    uint64_t began_ns; /* 0 unless it takes a cut */
};

static const char *snapshot_name(const struct job *job) {
    return job->request.type == MESSAGE_SNAPSHOT ? job->request.snapshot.name : NULL;
}

static embc_status commit_in_store(struct job *job) {
    const char *name = snapshot_name(job);
    return store_commit(job->model->store, &job->model->cut.catalog, name,
                        name && job->request.snapshot.replace, &job->error);
}

static embc_status committed(struct job *job) {
    struct model *model = job->model;
    TRY(job->status);
    fault_point("commit_unacknowledged");
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    model->committed_changes = model->cut.changes;
    model->counters.commits++;
    model->counters.committed_unix_ns = (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    model->counters.committed_step_count = job->reply.handle = model->cut.catalog.step_count;
    log_line(LEVEL_DEBUG, "committed model \"%s\" at step %" PRIu64, model->name,
             job->reply.handle);
    return job_finish(job);
}

static embc_status write_commit(struct job *job) {
    return job_offload(job, commit_in_store, committed);
}

static embc_status start_commit(struct job *job) {
    struct model *model = job->model;
    TRY(job_wanted(job));
    if (!model_take_turn(job))
        return EMBC_OK;
    if (!model->store || (!snapshot_name(job) && model_is_committed(model))) {
        job->reply.handle = model->step_count;
        return job_finish(job);
    }
    ((struct commit *)job)->began_ns = monotonic_ns();
    return cut_take(job, write_commit);
}

static void end_commit(struct job *job) {
    struct model *model = job->model;
    uint64_t began_ns = ((struct commit *)job)->began_ns;
    if (!job->connection)
        model->tended = false;
    if (!began_ns || job->status == EMBC_CONFLICT)
        return;
    model->last_commit_ns = count_stage(model, STAGE_COMMIT, began_ns);
    model->commit_failed = job->status != EMBC_OK;
    model->counters.failed_commits += model->commit_failed;
    if (model->commit_failed)
        log_line(LEVEL_ERROR, "cannot commit model \"%s\": %s", model->name, job->error.message);
}

const struct job_kind commit_request = {start_commit, JOB_AFTER_ALL | JOB_LONG,
                                        sizeof(struct commit), end_commit};

void commit_start(struct model *model) {
    struct job *job = job_create(model->engine, &commit_request);
    if (!job) {
        log_line(LEVEL_ERROR, "cannot commit model \"%s\": out of memory", model->name);
        return;
    }
    model->tended = true;
    job_begin(job, model);
}

void commits_start_due(struct engine *engine) {
    uint64_t now_ns = monotonic_ns();
    struct model *model;
    TAILQ_FOREACH(model, &engine->models, link) {
        uint64_t wait_ms = model->commit_failed ? min_u64(engine->commit_interval_ms, RETRY_MS)
                                                : engine->commit_interval_ms;
        if (model->store && !model->turn && !model->tended && !model_is_committed(model) &&
            (now_ns - model->last_commit_ns) / 1000000 >= wait_ms)
            commit_start(model);
    }
}

/* ---- Calls that go straight to the store ---- */

static embc_status call_store(struct job *job) {
    struct store *store = job->model->store;
    if (job->request.type == MESSAGE_LIST_SNAPSHOTS)
        return store_list_snapshots(store, &job->reply.snapshots.items, &job->reply.snapshots.count,
                                    &job->error);
    if (job->request.type == MESSAGE_DELETE_SNAPSHOT)
        return store_delete_snapshot(store, job->request.snapshot.name, &job->error);
    return store_verify(store, &job->reply.handle, &job->error);
}

static embc_status start_call(struct job *job) {
    return job_offload(job, call_store, job_conclude);
}

static void end_listing(struct job *job) {
    free(job->reply.snapshots.items);
}

const struct job_kind list_snapshots_request = {start_call, JOB_AFTER_ALL | JOB_SALVAGES, 0,
                                                end_listing};
const struct job_kind delete_snapshot_request = {start_call, JOB_AFTER_ALL | JOB_LONG, 0, NULL};
const struct job_kind verify_request = {start_call, JOB_AFTER_ALL | JOB_LONG, 0, NULL};
