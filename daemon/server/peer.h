/* A peer: one client's socket, and the frames on their way in and out.
 *
 * A reply is sent the moment that it is ready. Nothing is read from a peer that has replies unsent
 * or too many requests unanswered, so one that floods or never reads stalls itself alone. */
#ifndef EMBC_PEER_H
#define EMBC_PEER_H

#include "daemon/engine/engine.h"

#include <sys/queue.h>

enum {
    PEER_BUFFER_BYTES = 4 << 10,   /* that each peer may always keep, each way */
    PEER_BACKLOG_BYTES = 64 << 20, /* that all peers together may keep beyond that */
    PEER_QUEUED_BYTES = 32 << 20,  /* of unanswered requests, above which no more are queued */
};

struct peer;
TAILQ_HEAD(peer_queue, peer);

/* What all peers share. Each queue has its oldest first. */
struct peers {
    struct engine *engine;
    uv_idle_t turns;    /* runs while `waiting` has any */
    uv_timer_t recheck; /* runs while a peer's outbox is held */
    struct peer_queue all;
    struct peer_queue silent;  /* have yet to send a whole frame */
    struct peer_queue waiting; /* have work that no event on their socket will announce */
    struct peer_queue heavy;   /* hold some of the backlog */
    uint32_t served_count;
    uint32_t refused_count;
    uint32_t most_unread_descriptors; /* of one peer */
    uint64_t backlog_bytes;
    uint64_t unanswered_bytes;
};

enum { PEERS_HANDLES = 2 };

/* `owner` becomes the `data` of its handles. */
void peers_init(struct peers *, uv_loop_t *, struct engine *, uint32_t most_unread_descriptors,
                void *owner);

/* How many served peers the process at the other end of this socket has. 0 if it is unknown, as it
 * is from inside a container. */
uint32_t peers_of_same_process(const struct peers *, int socket);

/* Takes over the socket. With a `refusal`, the first frame gets that as its answer, and the
 * connection ends. */
void peer_open(struct peers *, int socket, const char *refusal);

/* Closes the oldest silent peer among the refused, or among the served. False if there is none. */
bool peers_drop_silent(struct peers *, bool refused);

/* Closes all peers. `peers` may be freed once `closed` has been called PEERS_HANDLES times. */
void peers_close(struct peers *, uv_close_cb closed);

#endif
