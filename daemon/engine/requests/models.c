/* Requests that open, list, restore and drop models. */
#include "daemon/engine/requests/requests.h"
#include "daemon/engine/state.h"
#include "protocol/base/fault.h"
#include "protocol/base/log.h"
#include "protocol/base/version.h"
#include "protocol/limits.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Making way at the limit of open models ---- */

static bool is_idle(const struct model *model) {
    return model->store && TAILQ_EMPTY(&model->connections) && !model->turn;
}

static embc_status close_if_idle(struct job *job) {
    if (!is_idle(job->model) || !model_is_committed(job->model) || !model_take_turn(job))
        return job_finish(job);
    return model_close(job, job_finish);
}

static void end_closing(struct job *job) {
    job->model->tended = false;
}

/* Commits an idle model, or closes it if it is committed. NULL if there is none. */
static struct model *tend_idle_model(struct engine *engine) {
    static const struct job_kind closing = {.start = close_if_idle, .end = end_closing};
    struct model *model;
    TAILQ_FOREACH(model, &engine->models, link) {
        if (is_idle(model) && !model->tended)
            break;
    }
    struct job *job = model && model_is_committed(model) ? job_create(engine, &closing) : NULL;
    if (job) {
        model->tended = true;
        job_begin(job, model);
    } else if (model) {
        commit_start(model);
    }
    return model;
}

/* ---- HELLO ---- */

struct hello {
    struct job job;
    struct model *leaving; /* the idle model that it waits for; it holds a reference */
    uint32_t attempts;
};

static embc_status greet(struct job *job) {
    const struct backend *backend = job->engine->backend;
    struct reply *reply = &job->reply;
    reply->hello.version = PROTOCOL_VERSION;
    snprintf(reply->hello.release, sizeof reply->hello.release, "%s", EMBC_RELEASE);
    snprintf(reply->hello.device, sizeof reply->hello.device, "%s", backend->name);
    reply->hello.device_buffers = backend->device_buffers;
    memcpy(reply->hello.gpu_uuid, backend->gpu_uuid, sizeof reply->hello.gpu_uuid);
    reply->hello.request_bytes = job->engine->budget.limit;
    job->connection->greeted = true;
    return job_finish(job);
}

static embc_status join(struct job *job) {
    uint32_t uid = job->connection->uid;
    if (uid != job->model->owner_uid && !is_privileged(uid))
        return FAIL(&job->error, EMBC_DENIED, "model \"%s\" belongs to uid %u, and you are uid %u",
                    job->model->name, job->model->owner_uid, uid);
    connection_join(job->connection, job->model);
    return greet(job);
}

static void end_hello(struct job *job) {
    struct hello *hello = (struct hello *)job;
    if (hello->leaving)
        model_release(hello->leaving);
    hello->leaving = NULL;
}

static embc_status open_model(struct job *job) {
    return model_open(job, job->request.hello.create, join);
}

static embc_status reach_model(struct job *job) {
    enum { MOST_ATTEMPTS = 8 };
    struct hello *hello = (struct hello *)job;
    struct engine *engine = job->engine;
    TRY(job_wanted(job));
    /* The damage may have been mended since. */
    if (job->model->damage.status != EMBC_OK && is_idle(job->model) && model_take_turn(job))
        return model_close(job, open_model);
    if (job->model->store && !job->model->changing)
        return join(job);
    if (job->model->turn || (hello->leaving && hello->leaving->tended))
        return EMBC_OK;
    end_hello(job);
    if (engine->counters.models + engine->opening_models < MAX_OPEN_MODELS && model_take_turn(job))
        return open_model(job);
    if (hello->attempts++ == MOST_ATTEMPTS || !(hello->leaving = tend_idle_model(engine)))
        return FAIL(&job->error, EMBC_LIMIT, "%d models are in use, which is the limit",
                    MAX_OPEN_MODELS);
    hello->leaving->references++;
    return job_next(job, reach_model);
}

static embc_status start_hello(struct job *job) {
    if (!job->request.hello.model[0])
        return greet(job);
    job->model = model_acquire(job->engine, job->request.hello.model);
    return job->model ? job_next(job, reach_model) : FAIL_NO_MEMORY(&job->error, "a model");
}

const struct job_kind hello_request = {start_hello, JOB_NO_MODEL | JOB_LONG, sizeof(struct hello),
                                       end_hello};

/* ---- LIST_MODELS ---- */

static embc_status list_in_storage(struct job *job) {
    return storage_list_models(job->engine->storage, &job->reply.models.items,
                               &job->reply.models.count, &job->error);
}

static embc_status show_own_models(struct job *job) {
    TRY(job->status);
    uint32_t uid = job->connection->uid;
    embc_model_info *items = job->reply.models.items;
    uint32_t count = 0;
    for (uint32_t i = 0; i < job->reply.models.count; i++) {
        const struct model *model = model_find(job->engine, items[i].name);
        items[i].connections = model ? model->counters.connections : 0;
        if (items[i].owner_uid == uid || is_privileged(uid))
            items[count++] = items[i];
    }
    job->reply.models.count = count;
    return job_finish(job);
}

static embc_status start_listing(struct job *job) {
    return job_offload(job, list_in_storage, show_own_models);
}

static void end_listing(struct job *job) {
    free(job->reply.models.items);
}

const struct job_kind list_models_request = {.start = start_listing,
                                             .flags = JOB_NO_MODEL | JOB_AFTER_ALL | JOB_SALVAGES,
                                             .end = end_listing};

/* ---- RESTORE ---- */

static void make_stale(struct model *model, const struct connection *spared, const char *event) {
    for (struct connection *connection = TAILQ_FIRST(&model->connections), *next; connection;
         connection = next) {
        next = TAILQ_NEXT(connection, link);
        if (connection != spared)
            connection_make_stale(connection, event);
    }
}

static embc_status restored(struct job *job) {
    TRY(model_check_whole(job->model, &job->error));
    log_line(LEVEL_INFO, "restored model \"%s\" to snapshot \"%s\"", job->model->name,
             job->request.snapshot.name);
    job->reply.handle = job->model->step_count;
    return job_finish(job);
}

static embc_status reopen(struct job *job) {
    fault_point("restore_closed");
    return model_open(job, false, restored);
}

static embc_status promote(struct job *job) {
    return store_promote_snapshot(job->model->store, job->request.snapshot.name, &job->error);
}

static embc_status promoted(struct job *job) {
    /* After a failure on the disk, either commit may be the newest: the next must not be skipped.
     */
    job->model->changes += job->status != EMBC_NOT_FOUND;
    TRY(job->status);
    fault_point("restore_promoted");
    make_stale(job->model, job->connection, "restored by another connection");
    connection_forget(job->connection);
    return model_close(job, reopen);
}

static embc_status start_restore(struct job *job) {
    TRY(job_wanted(job));
    return model_take_turn(job) ? job_offload(job, promote, promoted) : EMBC_OK;
}

static void end_restore(struct job *job) {
    if (job->model && job->model->turn == job && !job->model->store)
        connection_make_stale(job->connection, "restored, but could not be opened");
}

const struct job_kind restore_request = {
    .start = start_restore, .flags = JOB_AFTER_ALL | JOB_LONG | JOB_SALVAGES, .end = end_restore};

/* ---- DROP_MODEL ---- */

static embc_status drop_in_storage(struct job *job) {
    TRY(storage_drop_model(job->engine->storage, job->model->name, &job->error));
    log_line(LEVEL_INFO, "dropped model \"%s\"", job->model->name);
    return EMBC_OK;
}

static embc_status drop_files(struct job *job) {
    job->model->counters = (struct model_counters){0};
    return job_offload(job, drop_in_storage, job_conclude);
}

static embc_status start_drop(struct job *job) {
    TRY(job_wanted(job));
    if (!model_take_turn(job))
        return EMBC_OK;
    make_stale(job->model, NULL, "dropped");
    return model_close(job, drop_files);
}

const struct job_kind drop_model_request = {.start = start_drop,
                                            .flags = JOB_AFTER_ALL | JOB_LONG | JOB_SALVAGES};
