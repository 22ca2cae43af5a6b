/* LIST_CLIENTS and END_CLIENT. */
#include "daemon/engine/buffers.h"
#include "daemon/requests/requests.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static bool may_see(const struct connection *asker, const struct connection *other) {
    return asker->caller.uid == other->caller.uid || is_privileged(asker->caller.uid);
}

static embc_client_info describe(const struct connection *connection, uint64_t now_ns) {
    embc_client_info info = {
        .id = connection->id,
        .pid = connection->caller.pid,
        .uid = connection->caller.uid,
        .age_seconds = (double)(now_ns - connection->opened_ns) / 1e9,
        .idle_seconds = (double)(now_ns - connection->last_request_ns) / 1e9,
        .requests = connection->requests,
        .buffer_bytes = buffers_charged_bytes(connection),
        .tickets = connection->tickets.count,
        .scans = connection->scans.count,
    };
    if (connection->served)
        snprintf(info.model, sizeof info.model, "%s", connection->served->model.name);
    return info;
}

static embc_status list_clients(struct job *job) {
    embc_client_info *items = memory_new(job->engine->connection_count, sizeof *items);
    if (!items)
        return FAIL_NO_MEMORY(&job->error, "the list of clients");
    job->reply.clients.items = items;
    uint64_t now_ns = monotonic_ns();
    const struct connection *connection;
    TAILQ_FOREACH(connection, &job->engine->connections, engine_link) {
        if (!may_see(job->connection, connection))
            continue;
        embc_client_info *item = &items[job->reply.clients.count++];
        *item = describe(connection, now_ns);
        item->self = connection == job->connection;
    }
    return job_finish(job);
}

static void end_listing(struct job *job) {
    free(job->reply.clients.items);
}

const struct job_kind list_clients_request = {.name = "list clients",
                                              .start = list_clients,
                                              .flags = JOB_NO_MODEL | JOB_SALVAGES,
                                              .end = end_listing};

static embc_status end_client(struct job *job) {
    uint64_t id = job->request.handle;
    const struct connection *connection;
    TAILQ_FOREACH(connection, &job->engine->connections, engine_link) {
        if (connection->id == id)
            break;
    }
    if (!connection)
        return FAIL(&job->error, EMBC_NOT_FOUND, "there is no client %" PRIu64, id);
    if (!may_see(job->connection, connection))
        return FAIL(&job->error, EMBC_DENIED, "client %" PRIu64 " belongs to another user", id);
    if (connection == job->connection)
        return FAIL(&job->error, EMBC_INVALID, "client %" PRIu64 " is this very connection", id);
    log_line(LEVEL_WARNING, "ending client %" PRIu64 " (process %u), as uid %u has asked", id,
             connection->caller.pid, job->connection->caller.uid);
    connection->caller.hang_up(connection->context);
    return job_finish(job);
}

const struct job_kind end_client_request = {
    .name = "end client", .start = end_client, .flags = JOB_NO_MODEL | JOB_SALVAGES};
