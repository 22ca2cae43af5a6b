/* LIST_SNAPSHOTS, DELETE_SNAPSHOT and VERIFY, which go straight to the store. */
#include "daemon/engine/served_model.h"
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

static embc_status start_call(struct job *job) {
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
