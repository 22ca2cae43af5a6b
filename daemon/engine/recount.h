/* A recount: a table's keys are counted anew from a checkpoint, on another thread. Lookups go on
 * meanwhile, and whatever would change the table waits. */
#ifndef EMBC_RECOUNT_H
#define EMBC_RECOUNT_H

#include "daemon/engine/job.h"
#include "daemon/model/table.h"

/* A model's recount. It belongs to the job that has the turn. */
struct recount_work {
    struct table *table;        /* NULL while there is none */
    struct retention retention; /* that the table gets with its new counts */
    struct table_record counted;
    job_phase *then;
    _Atomic bool called_off; /* that job's connection has closed, as when the daemon stops */
};

/* For a job that has its model's turn. `then` follows once the table has its new counts and this
 * retention. If the job fails, the table stays as it was. */
embc_status recount_table(struct job *, struct table *, struct retention, job_phase *then);

/* Whether a job must not change this table now. It must ask after it has passed the gate, and leave
 * the gate to wait. */
bool recount_holds(const struct job *, const struct table *);
/* What its phase then returns. */
embc_status recount_await(struct job *);

#endif
