/* The eviction queue: rows on their way out of the first tier, to the RAM tier or the store.
 * They are delivered in the order in which they were added. A queued row cannot be looked up, so a
 * fill first waits for the queue: see invariant 7. */
#ifndef EMBC_EVICTION_QUEUE_H
#define EMBC_EVICTION_QUEUE_H

#include "daemon/tiering/rows.h"

#include <sys/queue.h>

struct victim {
    struct slot row; /* its slot as it was; the table is 0 if it is not to be delivered after all */
    bool evicted;    /* false in a copy for a checkpoint, of a row that stays cached */
};

/* The victims that cross to the host together, in one staging buffer. */
struct out_transfer {
    struct buffer staging;
    struct victim *victims; /* these two: [TRANSFER_ROWS] */
    struct row_move *moves;
    uint32_t count;
    uint32_t bytes;
    uint32_t delivered;
    uint64_t fence; /* the staging buffer has their bytes once this is reached */
    TAILQ_ENTRY(out_transfer) link;
};

TAILQ_HEAD(out_transfers, out_transfer);

struct eviction_queue {
    struct out_transfer transfers[TRANSFERS];
    struct out_transfers idle;
    struct out_transfer *open;  /* being added to; NULL after a flush */
    struct out_transfers ready; /* oldest first */
    uint64_t added;             /* rows, ever */
    uint64_t delivered;
    uint64_t bytes;      /* not yet delivered */
    uint64_t blocked_ns; /* since when the write-back buffer has had no room; 0 if it has */
    uint64_t back_pressure_ns;
};

embc_status eviction_queue_init(struct tiering *, embc_error *);
void eviction_queue_free(struct tiering *);

/* Takes a copy of a row of the first tier, with its dirty mark. False while there is no room. */
bool eviction_queue_add(struct tiering *, uint32_t slot, bool evicted);
/* Has the back end copy what was added. It must come before anything changes those places. */
void eviction_queue_flush(struct tiering *);

/* Delivers what has arrived. That evicts from the RAM tier, so no eviction may be under way. */
void eviction_queue_advance(struct tiering *);

/* For those who wait for the queue: fails with the cause if it is stuck behind a failing disk. */
embc_status eviction_queue_health(struct tiering *, embc_error *);

static inline bool eviction_queue_has_room(const struct eviction_queue *queue) {
    return !TAILQ_EMPTY(&queue->idle);
}

/* Calls `visit` for each row that is not delivered yet. It may set a row's table to 0. */
void eviction_queue_visit(struct tiering *, void (*visit)(void *context, struct slot *),
                          void *context);

#endif
