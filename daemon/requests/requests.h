/* The kinds of job that serve requests, by the file that has them, and what they share. */
#ifndef EMBC_REQUESTS_H
#define EMBC_REQUESTS_H

#include "daemon/engine/state.h"

/* models.c */
extern const struct job_kind hello_request, create_model_request, list_models_request,
    restore_request, drop_model_request;

/* forks.c */
extern const struct job_kind fork_request;

/* clients.c */
extern const struct job_kind list_clients_request, end_client_request;

/* usage.c */
extern const struct job_kind usage_request;

/* tables.c */
extern const struct job_kind declare_table_request, describe_request, drop_table_request,
    advance_request, alter_request;

/* compact.c */
extern const struct job_kind compact_request;

/* handles.c */
extern const struct job_kind create_buffer_request, destroy_buffer_request, release_request;

/* lookup.c */
extern const struct job_kind lookup_request, prefetch_request;

/* step.c */
extern const struct job_kind step_request, measure_request;

/* rows.c */
extern const struct job_kind read_request, write_request, delete_request;

/* scan.c */
extern const struct job_kind open_scan_request, scan_request, groups_request, close_scan_request;

/* history.c */
extern const struct job_kind history_request;

/* staging.c */
extern const struct job_kind open_stage_request, stage_table_request, stage_rows_request,
    close_stage_request;

/* switch.c */
extern const struct job_kind switch_request;

/* hold.c */
extern const struct job_kind hold_request;

/* snapshots.c */
extern const struct job_kind list_snapshots_request, delete_snapshot_request, verify_request;

/* stats.c */
extern const struct job_kind stats_request, advise_request;

/* For a phase that uses a claim: as claim_advance(), but it fails if the job is no longer wanted.
 * Unless the claim is `ready`, the job is then waiting for it, or has yielded. */
static inline embc_status await_claim(struct job *job, struct claim *claim, bool *ready) {
    *ready = false;
    TRY(job_wanted(job));
    enum outcome outcome;
    TRY(claim_advance(job->engine->tiering, claim, &outcome));
    *ready = outcome == OUTCOME_DONE;
    if (outcome == OUTCOME_PAUSED)
        return job_yield(job, job->phase);
    return *ready ? EMBC_OK : job_wait(job, claim_waits_for(claim));
}

/* For a phase that has done a slice of its work: it goes on with the next, now or after a poll. */
static inline embc_status job_go_on(struct job *job, job_phase *phase) {
    return pool_turn_is_over(job->engine->pool) ? job_yield(job, phase) : job_next(job, phase);
}

/* Whether the back end has reached the fence. If not, the job is waiting for it. */
static inline bool await_fence(struct job *job, uint64_t fence) {
    struct backend *backend = job->engine->backend;
    bool reached = backend->ops->reached(backend, fence);
    if (!reached)
        job_wait(job, "the GPU");
    return reached;
}

static inline struct claim claim_for(struct job *job, struct plan *plan,
                                     enum claim_purpose purpose) {
    return (struct claim){.model = &job->served->model,
                          .plan = plan,
                          .purpose = purpose,
                          .shares_cache =
                              purpose == CLAIM_CHANGE && served_shares_cache(job->served),
                          .what = job->kind->name,
                          .error = &job->error};
}

#endif
