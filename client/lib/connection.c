/* A connection's life: connecting, the handshake, fork, and closing. */
#include "client/lib/client.h"
#include "protocol/base/version.h"
#include "protocol/options.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static pthread_once_t fork_handlers_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t clients_mutex = PTHREAD_MUTEX_INITIALIZER;
static embc_client *clients;
static atomic_uint forks;

/* Counted on both sides of the fork, so that a block made by another thread meanwhile is noticed.
 */
static void before_fork(void) {
    pthread_mutex_lock(&clients_mutex);
    forks++;
}

static void after_fork(void) {
    forks++;
    pthread_mutex_unlock(&clients_mutex);
}

/* A child that kept the sockets would hide its parent's death from the daemon. */
static void after_fork_in_child(void) {
    for (embc_client *client = clients; client; client = client->next) {
        if (client->channel.socket >= 0)
            close(client->channel.socket);
        client->channel.socket = -1;
        client->inherited = true;
    }
    after_fork();
}

static void install_fork_handlers(void) {
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

unsigned fork_count(void) {
    return forks;
}

embc_status client_lock(embc_client *client, embc_error *error) {
    if (!client)
        return FAIL(error, EMBC_INVALID, "the client is NULL");
    if (client->inherited)
        return FAIL(error, EMBC_DISCONNECTED,
                    "this connection was opened before a fork and belongs to the parent process; "
                    "connect again in the child");
    pthread_mutex_lock(&client->mutex);
    if (!client->channel.death.status)
        return EMBC_OK;
    pthread_mutex_unlock(&client->mutex);
    return FAIL(error, EMBC_DISCONNECTED, "the connection is dead, as %s; connect again",
                client->channel.death.message);
}

void client_unlock(embc_client *client) {
    pthread_mutex_unlock(&client->mutex);
}

void client_retain(embc_client *client) {
    client->references++;
}

void client_release(embc_client *client) {
    if (client->inherited || --client->references)
        return;
    pthread_mutex_lock(&clients_mutex);
    embc_client **link = &clients;
    while (*link != client)
        link = &(*link)->next;
    *link = client->next;
    pthread_mutex_unlock(&clients_mutex);
    while (client->tables) {
        embc_table *table = client->tables;
        client->tables = table->next;
        free(table);
    }
    buffers_destroy(&client->buffers);
    channel_destroy(&client->channel);
    pthread_mutex_destroy(&client->mutex);
    free(client);
}

static embc_status open_socket(embc_client *client, embc_error *error) {
    pthread_once(&fork_handlers_once, install_fork_handlers);
    pthread_mutex_lock(&clients_mutex);
    client->next = clients;
    clients = client;
    client->channel.socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    embc_status status = EMBC_OK;
    if (client->channel.socket < 0)
        status = FAIL(error, EMBC_DISCONNECTED, "cannot make a socket: %m");
    pthread_mutex_unlock(&clients_mutex);
    return status;
}

static embc_status shake_hands(embc_client *client, const char *path, struct request *hello,
                               embc_error *error) {
    TRY(socket_find(path, client->socket_path, error));
    TRY(open_socket(client, error));
    TRY(channel_connect(client, client->socket_path, error));
    struct call call = {0};
    embc_status status = call_run(client, &call, hello, error);
    /* The daemon may be of the first release. */
    if (status == EMBC_VERSION && call.answered && !hello->hello.snapshot[0]) {
        call_end(client, &call);
        call = (struct call){0};
        hello->hello.version = 1;
        embc_error second;
        embc_status again = call_run(client, &call, hello, &second);
        /* If the daemon has hung up, its first refusal is the better error. */
        if (again != EMBC_DISCONNECTED)
            status = again ? FAIL(error, again, "%s", second.message) : EMBC_OK;
    }
    if (!status) {
        client->version = call.reply.hello.version;
        embc_daemon_info *daemon = &client->daemon;
        memcpy(daemon->release, call.reply.hello.release, sizeof daemon->release);
        memcpy(daemon->device, call.reply.hello.device, sizeof daemon->device);
        memcpy(daemon->gpu_uuid, call.reply.hello.gpu_uuid, sizeof daemon->gpu_uuid);
        daemon->socket_path = client->socket_path;
        daemon->device_buffers = call.reply.hello.device_buffers;
        client->buffers.daemon_bytes = call.reply.hello.request_bytes;
    }
    call_end(client, &call);
    return status;
}

embc_options embc_default_options(void) {
    return (embc_options){.timeout = 60, .create = true};
}

embc_status embc_connect(const char *socket_path, const char *model, const embc_options *options,
                         embc_client **connected, embc_error *error) {
    return embc_connect_with(socket_path, model, options, NULL, 0, connected, error);
}

embc_status embc_connect_with(const char *socket_path, const char *model,
                              const embc_options *options, const embc_option *named,
                              size_t named_count, embc_client **connected, embc_error *error) {
    *connected = NULL;
    embc_options chosen = options ? *options : embc_default_options();
    if (!(chosen.timeout > 0))
        return FAIL(error, EMBC_INVALID, "timeout must be above 0 seconds, not %g", chosen.timeout);
    struct request hello = {.type = MESSAGE_HELLO,
                            .hello = {.version = PROTOCOL_VERSION, .create = chosen.create}};
    if (!model || *model)
        TRY(name_copy("model", model ? model : "default", hello.hello.model, error));
    TRY(options_apply(&connection_options, named, named_count, &hello.hello, error));

    embc_client *client = calloc(1, sizeof *client);
    if (!client)
        return FAIL_NO_MEMORY(error, "a connection");
    client->options = chosen;
    client->references = 1;
    if (hello.hello.snapshot[0])
        memcpy(client->snapshot_of, hello.hello.model, sizeof client->snapshot_of);
    pthread_mutex_init(&client->mutex, NULL);
    channel_init(&client->channel);
    embc_status status = shake_hands(client, socket_path, &hello, error);
    if (status)
        embc_close(client);
    else
        *connected = client;
    return status;
}

void embc_disconnect(embc_client *client) {
    if (client_lock(client, NULL))
        return;
    channel_kill_locked(client, &(embc_error){EMBC_DISCONNECTED, "it was closed"});
    client_unlock(client);
}

void embc_close(embc_client *client) {
    if (!client)
        return;
    embc_disconnect(client);
    client_release(client);
}

bool embc_alive(embc_client *client) {
    if (client_lock(client, NULL))
        return false;
    client_unlock(client);
    return true;
}

const embc_daemon_info *embc_daemon(const embc_client *client) {
    return &client->daemon;
}

const char *embc_version(void) {
    return EMBC_RELEASE;
}
