/* COMPACT. A first commit brings every deletion into the files, which are then rewritten. A second
 * one lets go of the old files, and they are deleted. It has its model's turn only for the commits,
 * so others commit while it rewrites. */
#include "daemon/engine/commit.h"
#include "daemon/requests/requests.h"
#include "protocol/base/fault.h"

#include <string.h>

/* On a short disk it rewrites what fits, and commits to free the files that that has replaced. */
enum { MOST_ROUNDS = 16 };

struct compact {
    struct commit commit;
    unsigned rounds;
    uint64_t pass;
    uint64_t committed_ns;
    bool ended;    /* that pass has */
    bool complete; /* and it has left nothing out */
};

static job_phase start_round;

static embc_status delete_files(struct job *job) {
    fault_point("compact_committed");
    store_delete_unused_files(job->served->model.store);
    return EMBC_OK;
}

/* A client does not wait when it closes a connection to a snapshot, so that may still have links to
 * the old files. */
static embc_status await_readers(struct job *job) {
    struct compact *compact = (struct compact *)job;
    const struct served_model *other;
    TRY(job_wanted(job));
    TAILQ_FOREACH(other, &job->engine->models, link) {
        if (other->abandoned_ns && other->abandoned_ns <= compact->committed_ns &&
            strcmp(other->source, job->served->model.name) == 0)
            return job_wait(job, "a closed connection to a snapshot to let go of its files");
    }
    return job_offload(job, delete_files, compact->complete ? job_conclude : start_round);
}

static embc_status free_space(struct job *job) {
    served_end_turn(job->served);
    ((struct compact *)job)->committed_ns = monotonic_ns();
    return job_next(job, await_readers);
}

static embc_status commit_again(struct job *job) {
    TRY(job_wanted(job));
    if (!served_take_turn(job))
        return served_await_turn(job);
    fault_point("compact_rewritten");
    return commit_take(job, free_space);
}

static embc_status await_pass(struct job *job) {
    struct compact *compact = (struct compact *)job;
    return store_await_compaction(job->served->model.store, compact->pass, &compact->ended,
                                  &job->error);
}

/* It comes back here several times a second, so that it holds up no restore and no stop. */
static embc_status rewrite(struct job *job) {
    struct compact *compact = (struct compact *)job;
    TRY(job_wanted(job));
    if (!compact->ended)
        return job_offload(job, await_pass, rewrite);
    compact->complete = job->status == EMBC_OK;
    if (!compact->complete && (job->status != EMBC_LIMIT || compact->rounds == MOST_ROUNDS))
        return FAIL(&job->error, job->status, "cannot compact model \"%s\": %s",
                    job->served->model.name, job->error.message);
    return job_next(job, commit_again);
}

static embc_status start_round(struct job *job) {
    struct compact *compact = (struct compact *)job;
    struct served_model *served = job->served;
    if (!compact->rounds++) {
        served->store_users++;
        store_pause_recycling(served->model.store);
        served_end_turn(served);
    }
    compact->pass = store_start_compaction(served->model.store);
    compact->ended = false;
    return job_next(job, rewrite);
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
    return served_is_committed(job->served) ? job_next(job, start_round)
                                            : commit_take(job, start_round);
}

static void end_compacting(struct job *job) {
    if (((struct compact *)job)->rounds) {
        store_resume_recycling(job->served->model.store);
        job->served->store_users--;
    }
    commit_end(job);
}

const struct job_kind compact_request = {"compact", start_compacting, JOB_AFTER_ALL | JOB_LONG,
                                         sizeof(struct compact), end_compacting};
