/* Prefetches: plans that a connection keeps for lookups to come.
 * Their rows are reserved, and are preloaded in the order of each connection's prefetches. When
 * server.request_memory runs short, prefetches are the first thing to go. */
#ifndef EMBC_PREFETCH_H
#define EMBC_PREFETCH_H

#include "daemon/engine/engine.h"
#include "daemon/tiering/tiering.h"

#include <sys/queue.h>

struct prefetch {
    struct connection *connection;
    struct plan *plan;
    uint32_t neglect; /* rises with each lookup that passes it over */
    bool wanting;     /* its preload is not finished */
    struct preload preload;
    TAILQ_ENTRY(prefetch) connection_link, wanting_link, all_link;
};

TAILQ_HEAD(prefetch_list, prefetch);

/* Those of all connections. */
struct prefetches {
    struct prefetch_list wanting; /* oldest first */
    struct prefetch_list all;     /* newest first */
};

/* Takes over the plan's reference. */
void prefetch_add(struct connection *, struct plan *);
void prefetch_drop(struct prefetch *);

/* The plan of the connection's oldest prefetch of just these features, or NULL. */
struct plan *prefetch_take(struct connection *, const struct plan_source *, uint32_t count);

/* Drops the newest of all prefetches, and says whether there was one. */
bool prefetch_shed(void *engine);

void prefetches_advance(struct engine *);

#endif
