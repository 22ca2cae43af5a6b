/* The threads that run compactions, and the throttle that keeps rows from arriving faster than they
 * can be compacted. Call all but compactor_main() with the storage's lock held. */
#ifndef EMBC_STORAGE_COMPACTOR_H
#define EMBC_STORAGE_COMPACTOR_H

#include "storage/compaction_picker.h"
#include "storage/retry.h"

struct storage;
struct store;

/* One store's compactions of one kind. */
struct compaction_state {
    struct compaction running; /* all zeros while none is */
    struct retry retry;
    /* Since the running one began: */
    uint64_t read_bytes;  /* that it has read */
    uint64_t put_bytes;   /* that were put, other than for a checkpoint */
    uint64_t added_bytes; /* that the batch writer has added */
    unsigned added_files;
};

/* A thread's argument. */
struct compactor {
    struct storage *storage;
    enum compaction_kind kind;
};

void *compactor_main(void *compactor);

/* Whether a put must wait. Puts keep step with the progress of compactions, row by row, so that a
 * job slows down evenly and does not stall. */
bool compactor_holds_puts(const struct store *);
/* Whether the batch writer must wait. Puts for a checkpoint are never held, so the files need this
 * looser limit of their own. */
bool compactor_holds_files(const struct store *);

/* Whether a level-0 compaction is due, but the disk has no room for it. */
bool compactor_lacks_room(const struct store *);

#endif
