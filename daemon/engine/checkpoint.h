/* A checkpoint: a model's rows as they are between two steps, handed to the store while steps go
 * on. Commits, snapshots and scans each begin with one. Tiering picks out its rows. */
#ifndef EMBC_CHECKPOINT_H
#define EMBC_CHECKPOINT_H

#include "daemon/engine/job.h"
#include "daemon/tiering/tiering.h"

/* A model's open checkpoint, or else its last one. */
struct checkpoint {
    struct catalog catalog;
    uint64_t changes; /* the model's count of them, when it began */
    struct sweep sweep;
};

/* For a job that has its model's turn. `then` follows once the store has every row of the
 * checkpoint, and must end it there. If the job fails before that, no checkpoint is left open. */
embc_status checkpoint_take(struct job *, job_phase *then);

#endif
