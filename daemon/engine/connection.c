#include "daemon/engine/connection.h"

#include "daemon/engine/buffers.h"
#include "daemon/engine/holds.h"
#include "daemon/engine/scans.h"
#include "daemon/engine/slow_log.h"
#include "daemon/engine/stages.h"
#include "daemon/engine/state.h"
#include "daemon/engine/tickets.h"
#include "protocol/base/memory.h"
#include "protocol/codec.h"
#include "protocol/validate.h"

#include <stdlib.h>
#include <unistd.h>

/* ---- Its life ---- */

struct connection *connection_open(struct engine *engine, struct caller caller,
                                   connection_reply *reply, void *context) {
    struct connection *connection = memory_new(1, sizeof *connection);
    if (!connection)
        return NULL;
    *connection =
        (struct connection){.engine = engine, .caller = caller, .reply = reply, .context = context};
    connection->id = ++engine->last_connection_id;
    connection->opened_ns = connection->last_request_ns = monotonic_ns();
    TAILQ_INSERT_TAIL(&engine->connections, connection, engine_link);
    TAILQ_INIT(&connection->queue);
    TAILQ_INIT(&connection->prefetches.list);
    engine->connection_count++;
    return connection;
}

void connection_join(struct connection *connection, struct served_model *served) {
    connection->served = served;
    served->references++;
    TAILQ_INSERT_TAIL(&served->connections, connection, link);
}

void connection_forget(struct connection *connection) {
    while (connection->tickets.count)
        ticket_end(connection, connection->tickets.items[connection->tickets.count - 1].id);
    while (connection->prefetches.count)
        prefetch_drop(TAILQ_FIRST(&connection->prefetches.list));
    while (connection->scans.count)
        scan_release(handles_pop(&connection->scans));
    while (connection->stages.count)
        import_stage_release(handles_pop(&connection->stages));
    hold_at_step(connection, 0);
}

static void leave_model(struct connection *connection) {
    if (!connection->served || connection->stale)
        return;
    TAILQ_REMOVE(&connection->served->connections, connection, link);
}

void connection_make_stale(struct connection *connection, const char *event) {
    connection_forget(connection);
    leave_model(connection);
    connection->stale = event;
    connection->engine->moved = true;
}

void connections_make_stale(struct served_model *served, const struct connection *except,
                            const char *event) {
    for (struct connection *connection = TAILQ_FIRST(&served->connections), *next; connection;
         connection = next) {
        next = TAILQ_NEXT(connection, link);
        if (connection != except)
            connection_make_stale(connection, event);
    }
}

static embc_status check_wanted(struct job *job) {
    const struct connection *connection = job->connection;
    embc_error *error = &job->error;
    if (connection->closed)
        return FAIL(error, EMBC_DISCONNECTED, "the connection is closed");
    if (connection->stale)
        return FAIL(error, EMBC_STALE, "model \"%s\" was %s: connect again",
                    connection->served->model.name, connection->stale);
    return EMBC_OK;
}

static void free_connection(struct connection *connection) {
    connection_forget(connection);
    buffers_destroy_all(connection);
    leave_model(connection);
    if (connection->served)
        served_release(connection->served);
    if (--connection->engine->connection_count == 0)
        budget_free_idle(&connection->engine->budget);
    free(connection->buffers.items);
    free(connection->tickets.items);
    free(connection->scans.items);
    free(connection->stages.items);
    free(connection);
}

void connection_close(struct connection *connection) {
    struct engine *engine = connection->engine;
    connection->closed = true;
    struct served_model *served = connection->served;
    if (served && served->turn && served->turn->connection == connection)
        served->recount.called_off = true;
    if (served && served->snapshot[0])
        served->abandoned_ns = monotonic_ns();
    TAILQ_REMOVE(&engine->connections, connection, engine_link);
    for (struct job *job = TAILQ_FIRST(&connection->queue), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        request_clear(&job->request);
        free(job);
    }
    TAILQ_INIT(&connection->queue);
    connection_forget(connection);
    if (!connection->running)
        free_connection(connection);
    engine_pump(engine);
}

/* ---- The order of requests ---- */

/* A request that is not listed here is refused on a connection to a snapshot. */
static bool changes_nothing(enum message_type type) {
    switch (type) {
    case MESSAGE_CREATE_BUFFER:
    case MESSAGE_DESTROY_BUFFER:
    case MESSAGE_DECLARE_TABLE: /* it only attaches there */
    case MESSAGE_DESCRIBE:
    case MESSAGE_LOOKUP:
    case MESSAGE_PREFETCH:
    case MESSAGE_MEASURE:
    case MESSAGE_RELEASE:
    case MESSAGE_READ:
    case MESSAGE_OPEN_SCAN:
    case MESSAGE_SCAN:
    case MESSAGE_SCAN_ENTRIES:
    case MESSAGE_GROUPS:
    case MESSAGE_HISTORY:
    case MESSAGE_CLOSE_SCAN:
    case MESSAGE_STATS:
    case MESSAGE_LIST_SNAPSHOTS:
    case MESSAGE_LIST_MODELS:
    case MESSAGE_VERIFY:
    case MESSAGE_ADVISE:
    case MESSAGE_LIST_CLIENTS:
    case MESSAGE_END_CLIENT:
    case MESSAGE_USAGE:
    case MESSAGE_FORK:
        return true;
    default:
        return false;
    }
}

static embc_status admit(struct job *job) {
    const struct connection *connection = job->connection;
    if ((connection->version > 0) == (job->request.type == MESSAGE_HELLO))
        return FAIL(&job->error, EMBC_PROTOCOL, "HELLO must be the first request, and come once");
    if (!(job->kind->flags & JOB_GIVES_BACK))
        TRY(job_wanted(job));
    if (!connection->served && !(job->kind->flags & JOB_NO_MODEL))
        return FAIL(&job->error, EMBC_INVALID,
                    "this request needs a model, and the connection was opened without one");
    if (connection->served && !(job->kind->flags & JOB_SALVAGES))
        TRY(served_check_whole(connection->served, &job->error));
    if (connection->served && connection->served->snapshot[0] &&
        !changes_nothing(job->request.type))
        return FAIL(&job->error, EMBC_DENIED,
                    "this connection is to snapshot \"%s\", which is read-only; to change its "
                    "rows, fork it",
                    connection->served->snapshot);
    if (is_held_back(job))
        return job_wait(job, "an import to be switched in, or a publisher to take its view");
    TRY(validate_request(&job->request, &job->error));
    job->admitted = true;
    holds_note_request(job);
    return job_next(job, job->kind->start);
}

bool connection_is_pressed(const struct connection *connection) {
    const struct job *current = connection->current;
    return current && (current->kind->flags & JOB_BESIDE_HINTS) &&
           (current->pressed || !current->waits_for);
}

static bool may_begin(const struct connection *connection, const struct job *job) {
    const struct job *current = connection->current;
    if (job->kind->flags & JOB_HINT)
        return !connection->hint && (!current || (current->kind->flags & JOB_BESIDE_HINTS));
    if (connection->hint && !(job->kind->flags & JOB_BESIDE_HINTS))
        return false;
    if ((job->kind->flags & JOB_FREES_BUFFER) && connection->buffer_users)
        return false;
    if (connection->running && (job->kind->flags & JOB_AFTER_ALL))
        return false;
    return !current;
}

static void begin_next(struct connection *connection) {
    for (struct job *job; (job = TAILQ_FIRST(&connection->queue)) && may_begin(connection, job);) {
        TAILQ_REMOVE(&connection->queue, job, link);
        *(job->kind->flags & JOB_HINT ? &connection->hint : &connection->current) = job;
        connection->running++;
        connection->buffer_users += (job->kind->flags & JOB_USES_BUFFERS) != 0;
        job->phase = admit;
        job_begin(job, connection->served);
    }
}

static void took_effect(struct job *job) {
    if (job->connection->current == job) {
        job->connection->current = NULL;
        begin_next(job->connection);
    }
}

static void ended(struct job *job) {
    struct connection *connection = job->connection;
    request_clear(&job->request);
    if (connection->current == job)
        connection->current = NULL;
    if (connection->hint == job)
        connection->hint = NULL;
    connection->running--;
    connection->buffer_users -= (job->kind->flags & JOB_USES_BUFFERS) != 0;
    begin_next(connection);
    if (connection->closed && !connection->running)
        free_connection(connection);
}

/* ---- Replies ---- */

static void made_progress(struct job *job) {
    const struct connection *connection = job->connection;
    struct reply reply = {.id = job->request.id, .type = job->request.type, .progress = true};
    if (!connection->closed)
        connection->reply(connection->context, &reply, -1);
}

static void answer(struct job *job) {
    const struct connection *connection = job->connection;
    log_if_slow(job);
    job->reply.id = job->request.id;
    job->reply.type = job->request.type;
    job->reply.status = job->status;
    job->reply.message = job->status ? job->error.message : NULL;
    if (!connection->closed) {
        job->engine->statistics.refusals += job->status != EMBC_OK;
        connection->reply(connection->context, &job->reply, job->descriptor);
    } else if (job->descriptor >= 0) {
        close(job->descriptor);
    }
}

void connection_submit(struct connection *connection, const struct job_kind *kind,
                       struct request *request) {
    static const struct job_hooks hooks = {check_wanted, took_effect, made_progress, answer, ended};
    struct engine *engine = connection->engine;
    engine->statistics.requests++;
    connection->requests++;
    connection->last_request_ns = monotonic_ns();
    struct job *job = job_create(engine, kind);
    if (!job) {
        struct reply reply = {.id = request->id,
                              .type = request->type,
                              .status = EMBC_NO_MEMORY,
                              .message = "out of memory for a request"};
        engine->statistics.refusals++;
        connection->reply(connection->context, &reply, -1);
        request_clear(request);
        return;
    }
    job->hooks = &hooks;
    job->connection = connection;
    job->request = *request;
    TAILQ_INSERT_TAIL(&connection->queue, job, link);
    begin_next(connection);
    engine_pump(engine);
}
