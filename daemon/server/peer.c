#include "daemon/server/peer.h"

#include "daemon/requests/dispatch.h"
#include "daemon/server/outbox.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* A peer with more frames ready goes to the back of the queue after this long. */
#define TURN_NS UINT64_C(200000)

enum { RECHECK_MS = 10 };

enum peer_state {
    PEER_OPEN,
    PEER_DRAINING, /* no more is read; it closes once all that was read is answered */
    PEER_BROKEN,   /* it closes at its next turn */
};

struct peer {
    struct peers *peers;
    struct connection *connection; /* NULL if it is refused */
    const char *refusal;
    uv_poll_t poll;
    int socket;
    int watched; /* the events that `poll` waits for */
    struct ucred credentials;
    enum peer_state state;
    bool in_turn;
    bool silent;
    bool waiting;
    bool held; /* as the last outbox_send() said */
    struct byte_buffer input;
    size_t consumed; /* of `input` */
    struct outbox outbox;
    uint32_t unanswered;
    size_t unanswered_bytes; /* the most that their frames can have had */
    size_t largest_bytes;    /* of the frames since `unanswered` was last 0 */
    uint64_t backlog_bytes;
    TAILQ_ENTRY(peer) all_link, silent_link, waiting_link, heavy_link;
};

static void on_turns(uv_idle_t *);
static void on_recheck(uv_timer_t *);
static void on_socket(uv_poll_t *, int status, int events);

/* ---- What a peer needs next ---- */

static size_t unread_bytes(const struct peer *peer) {
    return peer->input.size - peer->consumed;
}

/* Whether there is a whole frame, or a header that no frame can have. */
static bool has_frame(const struct peer *peer) {
    size_t size;
    return unread_bytes(peer) >= FRAME_HEADER_BYTES &&
           (frame_size(peer->input.bytes + peer->consumed, &size, NULL) ||
            size <= unread_bytes(peer));
}

/* One request is always let in. More would only queue, so all peers share a bound on those. */
static bool takes_requests(const struct peer *peer) {
    bool may_queue = peer->unanswered < MAX_REQUESTS_IN_FLIGHT &&
                     peer->unanswered_bytes < MAX_FRAME_BYTES &&
                     peer->peers->unanswered_bytes < PEER_QUEUED_BYTES;
    return peer->state == PEER_OPEN && outbox_is_empty(&peer->outbox) &&
           (!peer->unanswered || may_queue);
}

static bool is_finished(const struct peer *peer) {
    return peer->state == PEER_BROKEN ||
           (peer->state == PEER_DRAINING && !peer->unanswered && outbox_is_empty(&peer->outbox));
}

static void wait_for_turn(struct peer *peer) {
    if (peer->waiting)
        return;
    peer->waiting = true;
    TAILQ_INSERT_TAIL(&peer->peers->waiting, peer, waiting_link);
    uv_idle_start(&peer->peers->turns, on_turns);
}

/* ---- The backlog ---- */

static void hold_backlog(struct peer *peer, uint64_t bytes) {
    struct peers *peers = peer->peers;
    if (bytes && !peer->backlog_bytes)
        TAILQ_INSERT_TAIL(&peers->heavy, peer, heavy_link);
    else if (!bytes && peer->backlog_bytes)
        TAILQ_REMOVE(&peers->heavy, peer, heavy_link);
    peers->backlog_bytes += bytes - peer->backlog_bytes;
    peer->backlog_bytes = bytes;
}

static void release_input(struct peer *peer) {
    free(peer->input.bytes);
    peer->input = (struct byte_buffer){0};
    peer->consumed = 0;
}

static void drop_frames(struct peer *peer) {
    release_input(peer);
    outbox_clear(&peer->outbox);
    hold_backlog(peer, 0);
    peer->state = PEER_BROKEN;
}

static uint64_t excess_bytes(const struct byte_buffer *buffer) {
    return buffer->capacity > PEER_BUFFER_BYTES ? buffer->capacity : 0;
}

/* Large frames pass quickly unless their peer stalls, so the oldest holder is the one to go. */
static void account_backlog(struct peer *peer) {
    struct peers *peers = peer->peers;
    if (!unread_bytes(peer) && excess_bytes(&peer->input))
        release_input(peer);
    if (outbox_is_empty(&peer->outbox) && excess_bytes(&peer->outbox.frames))
        outbox_clear(&peer->outbox);
    hold_backlog(peer, excess_bytes(&peer->input) + excess_bytes(&peer->outbox.frames));
    while (peers->backlog_bytes > PEER_BACKLOG_BYTES) {
        struct peer *oldest = TAILQ_FIRST(&peers->heavy);
        log_line(LEVEL_WARNING, "closing the connection of process %d: it has stalled with %s",
                 oldest->credentials.pid, size_text(oldest->backlog_bytes).text);
        drop_frames(oldest);
        wait_for_turn(oldest);
    }
}

/* Arranges the peer's next turn. It never calls the engine, so a reply may end with it. */
static void arrange_next(struct peer *peer) {
    account_backlog(peer);
    if (is_finished(peer) || (takes_requests(peer) && has_frame(peer)))
        wait_for_turn(peer);
    /* libuv reports a hang-up as whichever events are watched. UV_PRIORITIZED never comes for
     * another good reason, so it tells of one even while nothing is read or written. */
    int events = UV_PRIORITIZED | (takes_requests(peer) ? UV_READABLE : 0) |
                 (outbox_is_empty(&peer->outbox) || peer->held ? 0 : UV_WRITABLE);
    if (events != peer->watched)
        uv_poll_start(&peer->poll, events, on_socket);
    peer->watched = events;
}

/* ---- Replies ---- */

static void flush(struct peer *peer) {
    struct peers *peers = peer->peers;
    enum outbox_outcome outcome =
        outbox_send(&peer->outbox, peer->socket, peers->most_unread_descriptors);
    peer->held = outcome == OUTBOX_HELD;
    if (peer->held && !uv_is_active((uv_handle_t *)&peers->recheck))
        uv_timer_start(&peers->recheck, on_recheck, RECHECK_MS, 0);
    if (outcome != OUTBOX_BROKEN)
        return;
    if (errno != EPIPE && errno != ECONNRESET)
        log_line(LEVEL_WARNING, "cannot write to process %d: %s", peer->credentials.pid,
                 strerror(errno));
    peer->state = PEER_BROKEN;
}

static void send_reply(struct peer *peer, const struct reply *reply, int descriptor) {
    bool blocked = !outbox_is_empty(&peer->outbox);
    if (blocked && reply->progress)
        return;
    if (!outbox_add(&peer->outbox, reply, descriptor))
        peer->state = PEER_BROKEN;
    else if (!blocked && peer->state != PEER_BROKEN)
        flush(peer);
}

static void set_unanswered_bytes(struct peer *peer, size_t bytes) {
    peer->peers->unanswered_bytes += bytes - peer->unanswered_bytes;
    peer->unanswered_bytes = bytes;
    peer->largest_bytes = min_u64(peer->largest_bytes, bytes);
}

static void on_reply(void *context, const struct reply *reply, int descriptor) {
    struct peer *peer = context;
    peer->unanswered -= !reply->progress;
    set_unanswered_bytes(peer,
                         min_u64(peer->unanswered_bytes, peer->unanswered * peer->largest_bytes));
    send_reply(peer, reply, descriptor);
    if (!peer->in_turn)
        arrange_next(peer);
}

static void on_recheck(uv_timer_t *recheck) {
    struct peers *peers = CONTAINER_OF(recheck, struct peers, recheck);
    struct peer *peer;
    TAILQ_FOREACH(peer, &peers->all, all_link) {
        if (!peer->held || peer->state == PEER_BROKEN)
            continue;
        flush(peer);
        arrange_next(peer);
    }
}

/* ---- Requests ---- */

/* One read. The buffer grows with what has arrived, not with what a header claims. */
static void receive(struct peer *peer) {
    struct byte_buffer *input = &peer->input;
    if (peer->consumed) {
        input->size = unread_bytes(peer);
        memmove(input->bytes, input->bytes + peer->consumed, input->size);
        peer->consumed = 0;
    }
    size_t room = input->size < PEER_BUFFER_BYTES ? PEER_BUFFER_BYTES - input->size : 1;
    if (!byte_buffer_reserve(input, room)) {
        log_line(LEVEL_WARNING, "out of memory for a frame of process %d", peer->credentials.pid);
        peer->state = PEER_BROKEN;
        return;
    }
    /* With no room for ancillary data, the kernel discards any descriptors that a client sends. */
    ssize_t size = recv(peer->socket, input->bytes + input->size, input->capacity - input->size, 0);
    if (size > 0)
        input->size += (size_t)size;
    else if (size == 0)
        peer->state = PEER_DRAINING;
    else if (errno != EAGAIN && errno != EINTR)
        peer->state = PEER_BROKEN;
}

static void end_silence(struct peer *peer) {
    if (peer->silent)
        TAILQ_REMOVE(&peer->peers->silent, peer, silent_link);
    peer->silent = false;
}

static void handle_frame(struct peer *peer) {
    const uint8_t *frame = peer->input.bytes + peer->consumed;
    struct request request;
    embc_error error;
    size_t size;
    embc_status status = frame_size(frame, &size, &error);
    if (!status && peer->refusal)
        status = FAIL(&error, EMBC_LIMIT, "%s", peer->refusal);
    if (status) {
        request_decode(frame, FRAME_HEADER_BYTES, &request, NULL); /* for its id and type */
        peer->state = PEER_DRAINING;
    } else {
        status = request_decode(frame, size, &request, &error);
        peer->consumed += size;
        end_silence(peer);
    }
    if (status) {
        log_line(LEVEL_DEBUG, "process %d: %s", peer->credentials.pid, error.message);
        struct reply reply = {
            .id = request.id, .type = request.type, .status = status, .message = error.message};
        send_reply(peer, &reply, -1);
        return;
    }
    peer->unanswered++;
    peer->largest_bytes = max_u64(peer->largest_bytes, size);
    set_unanswered_bytes(peer, peer->unanswered_bytes + size);
    request_dispatch(peer->connection, &request);
}

/* ---- Turns ---- */

static void on_closed(uv_handle_t *handle) {
    free(handle->data);
}

static void peer_close(struct peer *peer) {
    struct peers *peers = peer->peers;
    peer->in_turn = true;
    if (peer->connection)
        connection_close(peer->connection);
    set_unanswered_bytes(peer, 0);
    drop_frames(peer);
    end_silence(peer);
    if (peer->waiting)
        TAILQ_REMOVE(&peers->waiting, peer, waiting_link);
    TAILQ_REMOVE(&peers->all, peer, all_link);
    *(peer->refusal ? &peers->refused_count : &peers->served_count) -= 1;
    uv_close((uv_handle_t *)&peer->poll, on_closed);
    close(peer->socket);
}

static void take_turn(struct peer *peer) {
    uint64_t began_ns = monotonic_ns();
    peer->in_turn = true;
    while (takes_requests(peer) && has_frame(peer)) {
        handle_frame(peer);
        if (unread_bytes(peer) && monotonic_ns() - began_ns > TURN_NS)
            break;
    }
    peer->in_turn = false;
    if (is_finished(peer))
        peer_close(peer);
    else
        arrange_next(peer);
}

static void on_socket(uv_poll_t *poll, int status, int events) {
    struct peer *peer = poll->data;
    if (status < 0 || (events & UV_PRIORITIZED))
        peer->state = PEER_BROKEN;
    if ((events & UV_WRITABLE) && peer->state != PEER_BROKEN)
        flush(peer);
    if ((events & UV_READABLE) && takes_requests(peer) && !has_frame(peer))
        receive(peer);
    if (!peer->waiting || peer->state == PEER_BROKEN)
        take_turn(peer);
}

/* One turn for each peer that was waiting; the loop then polls before the next round. */
static void on_turns(uv_idle_t *turns) {
    struct peers *peers = CONTAINER_OF(turns, struct peers, turns);
    const struct peer *last = TAILQ_LAST(&peers->waiting, peer_queue);
    for (bool done = !last; !done;) {
        struct peer *peer = TAILQ_FIRST(&peers->waiting);
        TAILQ_REMOVE(&peers->waiting, peer, waiting_link);
        peer->waiting = false;
        done = peer == last;
        take_turn(peer);
    }
    if (TAILQ_EMPTY(&peers->waiting))
        uv_idle_stop(turns);
}

/* ---- All peers ---- */

void peers_init(struct peers *peers, uv_loop_t *loop, struct engine *engine,
                uint32_t most_unread_descriptors, void *owner) {
    *peers = (struct peers){.engine = engine, .most_unread_descriptors = most_unread_descriptors};
    uv_idle_init(loop, &peers->turns);
    uv_timer_init(loop, &peers->recheck);
    peers->turns.data = peers->recheck.data = owner;
    TAILQ_INIT(&peers->all);
    TAILQ_INIT(&peers->silent);
    TAILQ_INIT(&peers->waiting);
    TAILQ_INIT(&peers->heavy);
}

static bool get_credentials(int socket, struct ucred *credentials) {
    socklen_t size = sizeof *credentials;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, credentials, &size) == 0;
}

uint32_t peers_of_same_process(const struct peers *peers, int socket) {
    struct ucred credentials;
    if (!get_credentials(socket, &credentials) || credentials.pid == 0)
        return 0;
    uint32_t count = 0;
    const struct peer *peer;
    TAILQ_FOREACH(peer, &peers->all, all_link) {
        count += !peer->refusal && peer->credentials.pid == credentials.pid;
    }
    return count;
}

static void hang_up(void *context) {
    struct peer *peer = context;
    peer->state = PEER_BROKEN;
    wait_for_turn(peer);
}

void peer_open(struct peers *peers, int socket, const char *refusal) {
    struct peer *peer = memory_new(1, sizeof *peer);
    if (!peer || !get_credentials(socket, &peer->credentials) ||
        uv_poll_init(peers->turns.loop, &peer->poll, socket) != 0) {
        log_line(LEVEL_WARNING, "out of memory for a connection");
        free(peer);
        close(socket);
        return;
    }
    struct caller caller = {peer->credentials.uid, (uint32_t)peer->credentials.pid, hang_up};
    if (!refusal)
        peer->connection = connection_open(peers->engine, caller, on_reply, peer);
    if (!peer->connection)
        peer->refusal = refusal ? refusal : "the daemon is out of memory for a connection";
    peer->peers = peers;
    peer->socket = socket;
    peer->poll.data = peer;
    peer->silent = true;
    TAILQ_INSERT_TAIL(&peers->all, peer, all_link);
    TAILQ_INSERT_TAIL(&peers->silent, peer, silent_link);
    *(peer->refusal ? &peers->refused_count : &peers->served_count) += 1;
    arrange_next(peer);
}

bool peers_drop_silent(struct peers *peers, bool refused) {
    struct peer *peer;
    TAILQ_FOREACH(peer, &peers->silent, silent_link) {
        /* A frame that has arrived but has not been read yet is not silence. */
        char byte;
        if (refused == (peer->refusal != NULL) && recv(peer->socket, &byte, 1, MSG_PEEK) <= 0) {
            peer_close(peer);
            return true;
        }
    }
    return false;
}

void peers_close(struct peers *peers, uv_close_cb closed) {
    while (!TAILQ_EMPTY(&peers->all))
        peer_close(TAILQ_FIRST(&peers->all));
    uv_close((uv_handle_t *)&peers->turns, closed);
    uv_close((uv_handle_t *)&peers->recheck, closed);
}
