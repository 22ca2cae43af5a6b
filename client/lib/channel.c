#include "client/lib/client.h"
#include "protocol/base/util.h"
#include "protocol/validate.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    SLICE_MS = 50, /* the longest sleep between looks at the clock and the interrupt hook */
    READ_BYTES = 64 << 10,
    /* A prefetch holds its keys' shared memory until it is answered. However deep a trainer looks
     * ahead, the unanswered ones take a small share of server.request_memory, and leave the daemon
     * room to read a lookup that is sent after them. */
    FEWEST_UNANSWERED = 2,
    MOST_UNANSWERED = 64,
    UNANSWERED_SHARE = 32,
};

void channel_init(struct channel *channel) {
    channel->socket = -1;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&channel->read_ended, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

static void close_descriptors(struct channel *channel) {
    int socket = channel->socket;
    channel->socket = -1; /* first, so that a forked child never closes a reused number */
    if (socket >= 0)
        close(socket);
    while (channel->descriptor_count)
        close(channel->descriptors[--channel->descriptor_count]);
}

void channel_destroy(struct channel *channel) {
    close_descriptors(channel);
    pthread_cond_destroy(&channel->read_ended);
    free(channel->in.bytes);
    free(channel->out.bytes);
}

static void end_locked(embc_client *client, struct call *call) {
    buffers_let_go_locked(client, call);
    buffers_free_locked(client, call->staging);
    free(call->holds);
    if (call->answered)
        reply_clear(&call->reply);
    *call = (struct call){0};
}

static void discard_locked(embc_client *client, struct call *call) {
    const struct reply *reply = &call->reply;
    if (call->answered && !reply->status && reply->type == MESSAGE_LOOKUP && reply->handle)
        channel_post_locked(client, MESSAGE_RELEASE, reply->handle);
    end_locked(client, call);
    free(call);
}

static void land_locked(embc_client *client, struct call *call) {
    call->in_flight = false;
    buffers_let_go_locked(client, call);
    if (call->abandoned) {
        client->channel.abandoned_count--;
        client->channel.abandoned_bytes -= call->input_bytes;
        discard_locked(client, call);
    }
}

void channel_kill_locked(embc_client *client, const embc_error *cause) {
    struct channel *channel = &client->channel;
    if (channel->death.status)
        return;
    channel->death = *cause;
    shutdown(channel->socket, SHUT_RDWR);
    if (!channel->reading) /* or else the reader does, when it wakes */
        close_descriptors(channel);
    while (channel->first) {
        struct call *call = channel->first;
        channel->first = call->next;
        land_locked(client, call);
    }
    channel->last = NULL;
    buffers_shed_locked(client);
    pthread_cond_broadcast(&channel->read_ended);
}

static void consume(struct byte_buffer *buffer, size_t bytes) {
    buffer->size -= bytes;
    if (buffer->size && bytes)
        memmove(buffer->bytes, buffer->bytes + bytes, buffer->size);
}

/* A failure is left for the reader to find, after whatever the daemon said before it hung up. */
static void flush_locked(struct channel *channel) {
    if (!channel->out.size)
        return;
    ssize_t sent =
        send(channel->socket, channel->out.bytes, channel->out.size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0)
        consume(&channel->out, (size_t)sent);
}

static void keep_descriptors(struct channel *channel, struct msghdr *message) {
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    int descriptor = -1; /* stands for one that the kernel dropped, as this process has too many */
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS)
        memcpy(&descriptor, CMSG_DATA(header), sizeof descriptor);
    else if (!(message->msg_flags & MSG_CTRUNC))
        return;
    if (channel->descriptor_count < MAX_QUEUED_DESCRIPTORS)
        channel->descriptors[channel->descriptor_count++] = descriptor;
    else if (descriptor >= 0)
        close(descriptor);
}

/* Reads what has come. With `sleep`, it waits a slice for that, or for room to send. */
static embc_status receive(struct channel *channel, bool sleep, bool sending, embc_error *error) {
    struct byte_buffer *in = &channel->in;
    if (!byte_buffer_reserve(in, READ_BYTES))
        return FAIL(error, EMBC_DISCONNECTED, "there was no memory for the daemon's reply");
    if (sleep && sending)
        poll(&(struct pollfd){.fd = channel->socket, .events = POLLIN | POLLOUT}, 1, SLICE_MS);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {
        .msg_iov = &(struct iovec){in->bytes + in->size, in->capacity - in->size},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = CMSG_LEN(sizeof(int)),
    };
    int flags = MSG_CMSG_CLOEXEC | (sleep && !sending ? 0 : MSG_DONTWAIT);
    ssize_t received = recvmsg(channel->socket, &message, flags);
    if (received < 0 && (errno == EAGAIN || errno == EINTR))
        return EMBC_OK;
    if (received == 0 || (received < 0 && errno == ECONNRESET))
        return FAIL(error, EMBC_DISCONNECTED, "the daemon closed the connection");
    if (received < 0)
        return FAIL(error, EMBC_DISCONNECTED, "cannot read from the daemon: %m");
    keep_descriptors(channel, &message);
    in->size += (size_t)received;
    return EMBC_OK;
}

static struct call *unlist(struct channel *channel, uint64_t id) {
    struct call *previous = NULL;
    for (struct call *call = channel->first; call && call->id <= id; call = call->next) {
        if (call->id == id) {
            *(previous ? &previous->next : &channel->first) = call->next;
            if (channel->last == call)
                channel->last = previous;
            return call;
        }
        previous = call;
    }
    return NULL;
}

static int take_descriptor(struct channel *channel) {
    if (!channel->descriptor_count)
        return -1;
    int descriptor = channel->descriptors[0];
    memmove(channel->descriptors, channel->descriptors + 1,
            --channel->descriptor_count * sizeof descriptor);
    return descriptor;
}

static embc_status deliver_locked(embc_client *client, const uint8_t *frame, size_t size,
                                  embc_error *error) {
    struct channel *channel = &client->channel;
    struct reply reply;
    TRY(reply_decode(frame, size, &reply, error));
    channel->frames_heard++;
    struct call *call = reply.progress ? NULL : unlist(channel, reply.id);
    if (!call) {
        /* No request has id 0: the daemon is saying why it hangs up. */
        embc_status status = reply.id ? EMBC_OK : reply.status;
        if (status)
            error_set(error, status, "%s", reply.message);
        reply_clear(&reply);
        return status;
    }
    bool fits = reply.type == call->reply.type;
    if (!fits) {
        reply_clear(&reply);
    } else {
        call->reply = reply;
        call->answered = true;
        if (reply.type == MESSAGE_CREATE_BUFFER && !reply.status)
            call->descriptor = take_descriptor(channel);
    }
    land_locked(client, call);
    return fits ? EMBC_OK : FAIL(error, EMBC_PROTOCOL, "the daemon answered another request");
}

static embc_status deliver_all_locked(embc_client *client, embc_error *error) {
    struct byte_buffer *in = &client->channel.in;
    size_t done = 0;
    while (in->size - done >= FRAME_HEADER_BYTES) {
        size_t size;
        TRY(frame_size(in->bytes + done, &size, error));
        if (in->size - done < size)
            break;
        TRY(deliver_locked(client, in->bytes + done, size, error));
        done += size;
    }
    consume(in, done);
    return EMBC_OK;
}

/* One turn at reading, or at waiting for the thread that does. It drops the lock meanwhile. */
static void pump_locked(embc_client *client, bool sleep) {
    struct channel *channel = &client->channel;
    if (channel->reading) {
        uint64_t until_ns = monotonic_ns() + SLICE_MS * UINT64_C(1000000);
        struct timespec until = {(time_t)(until_ns / 1000000000), (long)(until_ns % 1000000000)};
        if (sleep)
            pthread_cond_timedwait(&channel->read_ended, &client->mutex, &until);
        return;
    }
    embc_error cause;
    bool sending = channel->out.size > 0;
    channel->reading = true;
    pthread_mutex_unlock(&client->mutex);
    embc_status status = receive(channel, sleep, sending, &cause);
    pthread_mutex_lock(&client->mutex);
    if (!status && !channel->death.status)
        status = deliver_all_locked(client, &cause);
    channel->reading = false;
    if (status)
        channel_kill_locked(client, &cause);
    if (channel->death.status)
        close_descriptors(channel);
    else
        flush_locked(channel);
    pthread_cond_broadcast(&channel->read_ended);
}

static void ask_hook_locked(embc_client *client) {
    struct channel *channel = &client->channel;
    if (!client->options.interrupted || channel->asking)
        return;
    channel->asking = true;
    pthread_mutex_unlock(&client->mutex);
    bool interrupted = client->options.interrupted(client->options.context);
    pthread_mutex_lock(&client->mutex);
    channel->asking = false;
    channel->asked_ns = monotonic_ns();
    if (interrupted)
        channel_kill_locked(client, &(embc_error){EMBC_INTERRUPTED, "a call was interrupted"});
}

struct vigil {
    uint64_t frames_heard;
    uint64_t quiet_since_ns;
    bool overdue;
};

static struct vigil vigil_start(const struct channel *channel) {
    return (struct vigil){channel->frames_heard, monotonic_ns(), false};
}

/* Between turns of a wait: kills the connection on a timeout or an interrupt. */
static void vigil_check_locked(embc_client *client, struct vigil *vigil) {
    struct channel *channel = &client->channel;
    const embc_options *options = &client->options;
    uint64_t now = monotonic_ns();
    bool heard = channel->frames_heard != vigil->frames_heard;
    embc_error cause;
    if (heard)
        *vigil = (struct vigil){channel->frames_heard, now, false};
    if (vigil->overdue) {
        error_set(&cause, EMBC_TIMEOUT, "the daemon gave no sign for %g seconds", options->timeout);
        channel_kill_locked(client, &cause);
        return;
    }
    /* Read once more before timing out, in case this process was stopped and not the daemon. */
    vigil->overdue = (double)(now - vigil->quiet_since_ns) > options->timeout * 1e9;
    if (!heard || now - channel->asked_ns > SLICE_MS * UINT64_C(1000000))
        ask_hook_locked(client);
}

static embc_status cause_of_death(const struct channel *channel, embc_error *error) {
    if (channel->death.status && error)
        *error = channel->death;
    return channel->death.status;
}

typedef bool condition(const struct channel *channel, const struct call *call);

static bool has_landed(const struct channel *channel, const struct call *call) {
    (void)channel;
    return !call->in_flight;
}

static bool has_left(const struct channel *channel, const struct call *call) {
    return !channel->out.size || !call->in_flight;
}

static bool has_caught_up(const struct channel *channel, const struct call *call) {
    (void)call;
    const embc_client *client = CONTAINER_OF(channel, embc_client, channel);
    return channel->abandoned_count < FEWEST_UNANSWERED ||
           (channel->abandoned_count < MOST_UNANSWERED &&
            channel->abandoned_bytes < client->buffers.daemon_bytes / UNANSWERED_SHARE);
}

/* What a thread can wait for. Each is true on a dead connection, so that no wait hangs. */
static void wait_locked(embc_client *client, condition *holds, const struct call *call) {
    struct channel *channel = &client->channel;
    if (holds(channel, call))
        return;
    struct vigil vigil = vigil_start(channel);
    while (!holds(channel, call)) {
        pump_locked(client, true);
        if (!holds(channel, call))
            vigil_check_locked(client, &vigil);
    }
}

static embc_status connect_failure(const char *path, embc_error *error) {
    if (errno == EACCES || errno == EPERM)
        return FAIL(error, EMBC_DENIED, "cannot connect to %s: %m; are you in the socket's group?",
                    path);
    if (errno == ENOENT || errno == ECONNREFUSED)
        return FAIL(error, EMBC_DISCONNECTED,
                    "no daemon listens at %s (%m); start embcached, or set EMBCACHE_SOCKET", path);
    return FAIL(error, EMBC_DISCONNECTED, "cannot connect to %s: %m", path);
}

embc_status channel_connect(embc_client *client, const char *path, embc_error *error) {
    struct channel *channel = &client->channel;
    /* With these, a blocking call returns after a slice, and after any signal. */
    struct timeval slice = {.tv_usec = SLICE_MS * 1000};
    if (setsockopt(channel->socket, SOL_SOCKET, SO_RCVTIMEO, &slice, sizeof slice) ||
        setsockopt(channel->socket, SOL_SOCKET, SO_SNDTIMEO, &slice, sizeof slice))
        return connect_failure(path, error);
    struct vigil vigil = vigil_start(channel);
    while (socket_connect(channel->socket, path)) {
        if (errno != EAGAIN && errno != EINTR)
            return connect_failure(path, error);
        pthread_mutex_lock(&client->mutex);
        vigil_check_locked(client, &vigil);
        pthread_mutex_unlock(&client->mutex);
        TRY(cause_of_death(channel, error));
    }
    return EMBC_OK;
}

static embc_status queue_locked(struct channel *channel, struct request *request,
                                embc_error *error) {
    request->id = ++channel->last_id;
    TRY(request_encode(request, &channel->out, error));
    flush_locked(channel);
    return EMBC_OK;
}

void channel_post_locked(embc_client *client, enum message_type type, uint64_t handle) {
    if (!client->channel.death.status)
        queue_locked(&client->channel, &(struct request){.type = type, .handle = handle}, NULL);
}

void channel_post(embc_client *client, enum message_type type, uint64_t handle) {
    if (client_lock(client, NULL))
        return;
    channel_post_locked(client, type, handle);
    if (client->channel.out.size) /* the daemon may be waiting for us to read */
        pump_locked(client, false);
    client_unlock(client);
}

embc_status channel_catch_up(embc_client *client, embc_error *error) {
    TRY(client_lock(client, error));
    if (client->channel.abandoned_count)
        pump_locked(client, false);
    wait_locked(client, has_caught_up, NULL);
    embc_status status = cause_of_death(&client->channel, error);
    client_unlock(client);
    return status;
}

embc_status channel_check_interrupt(embc_client *client, embc_error *error) {
    TRY(client_lock(client, error));
    if (monotonic_ns() - client->channel.asked_ns > SLICE_MS * UINT64_C(1000000))
        ask_hook_locked(client);
    embc_status status = cause_of_death(&client->channel, error);
    client_unlock(client);
    return status;
}

embc_status call_send(embc_client *client, struct call *call, struct request *request,
                      embc_error *error) {
    TRY(validate_request(request, error));
    TRY(client_lock(client, error));
    struct channel *channel = &client->channel;
    embc_status status = queue_locked(channel, request, error);
    if (!status) {
        call->id = request->id;
        call->reply.type = request->type;
        call->in_flight = true;
        *(channel->last ? &channel->last->next : &channel->first) = call;
        channel->last = call;
        wait_locked(client, has_left, call);
        if (!call->answered)
            status = cause_of_death(channel, error);
    }
    client_unlock(client);
    return status;
}

embc_status call_wait(embc_client *client, struct call *call, embc_error *error) {
    if (client->inherited)
        return client_lock(client, error);
    pthread_mutex_lock(&client->mutex);
    wait_locked(client, has_landed, call);
    embc_status status = call->reply.status;
    if (!call->answered)
        status = cause_of_death(&client->channel, error);
    else if (status == EMBC_PROTOCOL && client->version == 1)
        status = FAIL(error, EMBC_VERSION, "the daemon is too old for this request: upgrade it");
    else if (status)
        error_set(error, status, "%s", call->reply.message);
    pthread_mutex_unlock(&client->mutex);
    return status;
}

embc_status call_run(embc_client *client, struct call *call, struct request *request,
                     embc_error *error) {
    TRY(call_send(client, call, request, error));
    return call_wait(client, call, error);
}

void call_end(embc_client *client, struct call *call) {
    if (!client || client->inherited)
        return;
    pthread_mutex_lock(&client->mutex);
    end_locked(client, call);
    pthread_mutex_unlock(&client->mutex);
}

void call_abandon(embc_client *client, struct call *call) {
    if (client->inherited) {
        free(call);
        return;
    }
    pthread_mutex_lock(&client->mutex);
    if (call->in_flight) {
        call->abandoned = true;
        client->channel.abandoned_count++;
        client->channel.abandoned_bytes += call->input_bytes;
    } else {
        discard_locked(client, call);
    }
    pthread_mutex_unlock(&client->mutex);
}
