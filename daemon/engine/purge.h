/* Ending tables: their rows leave both tiers unsaved, and plans that name them fail. */
#ifndef EMBC_PURGE_H
#define EMBC_PURGE_H

#include "daemon/engine/job.h"
#include "daemon/engine/table.h"

/* For a job that has the model's turn, as is the next. */
void purge_mark(struct table *);

/* Call from one phase until it is true: then the model's marked tables are gone. */
bool purge_advance(struct job *);

#endif
