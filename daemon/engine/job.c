#include "daemon/engine/job.h"

#include "daemon/engine/state.h"
#include "protocol/base/memory.h"
#include "protocol/codec.h"

#include <stdlib.h>

struct job *job_create(struct engine *engine, const struct job_kind *kind) {
    struct job *job = memory_new(1, max_u64(kind->size, sizeof *job));
    if (job) {
        job->engine = engine;
        job->kind = kind;
        job->phase = kind->start;
        job->descriptor = -1;
    }
    return job;
}

void job_begin(struct job *job, struct model *model) {
    job->model = model;
    if (model)
        model->references++;
    TAILQ_INSERT_TAIL(&job->engine->jobs, job, link);
    job->engine->moved = true;
}

embc_status job_next(struct job *job, job_phase *phase) {
    job->phase = phase;
    job->moved = true;
    return EMBC_OK;
}

embc_status job_finish(struct job *job) {
    return job_next(job, NULL);
}

embc_status job_yield(struct job *job, job_phase *phase) {
    job->asleep = job->yielded = true;
    job->model->progress++;
    engine_pump_soon(job->engine);
    return job_next(job, phase);
}

void jobs_wake_yielded(struct engine *engine) {
    struct job *job;
    TAILQ_FOREACH(job, &engine->jobs, link) {
        job->asleep &= !job->yielded;
        job->yielded = false;
    }
}

static void do_work(uv_work_t *thread) {
    struct job *job = CONTAINER_OF(thread, struct job, thread);
    job->status = job->work(job);
}

static void after_work(uv_work_t *thread, int cancelled) {
    (void)cancelled;
    struct job *job = CONTAINER_OF(thread, struct job, thread);
    job->asleep = false;
    if (job->model)
        job->model->store_users--;
    engine_pump(job->engine);
}

embc_status job_offload(struct job *job, job_phase *work, job_phase *then) {
    job->work = work;
    job->asleep = true;
    if (job->model)
        job->model->store_users++;
    job_next(job, then);
    uv_queue_work(job->engine->loop, &job->thread, do_work, after_work);
    return EMBC_OK;
}

embc_status job_conclude(struct job *job) {
    TRY(job->status);
    return job_finish(job);
}

embc_status job_wanted(struct job *job) {
    return job->connection ? connection_check(job->connection, &job->error) : EMBC_OK;
}

static void end_job(struct job *job) {
    TAILQ_REMOVE(&job->engine->jobs, job, link);
    if (job->connection)
        connection_answer(job);
    if (job->kind->end)
        job->kind->end(job);
    if (job->model && job->model->turn == job)
        model_end_turn(job->model);
    if (job->connection)
        connection_job_ended(job);
    if (job->model)
        model_release(job->model);
    request_clear(&job->request);
    free(job);
}

/* Whether the job is over. */
static bool advance(struct job *job) {
    while (!job->asleep) {
        job->moved = false;
        embc_status status = job->phase(job);
        if (status != EMBC_OK || !job->phase) {
            job->status = status;
            job->engine->moved = true;
            return true;
        }
        if (!job->moved)
            break;
        job->engine->moved = true;
    }
    return false;
}

void jobs_advance(struct engine *engine) {
    for (struct job *job = TAILQ_FIRST(&engine->jobs), *next; job; job = next) {
        bool over = advance(job);
        next = TAILQ_NEXT(job, link);
        if (over)
            end_job(job);
    }
}
