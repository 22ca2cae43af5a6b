#include "daemon/engine/commit.h"

#include "daemon/engine/state.h"
#include "protocol/base/fault.h"
#include "protocol/base/log.h"

#include <inttypes.h>

/* How soon a failed commit is tried again, unless storage.commit_interval is shorter. */
enum { RETRY_MS = 10 * 1000 };

static const char *snapshot_name(const struct job *job) {
    return job->request.type == MESSAGE_SNAPSHOT ? job->request.snapshot.name : NULL;
}

static embc_status commit_in_store(struct job *job) {
    const char *name = snapshot_name(job);
    return store_commit(job->served->model.store, &job->served->checkpoint.catalog, name,
                        name && job->request.snapshot.replace, &job->error);
}

static void note_attempt(struct job *job) {
    struct served_model *served = job->served;
    served->last_commit_ns = monotonic_ns();
    count_stage(&served->model, STAGE_COMMIT,
                served->last_commit_ns - ((struct commit *)job)->began_ns);
    served->commit_failed = job->status != EMBC_OK;
}

static embc_status committed(struct job *job) {
    struct served_model *served = job->served;
    TRY(job->status);
    note_attempt(job);
    fault_point("commit_unacknowledged");
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    served->committed_changes = served->checkpoint.changes;
    served->model.statistics.commits++;
    served->committed_unix_ns = (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    served->committed_step_count = job->reply.handle = served->checkpoint.catalog.step_count;
    log_line(LEVEL_DEBUG, "committed model \"%s\" at step %" PRIu64, served->model.name,
             job->reply.handle);
    ((struct commit *)job)->began_ns = 0;
    return job_next(job, ((struct commit *)job)->then);
}

static embc_status write_commit(struct job *job) {
    return job_offload(job, commit_in_store, committed);
}

embc_status commit_take(struct job *job, job_phase *then) {
    ((struct commit *)job)->began_ns = monotonic_ns();
    ((struct commit *)job)->then = then;
    return checkpoint_take(job, write_commit);
}

static embc_status start_commit(struct job *job) {
    struct served_model *served = job->served;
    TRY(job_wanted(job));
    if (!served_take_turn(job))
        return served_await_turn(job);
    if (!served->model.store || (!snapshot_name(job) && served_is_committed(served))) {
        job->reply.handle = served->model.step_count;
        return job_finish(job);
    }
    return commit_take(job, NULL);
}

void commit_end(struct job *job) {
    struct served_model *served = job->served;
    if (!job->connection)
        served->has_own_job = false;
    if (!((struct commit *)job)->began_ns || job->status == EMBC_OK || job->status == EMBC_CONFLICT)
        return;
    note_attempt(job);
    served->model.statistics.failed_commits++;
    log_line(LEVEL_ERROR, "cannot commit model \"%s\": %s", served->model.name, job->error.message);
}

const struct job_kind commit_job = {"commit", start_commit, JOB_AFTER_ALL | JOB_LONG,
                                    sizeof(struct commit), commit_end};

void commit_start(struct served_model *served) {
    struct job *job = job_create(served->engine, &commit_job);
    if (!job) {
        log_line(LEVEL_ERROR, "cannot commit model \"%s\": out of memory", served->model.name);
        return;
    }
    served->has_own_job = true;
    job_begin(job, served);
}

void commits_start_due(struct engine *engine) {
    uint64_t now_ns = monotonic_ns();
    struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        uint64_t wait_ms = served->commit_failed ? min_u64(engine->commit_interval_ms, RETRY_MS)
                                                 : engine->commit_interval_ms;
        if (served->model.store && !served->turn && !served->has_own_job &&
            !served_is_committed(served) && (now_ns - served->last_commit_ns) / 1000000 >= wait_ms)
            commit_start(served);
    }
}
