/* A cut: a model's rows as they are between two steps, handed to the store while steps go on.
 *
 * A dirty row carries one of two marks. A cut begins by switching to the other, so the rows that it
 * needs are those with the old one. Each is put once, and is clean afterwards: just before it
 * changes, when it is evicted, or when the sweep comes by. */
#ifndef EMBC_CUT_H
#define EMBC_CUT_H

#include "daemon/engine/job.h"
#include "daemon/engine/tiers.h"

enum { FIRST_MARK = 1, MARKS_TOGETHER = 3 };

struct cut {
    uint8_t mark;                        /* for rows that change now */
    uint64_t dirty_rows[MARKS_TOGETHER]; /* by mark, in both tiers and the outflow */
    uint64_t barrier;                    /* the outflow must deliver this many before the next */

    /* The open cut's, or the last one's. */
    struct catalog catalog;
    uint64_t changes;
    struct sweep sweep;
    uint64_t spare_bytes;
};

static inline bool in_cut(const struct cut *cut, const struct slot *row) {
    return row->dirty == MARKS_TOGETHER - cut->mark;
}

static inline bool cut_has_rows(const struct cut *cut) {
    return cut->dirty_rows[MARKS_TOGETHER - cut->mark] > 0;
}

/* For a job that has its model's turn. `then` follows once the store has every row of the cut, and
 * must end the cut there. If it fails before that, no cut is open. */
embc_status cut_take(struct job *, job_phase *then);

/* Sends a copy of a row of the first tier to the store. False while the outflow is full. */
bool cut_copy_row(struct engine *, uint32_t slot);

#endif
