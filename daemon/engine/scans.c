#include "daemon/engine/scans.h"

#include "daemon/engine/state.h"

#include <inttypes.h>

static embc_status close_view(struct job *job) {
    struct scan *scan = (struct scan *)job;
    if (scan->view)
        view_close(scan->view);
    model_record_clear(&scan->record);
    lineage_free(&scan->lineage);
    return EMBC_OK;
}

static embc_status start_closing(struct job *job) {
    job->served->store_users--;
    budget_give(&job->served->account, ((struct scan *)job)->charged_bytes);
    return job_offload(job, close_view, job_conclude);
}

struct scan *scan_create(struct served_model *served) {
    static const struct job_kind closer = {
        .name = "end of a scan", .start = start_closing, .size = sizeof(struct scan)};
    struct scan *scan = (struct scan *)job_create(served->engine, &closer);
    if (scan) {
        scan->served = served;
        scan->references = 1;
        served->store_users++;
    }
    return scan;
}

embc_status scan_find(struct job *job, uint64_t handle, struct scan **scan) {
    if ((*scan = handles_find(&job->connection->scans, handle)))
        return EMBC_OK;
    return FAIL(&job->error, EMBC_NOT_FOUND,
                "this connection has no scan %" PRIu64 ": it was closed, or ended by a restore",
                handle);
}

void scan_release(struct scan *scan) {
    if (scan && --scan->references == 0)
        job_begin(&scan->closer, scan->served);
}
