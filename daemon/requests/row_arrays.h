/* The arrays of a READ, a WRITE or a SCAN, in the client's buffers. */
#ifndef EMBC_ROW_ARRAYS_H
#define EMBC_ROW_ARRAYS_H

#include "daemon/engine/job.h"
#include "kernels/layout.h"

/* Those that were not given are NULL. */
struct row_arrays {
    uint64_t *keys;
    uint64_t *stamps;
    float *weight;
    float *states[MAX_STATES];
};

embc_status row_arrays_resolve(struct job *, const struct table_info *, struct row_arrays *);

/* Widens a row's bytes into position `at` of the weight and state arrays. */
void row_arrays_fill(const struct row_arrays *, uint64_t at, const struct row_layout *,
                     const void *row);

#endif
