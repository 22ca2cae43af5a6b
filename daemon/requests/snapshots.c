/* LIST_SNAPSHOTS, DELETE_SNAPSHOT and VERIFY, which go straight to the store. */
#include "daemon/engine/state.h"
#include "daemon/requests/requests.h"

#include <stdlib.h>

static embc_status call_store(struct job *job) {
    struct store *store = job->served->model.store;
    if (job->request.type == MESSAGE_LIST_SNAPSHOTS)
        return store_list_snapshots(store, &job->reply.snapshots.items, &job->reply.snapshots.count,
                                    &job->error);
    if (job->request.type == MESSAGE_DELETE_SNAPSHOT)
        return store_delete_snapshot(store, job->request.snapshot.name, &job->error);
    return store_verify(store, &job->reply.handle, &job->error);
}

/* Each call holds one of the threads that all models share. So a model makes one call of each kind
 * at a time, and only a few models are verified at once. */
static bool must_wait(const struct job *job) {
    enum { MOST_VERIFIES = 4 };
    unsigned running = 0;
    const struct job *other;
    TAILQ_FOREACH(other, &job->engine->jobs, link) {
        if (other->kind != job->kind || !other->asleep)
            continue;
        if (other->served == job->served)
            return true;
        running++;
    }
    return job->request.type == MESSAGE_VERIFY && running >= MOST_VERIFIES;
}

static embc_status start_call(struct job *job) {
    TRY(job_wanted(job));
    if (must_wait(job))
        return job_wait(job, "other calls of its kind");
    return job_offload(job, call_store, job_conclude);
}

static void end_listing(struct job *job) {
    free(job->reply.snapshots.items);
}

const struct job_kind list_snapshots_request = {"list snapshots", start_call,
                                                JOB_AFTER_ALL | JOB_SALVAGES, 0, end_listing};
const struct job_kind delete_snapshot_request = {"delete snapshot", start_call,
                                                 JOB_AFTER_ALL | JOB_LONG, 0, NULL};
const struct job_kind verify_request = {"verify", start_call, JOB_AFTER_ALL | JOB_LONG, 0, NULL};
