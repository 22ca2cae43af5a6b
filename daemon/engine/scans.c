#include "daemon/engine/scans.h"

#include "daemon/engine/served_model.h"

static embc_status close_view(struct job *job) {
    struct scan *scan = (struct scan *)job;
    if (scan->view)
        view_close(scan->view);
    model_record_clear(&scan->record);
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

void scan_release(struct scan *scan) {
    if (scan && --scan->references == 0)
        job_begin(&scan->closer, scan->served);
}
