/* The arrays of a READ, a WRITE, a SCAN or a STAGE_ROWS, in the client's buffers. */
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

/* Checks the values and stamps of `count` rows. `first` only numbers them in the message. */
embc_status row_arrays_check(const struct table_info *, const struct row_arrays *, uint64_t first,
                             uint64_t count, embc_error *);
/* Narrows position `at` into a row's bytes. The client may change its values at any time, so this
 * checks a copy of them. */
embc_status row_arrays_pack(const struct row_arrays *, uint64_t at, const struct table_info *,
                            const struct row_layout *, void *row, uint64_t *stamp, embc_error *);

#endif
