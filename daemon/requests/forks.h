/* Opening a snapshot for a connection, as a read-only model of its own. */
#ifndef EMBC_FORKS_H
#define EMBC_FORKS_H

#include "daemon/engine/job.h"

/* The struct of a job that calls snapshot_open() begins with this. */
struct snapshot_opening {
    struct job job;
    struct served_model *fork; /* until it is the job's model; it holds a reference */
    job_phase *then;
};

/* Opens the snapshot that a HELLO names, of the job's model. `then` follows with the open snapshot
 * as the job's model. There must be room for one more open model. */
embc_status snapshot_open(struct job *, job_phase *then);
void snapshot_opening_end(struct snapshot_opening *);

#endif
