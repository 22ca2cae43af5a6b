/* Prefetches: plans that are kept for a lookup to come.
 * A prefetch's rows come in whenever no request needs room, and never push out rows that a ticket
 * or another prefetch names. Its memory is the first to be given back. */
#ifndef EMBC_PREFETCH_H
#define EMBC_PREFETCH_H

#include "daemon/engine/engine.h"
#include "daemon/engine/plan.h"

#include <sys/queue.h>

struct prefetch {
    struct connection *connection;
    struct plan *plan;
    uint32_t neglect;     /* rises with lookups that are not its own */
    bool wanting;         /* some of its rows have no slot */
    bool backed_up;       /* their victims wait for the outflow */
    bool crowded;         /* or there were none, when ... */
    uint64_t names_ended; /* ... this many plans had ended */
    TAILQ_ENTRY(prefetch) connection_link, wanting_link, all_link;
};

TAILQ_HEAD(prefetch_list, prefetch);

/* Takes over the plan's reference. */
void prefetch_add(struct connection *, struct plan *);
void prefetch_drop(struct prefetch *);

/* The plan of the connection's oldest prefetch of just these features, or NULL. */
struct plan *prefetch_take(struct connection *, const struct plan_source *, uint32_t count);

/* Drops the newest of all prefetches, and says whether there was one. */
bool prefetch_shed(void *engine);

void prefetches_advance(struct engine *);

#endif
