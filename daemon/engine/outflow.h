/* The outflow: rows on their way out of the first tier, to the RAM tier or the store.
 * They are delivered in the order in which they were added. A row here can be found nowhere, so
 * whoever fills a slot first waits for all that was added before the slot was claimed. */
#ifndef EMBC_OUTFLOW_H
#define EMBC_OUTFLOW_H

#include "daemon/engine/tiers.h"

#include <sys/queue.h>

struct departure {
    struct slot row; /* as it was; its table is 0 once it is cancelled */
    bool evicted;    /* else a copy for a cut, of a row that stays */
};

struct out_transfer {
    struct buffer staging;
    struct departure *departures; /* these two: [TRANSFER_ROWS] */
    struct row_move *moves;
    uint32_t count;
    uint32_t bytes;
    uint32_t delivered;
    uint64_t fence;
    TAILQ_ENTRY(out_transfer) link;
};

TAILQ_HEAD(out_transfers, out_transfer);

struct outflow {
    struct out_transfer transfers[TRANSFERS];
    struct out_transfers idle;
    struct out_transfer *open;  /* being added to; NULL after a flush */
    struct out_transfers ready; /* oldest first */
    uint64_t added;             /* rows, ever */
    uint64_t delivered;
    uint64_t bytes;      /* not yet delivered */
    uint64_t blocked_ns; /* since when the store has had no room; 0 if it has */
};

embc_status outflow_init(struct engine *, embc_error *);
void outflow_free(struct engine *);

/* Takes a copy of a row of the first tier, with its dirty mark. False while there is no room. */
bool outflow_add(struct engine *, uint32_t slot, bool evicted);
/* Has the back end copy what was added. It must come before anything changes those places. */
void outflow_flush(struct engine *);

/* Delivers what has arrived. */
void outflow_advance(struct engine *);
/* Storage may have room again. */
void outflow_unblock(struct engine *);

/* For those who wait for the outflow: fails with the cause if it is stuck behind a failing disk. */
embc_status outflow_health(struct engine *, embc_error *);

static inline bool outflow_has_room(const struct outflow *outflow) {
    return !TAILQ_EMPTY(&outflow->idle);
}

/* Calls `visit` for each row that is not delivered yet. It may cancel one. */
void outflow_visit(struct engine *, void (*visit)(void *context, struct slot *), void *context);

#endif
