/* How a batch is shared out among blocks of threads, worked out on the pool once for each plan. */
#ifndef EMBC_CUDA_GRIDS_H
#define EMBC_CUDA_GRIDS_H

#include "kernels/cuda/launch.h"
#include "kernels/pool.h"

enum grid_name {
    GRID_BAGS,
    GRID_VALUES,
    GRID_ROWS,
    GRID_LONG_BAGS,                                /* one for each of the CHUNK_LEVELS */
    GRID_HOT_ROWS = GRID_LONG_BAGS + CHUNK_LEVELS, /* likewise */
    GRID_COUNT = GRID_HOT_ROWS + CHUNK_LEVELS,
};

struct grids {
    struct grid_job *jobs; /* in host memory, with the chunks after them: `bytes` in all */
    uint32_t job_count;
    uint64_t chunks_at;
    uint64_t bytes;
    struct {
        uint32_t first_job;
        uint32_t job_count;
        uint32_t block_count;
    } of[GRID_COUNT];
    uint64_t partial_quads; /* the scratch that long sums need */
};

/* Also sets the `partials` of each feature and table. False when out of memory. Free `jobs`. */
bool grids_make(struct grids *, struct pool *, const struct batch *, struct device_feature *,
                struct device_table *);

#endif
