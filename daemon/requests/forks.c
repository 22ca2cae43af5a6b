/* FORK, and the HELLO that names a snapshot. A connection to a snapshot has a fork of its own,
 * which nobody else can open, and which is deleted when the connection ends. */
#include "daemon/requests/forks.h"

#include "daemon/requests/requests.h"
#include "protocol/base/log.h"

#include <stdio.h>
#include <string.h>

static embc_status fork_in_store(struct job *job, const char *name, char *folder) {
    struct store_fork fork = {job->request.hello.snapshot, name, job->served->owner_uid, folder};
    return store_fork(job->served->model.store, &fork, &job->error);
}

/* ---- FORK ---- */

static embc_status make_fork(struct job *job) {
    TRY(fork_in_store(job, job->request.hello.model, NULL));
    log_line(LEVEL_INFO, "forked model \"%s\" from snapshot \"%s\" of model \"%s\"",
             job->request.hello.model, job->request.hello.snapshot, job->served->model.name);
    return EMBC_OK;
}

static embc_status start_fork(struct job *job) {
    const struct served_model *namesake = served_find(job->engine, job->request.hello.model);
    if (namesake && namesake->model.store)
        return FAIL(&job->error, EMBC_CONFLICT, "there is already a model \"%s\"",
                    namesake->model.name);
    return job_offload(job, make_fork, job_conclude);
}

const struct job_kind fork_request = {
    .name = "fork", .start = start_fork, .flags = JOB_AFTER_ALL | JOB_LONG | JOB_SALVAGES};

/* ---- A connection to a snapshot ---- */

static embc_status make_private_fork(struct job *job) {
    return fork_in_store(job, NULL, ((struct snapshot_opening *)job)->fork->folder);
}

static embc_status open_private_fork(struct job *job) {
    struct snapshot_opening *opening = (struct snapshot_opening *)job;
    job->engine->opening_models--;
    TRY(job->status);
    if (job->served->turn == job)
        served_end_turn(job->served);
    served_release(job->served);
    job->served = opening->fork;
    opening->fork = NULL;
    served_take_turn(job);
    return served_open(job, job->connection->caller.uid, false, opening->then);
}

embc_status snapshot_open(struct job *job, job_phase *then) {
    struct snapshot_opening *opening = (struct snapshot_opening *)job;
    const char *snapshot = job->request.hello.snapshot;
    char name[EMBC_MAX_NAME + 1];
    snprintf(name, sizeof name, "%.80s@%.47s", job->served->model.name, snapshot);
    opening->fork = served_create(job->engine, name);
    if (!opening->fork)
        return FAIL_NO_MEMORY(&job->error, "a model");
    snprintf(opening->fork->snapshot, sizeof opening->fork->snapshot, "%s", snapshot);
    memcpy(opening->fork->source, job->served->model.name, sizeof opening->fork->source);
    opening->then = then;
    job->engine->opening_models++;
    return job_offload(job, make_private_fork, open_private_fork);
}

void snapshot_opening_end(struct snapshot_opening *opening) {
    if (opening->fork)
        served_release(opening->fork);
}
