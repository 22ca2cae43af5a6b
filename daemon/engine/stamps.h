/* What the host notes when rows change: stamps, dirty marks and row counts. The rows must be held
 * by a claim for a change. */
#ifndef EMBC_STAMPS_H
#define EMBC_STAMPS_H

#include "daemon/engine/plan.h"

/* Raises the step count of each of the plan's tables, and stamps its rows with that. */
void stamp_step(struct model *, struct plan *);

void stamp_written(struct table *, uint32_t slot, uint64_t stamp);

#endif
