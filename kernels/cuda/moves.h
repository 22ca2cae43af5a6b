/* Divides a transfer into parts that fit the scratch memory, and sends each part's list of rows to
 * the device. The calling thread handles groups of rows, and the pool the rows themselves. */
#ifndef EMBC_CUDA_MOVES_H
#define EMBC_CUDA_MOVES_H

#include "kernels/cuda/launch.h"
#include "kernels/cuda/scratch.h"

enum { GROUP_ROWS = 64, WINDOW_GROUPS = 2048 };

/* Up to GROUP_ROWS rows that follow each other in the caller's list. */
struct move_group {
    const struct row_move *staged;  /* or */
    const struct tier_move *tiered; /* which are all of one size */
    uint32_t count;
    uint32_t bytes;  /* of all its rows */
    uint32_t first;  /* its first row's index in its part */
    uint32_t packed; /* its first row's offset among the part's packed rows */
    /* The rest is for staged rows: the range of the staging buffer that they lie in, and whether
     * they fill it, in order. */
    uint64_t low;
    uint64_t high;
    bool contiguous;
};

/* What is left of a transfer. The caller sets the fields before `taken`, and zeroes the rest. */
struct move_source {
    struct move_group *window; /* host memory for WINDOW_GROUPS */
    struct pool *pool;
    const struct row_move *staged;
    uint32_t staged_count;
    const struct move_list *lists;
    uint32_t list_count;
    bool direct; /* the rows will not be packed, and need no scratch */

    uint32_t taken; /* rows of the first list */
    uint32_t next_group;
    uint32_t group_count;
};

struct transfer_part {
    struct move_group *groups;
    uint32_t group_count;
    uint32_t count;
    uint32_t bytes;
    struct device_move *moves; /* on the device, as is `packed` */
    char *packed;
};

/* Takes scratch for the next part, and sends its list on the stream that fills the ring. False when
 * no row is left. */
bool moves_next_part(struct move_source *, struct streams *, struct scratch_ring *,
                     struct transfer_part *);

#endif
