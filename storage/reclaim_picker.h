/* Decides where a compaction gives the most disk space back. It looks at the working copy and all
 * holders together, because a file that they share is freed only once each has compacted it. */
#ifndef EMBC_STORAGE_RECLAIM_PICKER_H
#define EMBC_STORAGE_RECLAIM_PICKER_H

#include "storage/holders.h"
#include "storage/rocksdb/survey.h"

/* One pass over all of a database, in key order, whether or not space is short. */
struct reclaim_pass {
    bool active;
    bool skipped; /* it has left out some files, for lack of space; this outlasts the pass */
    unsigned level0_files; /* that it still has to take */
    struct entry_key done; /* no table has the id 0, so all zeros is before every key */
};

/* The working copy, or a holder. */
struct reclaim_subject {
    struct holder holder;
    struct survey survey;
    struct reclaim_pass pass;
};

struct reclaim_goal {
    bool is_short, is_exhausted; /* see `enum space_pressure` */
    bool empty_level0;           /* of the working copy */
    uint64_t spare_bytes, room_bytes;
};

struct reclaim_step {
    struct reclaim_subject *subject; /* NULL if nothing is worth doing, or nothing fits */
    struct compaction compaction;    /* it points into the subject's survey */
};

/* The first subject is the working copy. It begins and advances the subjects' passes. */
embc_status pick_reclaim_step(struct reclaim_subject *, size_t count, const struct reclaim_goal *,
                              struct reclaim_step *, embc_error *);

#endif
