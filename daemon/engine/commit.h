/* Commits and snapshots: those that clients ask for, and those that the engine makes by itself. */
#ifndef EMBC_COMMIT_H
#define EMBC_COMMIT_H

#include "daemon/engine/job.h"

/* It serves COMMIT and SNAPSHOT. */
extern const struct job_kind commit_job;

/* What a job that commits begins with. */
struct commit {
    struct job job;
    uint64_t began_ns; /* 0 while it is not committing */
    job_phase *then;
};

/* For such a job, which has its model's turn. `then` follows once the commit is durable, and with
 * NULL the job ends. Its kind's `end` must call commit_end(). */
embc_status commit_take(struct job *, job_phase *then);
void commit_end(struct job *);

/* Commits for no connection. The model `has_own_job` until that has ended. */
void commit_start(struct served_model *);
/* Starts those that storage.commit_interval asks for. */
void commits_start_due(struct engine *);

#endif
