#include "daemon/engine/job.h"

#include "daemon/engine/state.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"

#include <assert.h>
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

void job_begin(struct job *job, struct served_model *served) {
    job->served = served;
    job->began_ns = monotonic_ns();
    if (served)
        served->references++;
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

embc_status job_wait(struct job *job, const char *what) {
    job->waits_for = what;
    return EMBC_OK;
}

embc_status job_yield(struct job *job, job_phase *phase) {
    job->asleep = job->yielded = true;
    if (job->served)
        job->served->progress++;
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
    if (job->served)
        job->served->store_users--;
    engine_pump(job->engine);
}

embc_status job_offload(struct job *job, job_phase *work, job_phase *then) {
    job->work = work;
    job->asleep = true;
    if (job->served)
        job->served->store_users++;
    job_next(job, then);
    uv_queue_work(job->engine->loop, &job->thread, do_work, after_work);
    return EMBC_OK;
}

bool job_pass_gate(struct job *job, bool exclusive) {
    bool passed = gate_enter(&job->served->model.gate, &job->pass, exclusive);
    if (!passed)
        job_wait(job, "another request that is using its model's rows");
    return passed;
}

void job_leave_gate(struct job *job) {
    job->engine->moved |= gate_leave(&job->pass);
}

embc_status job_conclude(struct job *job) {
    TRY(job->status);
    return job_finish(job);
}

embc_status job_wanted(struct job *job) {
    return job->hooks ? job->hooks->check_wanted(job) : EMBC_OK;
}

void job_took_effect(struct job *job) {
    if (job->hooks)
        job->hooks->took_effect(job);
}

void jobs_report_progress(struct engine *engine) {
    struct job *job;
    TAILQ_FOREACH(job, &engine->jobs, link) {
        if (!job->hooks || (job->admitted && !job->is_long && !(job->kind->flags & JOB_LONG)))
            continue;
        uint64_t progress = served_progress(engine, job->served);
        if (progress != job->reported_progress)
            job->hooks->made_progress(job);
        job->reported_progress = progress;
    }
}

void engine_log_waiting(const struct engine *engine) {
    enum { MOST_LINES = 32 };
    uint32_t lines = 0;
    const struct job *job;
    TAILQ_FOREACH(job, &engine->jobs, link) {
        if (lines++ < MOST_LINES)
            log_line(LEVEL_WARNING, "%s (model \"%s\") waits for %s", job->kind->name,
                     job->served ? job->served->model.name : "",
                     job->waits_for ? job->waits_for
                     : job->yielded ? "its next turn"
                                    : "the disk, on another thread");
    }
    if (lines > MOST_LINES)
        log_line(LEVEL_WARNING, "%u more wait behind those", lines - MOST_LINES);
}

static void end_job(struct job *job) {
    TAILQ_REMOVE(&job->engine->jobs, job, link);
    job_leave_gate(job);
    if (job->hooks)
        job->hooks->answer(job);
    if (job->kind->end)
        job->kind->end(job);
    if (job->served && job->served->turn == job)
        served_end_turn(job->served);
    if (job->hooks)
        job->hooks->ended(job);
    if (job->served)
        served_release(job->served);
    free(job);
}

/* What its model spends in each stage during one of the job's phases is the job's own. */
static embc_status run_phase(struct job *job) {
    const struct served_model *served = job->served;
    if (!served || !job->connection)
        return job->phase(job);
    for (enum stage stage = 0; stage < STAGE_COUNT; stage++)
        job->stage_ns[stage] -= served->model.statistics.stage_ns[stage];
    embc_status status = job->phase(job);
    for (enum stage stage = 0; stage < STAGE_COUNT; stage++)
        job->stage_ns[stage] += served->model.statistics.stage_ns[stage];
    return status;
}

/* Calls its phases until it waits, and says whether it is over. */
static bool advance(struct job *job) {
    if (!job->asleep)
        pool_begin_turn(job->engine->pool);
    while (!job->asleep) {
        bool was_pressed = job->pressed || !job->waits_for;
        job->moved = job->pressed = false;
        job->waits_for = NULL;
        embc_status status = run_phase(job);
        if (status != EMBC_OK || !job->phase) {
            job->status = status;
            job->engine->moved = true;
            return true;
        }
        if (!job->moved) {
            assert(job->waits_for);
            /* A hint may have been waiting for it to pause. */
            job->engine->moved |= was_pressed && !job->pressed;
            break;
        }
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
