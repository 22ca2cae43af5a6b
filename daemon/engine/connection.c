#include "daemon/engine/connection.h"

#include "daemon/engine/buffers.h"
#include "daemon/engine/holding.h"
#include "daemon/engine/requests/requests.h"
#include "daemon/engine/state.h"
#include "protocol/base/memory.h"
#include "protocol/codec.h"
#include "protocol/validate.h"

#include <stdlib.h>
#include <unistd.h>

static const struct job_kind *const request_kinds[] = {
    [MESSAGE_HELLO] = &hello_request,
    [MESSAGE_CREATE_BUFFER] = &create_buffer_request,
    [MESSAGE_DESTROY_BUFFER] = &destroy_buffer_request,
    [MESSAGE_DECLARE_TABLE] = &declare_table_request,
    [MESSAGE_DESCRIBE] = &describe_request,
    [MESSAGE_DROP_TABLE] = &drop_table_request,
    [MESSAGE_LOOKUP] = &lookup_request,
    [MESSAGE_PREFETCH] = &prefetch_request,
    [MESSAGE_STEP] = &step_request,
    [MESSAGE_MEASURE] = &measure_request,
    [MESSAGE_RELEASE] = &release_request,
    [MESSAGE_READ] = &read_request,
    [MESSAGE_WRITE] = &write_request,
    [MESSAGE_OPEN_SCAN] = &open_scan_request,
    [MESSAGE_SCAN] = &scan_request,
    [MESSAGE_CLOSE_SCAN] = &close_scan_request,
    [MESSAGE_STATS] = &stats_request,
    [MESSAGE_COMMIT] = &commit_request,
    [MESSAGE_SNAPSHOT] = &commit_request,
    [MESSAGE_RESTORE] = &restore_request,
    [MESSAGE_LIST_SNAPSHOTS] = &list_snapshots_request,
    [MESSAGE_DELETE_SNAPSHOT] = &delete_snapshot_request,
    [MESSAGE_LIST_MODELS] = &list_models_request,
    [MESSAGE_DROP_MODEL] = &drop_model_request,
    [MESSAGE_VERIFY] = &verify_request,
    [MESSAGE_ADVISE] = &advise_request,
    [MESSAGE_ADVANCE] = &advance_request,
};

/* ---- Its life ---- */

struct connection *connection_open(struct engine *engine, uint32_t uid, connection_reply *reply,
                                   void *context) {
    struct connection *connection = memory_new(1, sizeof *connection);
    if (!connection)
        return NULL;
    *connection =
        (struct connection){.engine = engine, .uid = uid, .reply = reply, .context = context};
    TAILQ_INIT(&connection->queue);
    TAILQ_INIT(&connection->prefetches);
    engine->counters.connections++;
    return connection;
}

void connection_join(struct connection *connection, struct model *model) {
    connection->model = model;
    model->references++;
    model->counters.connections++;
    TAILQ_INSERT_TAIL(&model->connections, connection, link);
}

void connection_forget(struct connection *connection) {
    while (connection->tickets.count)
        ticket_end(connection, connection->tickets.items[connection->tickets.count - 1].id);
    while (connection->prefetch_count)
        prefetch_drop(TAILQ_FIRST(&connection->prefetches));
    scans_close_all(connection);
}

static void leave_model(struct connection *connection) {
    if (!connection->model || connection->stale)
        return;
    connection->model->counters.connections--;
    TAILQ_REMOVE(&connection->model->connections, connection, link);
}

void connection_make_stale(struct connection *connection, const char *event) {
    connection_forget(connection);
    leave_model(connection);
    connection->stale = event;
    connection->engine->moved = true;
}

embc_status connection_check(const struct connection *connection, embc_error *error) {
    if (connection->closed)
        return FAIL(error, EMBC_DISCONNECTED, "the connection is closed");
    if (connection->stale)
        return FAIL(error, EMBC_STALE, "model \"%s\" was %s: connect again",
                    connection->model->name, connection->stale);
    return EMBC_OK;
}

static void free_connection(struct connection *connection) {
    connection_forget(connection);
    buffers_destroy_all(connection);
    leave_model(connection);
    if (connection->model)
        model_release(connection->model);
    if (--connection->engine->counters.connections == 0)
        budget_free_idle(&connection->engine->budget);
    free(connection->buffers.items);
    free(connection->tickets.items);
    free(connection->scans.items);
    free(connection);
}

void connection_close(struct connection *connection) {
    struct engine *engine = connection->engine;
    connection->closed = true;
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

static embc_status admit(struct job *job) {
    const struct connection *connection = job->connection;
    enum message_type type = job->request.type;
    if (connection->greeted == (type == MESSAGE_HELLO))
        return FAIL(&job->error, EMBC_PROTOCOL, "HELLO must be the first request, and come once");
    if (type != MESSAGE_RELEASE && type != MESSAGE_DESTROY_BUFFER && type != MESSAGE_CLOSE_SCAN)
        TRY(job_wanted(job));
    if (!connection->model && !(job->kind->flags & JOB_NO_MODEL))
        return FAIL(&job->error, EMBC_INVALID,
                    "this request needs a model, and the connection was opened without one");
    if (connection->model && !(job->kind->flags & JOB_SALVAGES))
        TRY(model_check_whole(connection->model, &job->error));
    TRY(validate_request(&job->request, &job->error));
    return job_next(job, job->kind->start);
}

static bool may_begin(const struct connection *connection, const struct job *job) {
    const struct job *current = connection->current;
    if (job->request.type == MESSAGE_PREFETCH && current)
        return current->request.type == MESSAGE_LOOKUP || current->request.type == MESSAGE_STEP;
    if (job->request.type == MESSAGE_DESTROY_BUFFER && connection->buffer_users)
        return false;
    if (connection->running && (job->kind->flags & JOB_AFTER_ALL))
        return false;
    return !current;
}

static void begin_next(struct connection *connection) {
    for (struct job *job; (job = TAILQ_FIRST(&connection->queue)) && may_begin(connection, job);) {
        TAILQ_REMOVE(&connection->queue, job, link);
        if (!connection->current)
            connection->current = job;
        connection->running++;
        connection->buffer_users += (job->kind->flags & JOB_USES_BUFFERS) != 0;
        job->phase = admit;
        job_begin(job, connection->model);
    }
}

void connection_submit(struct connection *connection, struct request *request) {
    struct engine *engine = connection->engine;
    engine->counters.requests++;
    struct job *job = job_create(engine, request_kinds[request->type]);
    if (!job) {
        struct reply reply = {.id = request->id,
                              .type = request->type,
                              .status = EMBC_NO_MEMORY,
                              .message = "out of memory for a request"};
        engine->counters.refusals++;
        connection->reply(connection->context, &reply, -1);
        request_clear(request);
        return;
    }
    job->connection = connection;
    job->request = *request;
    TAILQ_INSERT_TAIL(&connection->queue, job, link);
    begin_next(connection);
    engine_pump(engine);
}

void connection_step_aside(struct job *job) {
    if (job->connection && job->connection->current == job) {
        job->connection->current = NULL;
        begin_next(job->connection);
    }
}

void connection_job_ended(struct job *job) {
    struct connection *connection = job->connection;
    if (connection->current == job)
        connection->current = NULL;
    connection->running--;
    connection->buffer_users -= (job->kind->flags & JOB_USES_BUFFERS) != 0;
    begin_next(connection);
    if (connection->closed && !connection->running)
        free_connection(connection);
}

/* ---- Replies ---- */

void connection_report_progress(struct job *job) {
    const struct connection *connection = job->connection;
    struct reply reply = {.id = job->request.id, .type = job->request.type, .progress = true};
    if (!connection->closed)
        connection->reply(connection->context, &reply, -1);
}

void connection_answer(struct job *job) {
    const struct connection *connection = job->connection;
    job->reply.id = job->request.id;
    job->reply.type = job->request.type;
    job->reply.status = job->status;
    job->reply.message = job->status ? job->error.message : NULL;
    if (!connection->closed) {
        job->engine->counters.refusals += job->status != EMBC_OK;
        connection->reply(connection->context, &job->reply, job->descriptor);
    } else if (job->descriptor >= 0) {
        close(job->descriptor);
    }
}
