#include "daemon/engine/holds.h"

#include "daemon/engine/state.h"

/* A publisher that has stopped must not stop the trainer. */
#define LONGEST_HOLD_NS UINT64_C(2000000000)

static bool is_held_at_step(struct served_model *served) {
    bool held = false;
    struct connection *connection;
    TAILQ_FOREACH(connection, &served->connections, link) {
        if (!connection->hold_step || served->model.step_count < connection->hold_step)
            continue;
        if (!connection->hold_until_ns)
            connection->hold_until_ns = monotonic_ns() + LONGEST_HOLD_NS;
        if (monotonic_ns() < connection->hold_until_ns)
            held = true;
        else
            hold_at_step(connection, 0);
    }
    return held;
}

bool is_held_back(const struct job *job) {
    struct served_model *served = job->served;
    unsigned flags = job->kind->flags;
    return served && ((flags & served->held_flags) ||
                      ((flags & JOB_CHANGES) && served->step_holds && is_held_at_step(served)));
}

void holds_note_request(const struct job *job) {
    if ((job->kind->flags & JOB_CHANGES) && job->request.type != MESSAGE_STEP)
        job->served->edited_before_step = job->served->model.step_count + 1;
}

bool is_past_its_step(const struct served_model *served) {
    return served->edited_before_step == served->model.step_count + 1;
}

/* A job that waits for the turn has changed nothing yet, and cannot while the caller has it. */
bool hold_requests(struct job *job, unsigned flags) {
    job->served->held_flags = flags;
    const struct job *other;
    TAILQ_FOREACH(other, &job->engine->jobs, link) {
        if (other->served == job->served && (other->kind->flags & flags) && other->admitted &&
            !other->wants_turn) {
            job_wait(job, "the requests that had begun before it to end");
            return false;
        }
    }
    return true;
}

void release_requests(struct served_model *served) {
    served->held_flags = 0;
    served->engine->moved = true;
}

void hold_at_step(struct connection *connection, uint64_t step) {
    if (step == connection->hold_step)
        return;
    connection->served->step_holds += (step != 0) - (connection->hold_step != 0);
    connection->hold_step = step;
    connection->hold_until_ns = 0;
    connection->engine->moved = true;
}
