/* Commits and snapshots: those that clients ask for, and those that the engine makes by itself. */
#ifndef EMBC_COMMIT_H
#define EMBC_COMMIT_H

#include "daemon/engine/job.h"

/* It serves COMMIT and SNAPSHOT. */
extern const struct job_kind commit_job;

/* Commits for no connection. The model `has_own_job` until that has ended. */
void commit_start(struct served_model *);
/* Starts those that storage.commit_interval asks for. */
void commits_start_due(struct engine *);

#endif
