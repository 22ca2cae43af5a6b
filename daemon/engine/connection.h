/* A connection inside the engine: what it holds, and the order of its requests.
 *
 * They run one at a time. One that has had its effect, and only waits for the device or the disk to
 * confirm it, lets the next begin. A prefetch changes no result, so it runs beside lookups and
 * steps, whenever they are waiting. */
#ifndef EMBC_CONNECTION_H
#define EMBC_CONNECTION_H

#include "daemon/engine/handles.h"
#include "daemon/engine/job.h"
#include "daemon/engine/prefetch.h"

struct connection {
    struct engine *engine;
    TAILQ_ENTRY(connection) engine_link;
    uint64_t id;
    struct caller caller;
    uint64_t opened_ns;
    uint64_t last_request_ns;
    uint64_t requests;
    connection_reply *reply;
    void *context;
    uint32_t version;            /* of the protocol that its client speaks; 0 before HELLO */
    bool closed;                 /* it is freed when its last job ends */
    struct served_model *served; /* it holds a reference; NULL if it has none */
    const char
        *stale; /* NULL, or what happened to the model that ended this connection's use of it */
    TAILQ_ENTRY(connection) link; /* among the model's connections, unless it is stale */

    struct job_list queue;           /* the requests that have not begun */
    struct job *current;             /* the one that has begun, and not yet had its effect */
    struct job *hint;                /* the prefetch that is being planned */
    uint64_t hint_digest;            /* of its features */
    struct planning **hint_planning; /* its plan in the making, between turns, or NULL */
    uint32_t running;                /* how many have begun and not ended */
    uint32_t buffer_users;

    struct handles buffers;
    uint32_t last_buffer;
    struct handles tickets; /* each a plan */
    struct handles scans;
    struct handles stages;
    uint64_t hold_step, hold_until_ns; /* see holds.h */
    struct prefetch_queue prefetches;
};

/* Takes over the request and its arrays, and queues a job of this kind for it. */
void connection_submit(struct connection *, const struct job_kind *, struct request *);

/* Whether its current request has work to do, or is about to. Prefetches make way for that. */
bool connection_is_pressed(const struct connection *);

void connection_join(struct connection *, struct served_model *);
/* Ends its tickets, prefetches, scans, stages and hold. */
void connection_forget(struct connection *);
/* Likewise, and refuses what it asks from now on. `event`: "restored", say. */
void connection_make_stale(struct connection *, const char *event);
/* The same for all of a model's connections but one, which may be NULL. */
void connections_make_stale(struct served_model *, const struct connection *except,
                            const char *event);

#endif
