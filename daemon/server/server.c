#include "daemon/server/server.h"

#include "daemon/server/peer.h"
#include "daemon/server/socket_file.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    MAX_REFUSED = 16, /* kept open until their first frame, so that it can be answered */
    ACCEPTS_PER_TURN = 16,
    RETRY_MS = 100,
    COMPLAINT_INTERVAL_MS = 10000,
};

struct server {
    struct peers peers;
    struct socket_file file;
    uv_poll_t listener;
    uv_timer_t retry;
    int open_handles;
    int spare_descriptor; /* given up to tell a client that there are no others */
    uint32_t max_connections;
    char full_message[160];
    char share_message[160];
    uint64_t next_complaint_ms;
};

uint64_t server_memory_bound(void) {
    /* Each bound is checked after a frame has passed it. A request doubles at most when decoded. */
    return PEER_BACKLOG_BYTES + MAX_FRAME_BYTES + 2 * (PEER_QUEUED_BYTES + MAX_FRAME_BYTES) +
           MAX_CONNECTIONS * (2 * PEER_BUFFER_BYTES + KIB);
}

/* Half of the descriptors stay for the store and the buffers, whatever clients do. */
static void set_connection_limit(struct server *server, uint64_t max_files) {
    server->max_connections = (uint32_t)min_u64(MAX_CONNECTIONS, max_files / 2);
    bool lowered = server->max_connections < MAX_CONNECTIONS;
    snprintf(server->full_message, sizeof server->full_message,
             "the daemon has its limit of %u connections%s", server->max_connections,
             lowered ? ", which is half of its limit on open files (ulimit -n)" : "");
    snprintf(server->share_message, sizeof server->share_message,
             "one process may have %u connections; close those that it no longer uses",
             server->max_connections / 2);
}

/* NULL if the connection can be served. A process that leaks connections leaves room for others. */
static const char *admit(struct server *server, int socket) {
    struct peers *peers = &server->peers;
    uint32_t share = server->max_connections / 2;
    if (peers->served_count >= share && peers_of_same_process(peers, socket) >= share)
        return server->share_message;
    if (peers->served_count >= server->max_connections && !peers_drop_silent(peers, false))
        return server->full_message;
    return NULL;
}

static void complain(struct server *server, const char *cause) {
    uint64_t now_ms = uv_now(server->listener.loop);
    if (now_ms < server->next_complaint_ms)
        return;
    server->next_complaint_ms = now_ms + COMPLAINT_INTERVAL_MS;
    log_line(LEVEL_WARNING, "refusing connections: %s", cause);
}

static int accept_socket(struct server *server) {
    return accept4(server->file.descriptor, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

static void on_listener(uv_poll_t *, int status, int events);

static void on_retry(uv_timer_t *retry) {
    struct server *server = retry->data;
    uv_poll_start(&server->listener, UV_READABLE, on_listener);
}

/* The listener stays readable while accept() fails, so polling it would spin. */
static void pause_accepting(struct server *server, int cause) {
    complain(server, strerror(cause));
    uv_poll_stop(&server->listener);
    uv_timer_start(&server->retry, on_retry, RETRY_MS, 0);
}

static void keep_spare(struct server *server) {
    if (server->spare_descriptor < 0)
        server->spare_descriptor = fcntl(server->file.descriptor, F_DUPFD_CLOEXEC, 0);
}

/* Whether there may be another to accept. */
static bool accept_one(struct server *server) {
    struct peers *peers = &server->peers;
    if (peers->refused_count >= MAX_REFUSED && !peers_drop_silent(peers, true))
        return false;
    keep_spare(server);
    const char *refusal = NULL;
    int socket = accept_socket(server);
    if (socket < 0 && (errno == EMFILE || errno == ENFILE) && server->spare_descriptor >= 0) {
        close(server->spare_descriptor);
        server->spare_descriptor = -1;
        refusal = "the daemon has reached its limit on open files (ulimit -n)";
        socket = accept_socket(server);
    }
    if (socket < 0) {
        if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)
            pause_accepting(server, errno);
        keep_spare(server);
        return false;
    }
    if (!refusal)
        refusal = admit(server, socket);
    if (refusal)
        complain(server, refusal);
    peer_open(peers, socket, refusal);
    return server->spare_descriptor >= 0;
}

static void on_listener(uv_poll_t *listener, int status, int events) {
    (void)events;
    if (status < 0)
        pause_accepting(listener->data, -status);
    for (int i = 0; status == 0 && i < ACCEPTS_PER_TURN && accept_one(listener->data); i++)
        continue;
}

embc_status server_start(uv_loop_t *loop, struct engine *engine, const struct config *config,
                         struct server **out, embc_error *error) {
    struct server *server = memory_new(1, sizeof *server);
    if (!server)
        return FAIL_NO_MEMORY(error, "the server");
    embc_status status = socket_file_open(config->socket, config->socket_mode, config->socket_group,
                                          &server->file, error);
    if (!status && uv_poll_init(loop, &server->listener, server->file.descriptor) != 0) {
        socket_file_close(&server->file);
        status = FAIL_NO_MEMORY(error, "polling the socket");
    }
    if (status) {
        free(server);
        return status;
    }
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    set_connection_limit(server, files.rlim_cur);
    /* The kernel lets as many descriptors be in transit as may be open. */
    uint64_t most_unread = min_u64(MAX_BUFFERS, files.rlim_cur / server->max_connections);
    peers_init(&server->peers, loop, engine, (uint32_t)most_unread, server);
    uv_timer_init(loop, &server->retry);
    server->listener.data = server->retry.data = server;
    server->open_handles = 2 + PEERS_HANDLES;
    server->spare_descriptor = -1;
    keep_spare(server);
    uv_poll_start(&server->listener, UV_READABLE, on_listener);
    *out = server;
    return EMBC_OK;
}

static void on_closed(uv_handle_t *handle) {
    struct server *server = handle->data;
    if (--server->open_handles == 0)
        free(server);
}

void server_stop(struct server *server) {
    uv_close((uv_handle_t *)&server->listener, on_closed);
    uv_close((uv_handle_t *)&server->retry, on_closed);
    socket_file_close(&server->file);
    if (server->spare_descriptor >= 0)
        close(server->spare_descriptor);
    peers_close(&server->peers, on_closed);
}
