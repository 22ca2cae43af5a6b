#include "daemon/metrics/endpoint.h"

#include "daemon/metrics/exposition.h"
#include "protocol/base/memory.h"

#include <errno.h>
#include <microhttpd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_SCRAPERS = 32, IDLE_TIMEOUT_S = 10 };

struct endpoint {
    struct engine *engine;
    const bool *stuck;
    struct MHD_Daemon *http;
    uv_poll_t poll; /* on libmicrohttpd's epoll descriptor */
    uv_timer_t timer;
    int open_handles;
};

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned code, const char *text,
                               size_t size) {
    struct MHD_Response *response =
        MHD_create_response_from_buffer(size, (char *)text, MHD_RESPMEM_MUST_COPY);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    MHD_add_response_header(response, "Allow", "GET, HEAD");
    enum MHD_Result result = MHD_queue_response(connection, code, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result say(struct MHD_Connection *connection, unsigned code, const char *text) {
    return respond(connection, code, text, strlen(text));
}

/* A failing disk makes the daemon unready, but leaves it alive: a restart would lose steps. */
static enum MHD_Result answer_probe(const struct endpoint *endpoint,
                                    struct MHD_Connection *connection, bool readiness) {
    if (*endpoint->stuck)
        return say(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "work is waiting, and none gets on\n");
    if (engine_report(endpoint->engine).storage_failing)
        return say(connection, readiness ? MHD_HTTP_SERVICE_UNAVAILABLE : MHD_HTTP_OK,
                   "the disk is full or failing\n");
    return say(connection, MHD_HTTP_OK, "ok\n");
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *url,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_size, void **request_context) {
    (void)version, (void)upload, (void)upload_size, (void)request_context;
    static const char usage[] = "GET /metrics, /healthz or /readyz\n";
    const struct endpoint *endpoint = context;
    bool metrics = strcmp(url, "/metrics") == 0, readiness = strcmp(url, "/readyz") == 0;
    if (!metrics && !readiness && strcmp(url, "/healthz") != 0)
        return say(connection, MHD_HTTP_NOT_FOUND, usage);
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
        return say(connection, MHD_HTTP_METHOD_NOT_ALLOWED, usage);
    if (!metrics)
        return answer_probe(endpoint, connection, readiness);
    size_t size;
    char *text = exposition_render(endpoint->engine, &size);
    enum MHD_Result result = text ? respond(connection, MHD_HTTP_OK, text, size) : MHD_NO;
    free(text);
    return result;
}

static unsigned scraper_count(struct endpoint *endpoint) {
    return MHD_get_daemon_info(endpoint->http, MHD_DAEMON_INFO_CURRENT_CONNECTIONS)
        ->num_connections;
}

static void run(uv_timer_t *timer) {
    struct endpoint *endpoint = timer->data;
    bool was_full = scraper_count(endpoint) >= MAX_SCRAPERS;
    MHD_run(endpoint->http);
    /* At its limit it stops watching its listener, and only a later run takes that up again. */
    MHD_UNSIGNED_LONG_LONG wait_ms;
    if (was_full && scraper_count(endpoint) < MAX_SCRAPERS)
        uv_timer_start(timer, run, 1, 0);
    else if (MHD_get_timeout(endpoint->http, &wait_ms) == MHD_YES)
        uv_timer_start(timer, run, wait_ms + 1, 0);
}

static void on_ready(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    run(&((struct endpoint *)poll->data)->timer);
}

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Our own socket, as libmicrohttpd would not say why it cannot have one. */
static embc_status listen_on(const struct listen_address *wanted, int *listener,
                             embc_error *error) {
    union address address;
    bool v6 = strchr(wanted->host, ':');
    socklen_t size = v6 ? sizeof address.v6 : sizeof address.v4;
    if (v6)
        uv_ip6_addr(wanted->host, (int)wanted->port, &address.v6);
    else
        uv_ip4_addr(wanted->host, (int)wanted->port, &address.v4);
    int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(fd, &address.any, size) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, &address.any, &size) != 0) {
        error_set(error, EMBC_IO, "metrics.listen: cannot listen on %s port %u: %s", wanted->host,
                  wanted->port, strerror(errno));
        if (fd >= 0)
            close(fd);
        return EMBC_IO;
    }
    log_line(LEVEL_INFO,
             v6 ? "metrics at http://[%s]:%u/metrics" : "metrics at http://%s:%u/metrics",
             wanted->host, ntohs(v6 ? address.v6.sin6_port : address.v4.sin_port));
    *listener = fd;
    return EMBC_OK;
}

static embc_status start_http(struct endpoint *endpoint, uv_loop_t *loop,
                              const struct listen_address *address, embc_error *error) {
    int listener;
    TRY(listen_on(address, &listener, error));
    endpoint->http = MHD_start_daemon(
        MHD_USE_EPOLL, 0, NULL, NULL, on_request, endpoint, MHD_OPTION_LISTEN_SOCKET, listener,
        MHD_OPTION_CONNECTION_LIMIT, MAX_SCRAPERS, MHD_OPTION_CONNECTION_TIMEOUT, IDLE_TIMEOUT_S,
        MHD_OPTION_END);
    if (!endpoint->http)
        return FAIL(error, EMBC_IO, "metrics.listen: libmicrohttpd cannot start");
    int events = MHD_get_daemon_info(endpoint->http, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    if (uv_poll_init(loop, &endpoint->poll, events) == 0)
        return EMBC_OK;
    MHD_stop_daemon(endpoint->http);
    return FAIL_NO_MEMORY(error, "polling the metrics endpoint");
}

embc_status endpoint_start(uv_loop_t *loop, struct engine *engine, const bool *stuck,
                           const struct listen_address *address, struct endpoint **out,
                           embc_error *error) {
    struct endpoint *endpoint = memory_new(1, sizeof *endpoint);
    if (!endpoint)
        return FAIL_NO_MEMORY(error, "the metrics endpoint");
    embc_status status = start_http(endpoint, loop, address, error);
    if (status) {
        free(endpoint);
        return status;
    }
    endpoint->engine = engine;
    endpoint->stuck = stuck;
    uv_timer_init(loop, &endpoint->timer);
    endpoint->poll.data = endpoint->timer.data = endpoint;
    endpoint->open_handles = 2;
    uv_poll_start(&endpoint->poll, UV_READABLE, on_ready);
    uv_timer_start(&endpoint->timer, run, 0, 0);
    *out = endpoint;
    return EMBC_OK;
}

static void on_closed(uv_handle_t *handle) {
    struct endpoint *endpoint = handle->data;
    if (--endpoint->open_handles == 0)
        free(endpoint);
}

void endpoint_stop(struct endpoint *endpoint) {
    uv_close((uv_handle_t *)&endpoint->poll, on_closed);
    uv_close((uv_handle_t *)&endpoint->timer, on_closed);
    MHD_stop_daemon(endpoint->http);
}
