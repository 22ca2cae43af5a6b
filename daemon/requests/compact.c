/* COMPACT. A first commit brings every deletion into the files, which are then rewritten. A second
 * one lets go of the old files, and they are deleted. It keeps its model's turn throughout. */
#include "daemon/engine/commit.h"
#include "daemon/requests/requests.h"
#include "protocol/base/fault.h"

/* On a short disk it rewrites what fits, and commits to free the files that that has replaced. */
enum { MOST_ROUNDS = 16 };

struct compact {
    struct commit commit;
    unsigned rounds;
    bool complete;
};

static job_phase rewrite;

static embc_status delete_files(struct job *job) {
    fault_point("compact_committed");
    store_delete_unused_files(job->served->model.store);
    return EMBC_OK;
}

static embc_status free_space(struct job *job) {
    return job_offload(job, delete_files,
                       ((struct compact *)job)->complete ? job_conclude : rewrite);
}

static embc_status rewritten(struct job *job) {
    struct compact *compact = (struct compact *)job;
    compact->complete = job->status == EMBC_OK;
    if (!compact->complete && (job->status != EMBC_LIMIT || compact->rounds == MOST_ROUNDS))
        return FAIL(&job->error, job->status, "cannot compact model \"%s\": %s",
                    job->served->model.name, job->error.message);
    fault_point("compact_rewritten");
    return commit_take(job, free_space);
}

static embc_status rewrite_files(struct job *job) {
    return store_compact(job->served->model.store, &job->error);
}

static embc_status rewrite(struct job *job) {
    TRY(job_wanted(job));
    ((struct compact *)job)->rounds++;
    return job_offload(job, rewrite_files, rewritten);
}

static embc_status start_compacting(struct job *job) {
    struct model *model = &job->served->model;
    TRY(job_wanted(job));
    if (!served_take_turn(job))
        return served_await_turn(job);
    for (uint32_t i = 0; i < model->table_count; i++) {
        struct table_info *table = &model->tables[i]->record.info;
        model->changes += table->expiry.deletions < table->deletions;
        table->expiry.deletions = table->deletions;
        if (!model_report_expiry(model->tables[i]))
            return FAIL_NO_MEMORY(&job->error, "a compaction");
    }
    return served_is_committed(job->served) ? job_next(job, rewrite) : commit_take(job, rewrite);
}

static void end_compacting(struct job *job) {
    if (((struct compact *)job)->rounds)
        store_end_compaction(job->served->model.store);
    commit_end(job);
}

const struct job_kind compact_request = {"compact", start_compacting, JOB_AFTER_ALL | JOB_LONG,
                                         sizeof(struct compact), end_compacting};
