/* The reclaimer gives disk space back, one small compaction at a time: when space is short, when
 * most rows have expired, and after a table is dropped. It compacts the working copy, and also the
 * commit, the snapshots and the views. It runs on the thread of bottommost compactions, while the
 * store has no other compaction. Call these with the storage's lock held. */
#ifndef EMBC_STORAGE_RECLAIMER_H
#define EMBC_STORAGE_RECLAIMER_H

#include "storage/reclaim_picker.h"
#include "storage/retry.h"
#include "storage/space.h"

struct reclaim_state {
    bool running;
    uint64_t claimed_bytes;
    struct retry retry;
    bool busy; /* its last look found work */
    /* When it last found none: */
    uint64_t idle_changes, idle_ns;
    enum space_pressure idle_pressure;
    uint64_t idle_checkpoint; /* the one whose capture it could not help */
    /* Passes over the working copy. */
    uint64_t passes_wanted, passes_begun, passes_done;
    embc_error pass_error; /* why the last that is done left anything out */
    uint64_t steps;        /* that have ended */

    /* Only its own thread uses these. A holder's survey is kept until the holder changes. */
    struct reclaim_subject *subjects;
    size_t subject_count;
};

/* If it is not due, this may lower `until_ns` to the time when it will be. */
bool reclaimer_is_due(const struct store *, uint64_t *until_ns);
/* It lets go of the lock meanwhile. */
void reclaimer_step(struct store *);

/* Whether it has looked at the store as it is now, with no room left, and found nothing to do. */
bool reclaimer_is_spent(const struct store *);
/* Whether the checkpoint must wait for it before it is captured. */
bool reclaimer_delays_capture(const struct store *);

/* Has whatever of the working copy may have stale or dropped rows compacted, as far as space
 * allows, and returns the number of that pass. */
uint64_t reclaimer_start_pass(struct store *);
/* Whether it has ended, or failed, by a time on the monotonic clock. */
bool reclaimer_await_pass(struct store *, uint64_t pass, uint64_t until_ns);
/* Waits until the step that is running, if any, has ended. */
void reclaimer_await_step(struct store *);

/* Without the lock, once the store has closed. */
void reclaimer_free(struct reclaim_state *);

#endif
