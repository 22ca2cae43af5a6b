/* Prefetches: plans that a connection keeps for lookups to come, in the order of those lookups.
 *
 * The nearest few are preloaded, one after another, so that their rows arrive just in time. Those
 * far ahead have forecasts, which steer eviction. When server.request_memory runs short, the newest
 * are made thin, and then dropped. */
#ifndef EMBC_PREFETCH_H
#define EMBC_PREFETCH_H

#include "daemon/engine/engine.h"
#include "daemon/tiering/lookahead.h"

#include <sys/queue.h>

struct prefetch {
    struct connection *connection;
    struct plan *plan;
    uint64_t number; /* it rises from one of a connection's prefetches to the next */
    uint64_t digest;
    uint32_t overtaken; /* how many later ones have been used */
    struct forecast forecast;
    bool near;   /* its preload has begun */
    bool loaded; /* and has ended */
    bool thinnable;
    bool attach_tried;
    struct claim preload;
    TAILQ_ENTRY(prefetch) connection_link, all_link, thinnable_link;
};

TAILQ_HEAD(prefetch_list, prefetch);

/* One connection's. */
struct prefetch_queue {
    struct prefetch_list list; /* oldest first */
    uint32_t count;
    uint64_t last_number;
    uint32_t strangers; /* lookups in a row that none of them was for */
    bool resting;       /* a preload has had its turn, and waits for the loop to poll */
    struct lookahead lookahead;
    TAILQ_ENTRY(connection) link; /* among the connections that have any */
};

/* Those of all connections. */
struct prefetches {
    struct prefetch_list all;       /* newest first */
    struct prefetch_list thinnable; /* likewise */
    TAILQ_HEAD(, connection) connections;
    uint32_t connection_count;
    embc_error ignored; /* a preload that fails leaves it to its lookup to say so */
};

void prefetches_init(struct prefetches *);

/* Takes over the plan's reference, even if it then keeps no prefetch, and gives NULL. */
struct prefetch *prefetch_add(struct connection *, struct plan *, uint64_t digest);
/* Links the connection's newest prefetch, if it has this number. False if the turn ends first. */
bool prefetch_link(struct connection *, uint64_t number);
void prefetch_drop(struct prefetch *);

/* The oldest with this digest whose number is above `after`, or NULL. */
struct prefetch *prefetch_find(struct connection *, uint64_t digest, uint64_t after);
/* Call one of these for each lookup. The first ends the prefetch, if it is still there. */
void prefetch_use(struct connection *, uint64_t number);
void prefetch_none_used(struct connection *);

/* For the budget. */
bool prefetch_shed(void *engine, bool optional);

/* For the pump. */
void prefetches_advance(struct engine *);
void prefetches_wake(struct engine *);

#endif
