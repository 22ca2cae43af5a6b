/* HOLD, by which the shards of a job are exported as one and the same step left them. The answer is
 * that step if the model is held there, a lower one if it is not there yet, and else a higher one.
 */
#include "daemon/engine/holds.h"
#include "daemon/requests/requests.h"

/* It answers within a second, so that the daemon never seems stuck. The hold stays. */
static embc_status await_step(struct job *job) {
    enum { PATIENCE_NS = 1000 * 1000 * 1000 };
    TRY(job_wanted(job));
    job->reply.handle = job->served->model.step_count;
    if (job->reply.handle < job->request.handle && monotonic_ns() - job->began_ns < PATIENCE_NS)
        return job_wait(job, "its model to reach a step");
    if (job->reply.handle == job->request.handle && is_past_its_step(job->served))
        job->reply.handle++;
    if (job->reply.handle > job->request.handle)
        hold_at_step(job->connection, 0);
    return job_finish(job);
}

static embc_status start_hold(struct job *job) {
    hold_at_step(job->connection, job->request.handle);
    return job_next(job, await_step);
}

const struct job_kind hold_request = {.name = "hold", .start = start_hold};
