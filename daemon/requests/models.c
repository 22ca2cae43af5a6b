/* Requests that open, list, restore and drop models. */
#include "daemon/engine/commit.h"
#include "daemon/requests/forks.h"
#include "daemon/requests/requests.h"
#include "protocol/base/fault.h"
#include "protocol/base/log.h"
#include "protocol/base/version.h"
#include "protocol/limits.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Making way at the limit of open models ---- */

/* Commits an idle model, or closes it if it is committed. NULL if there is none. */
static struct served_model *retire_idle_model(struct engine *engine,
                                              const struct served_model *except) {
    struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        if (served_is_idle(served) && !served->has_own_job && served != except)
            break;
    }
    if (served && served_is_committed(served))
        served_start_closing(served);
    else if (served)
        commit_start(served);
    return served;
}

/* ---- HELLO and CREATE_MODEL ---- */

struct hello {
    struct snapshot_opening opening;
    struct served_model *leaving; /* the idle model that it waits for; it holds a reference */
    uint32_t attempts;
    uint32_t uid; /* for whom the model is opened */
    bool create;
    job_phase *reached; /* where it goes on once the model is open */
};

static embc_status greet(struct job *job) {
    const struct backend *backend = job->engine->backend;
    struct reply *reply = &job->reply;
    reply->hello.version = job->request.hello.version;
    snprintf(reply->hello.release, sizeof reply->hello.release, "%s", EMBC_RELEASE);
    snprintf(reply->hello.device, sizeof reply->hello.device, "%s", backend->name);
    reply->hello.device_buffers = backend->device_buffers;
    memcpy(reply->hello.gpu_uuid, backend->gpu_uuid, sizeof reply->hello.gpu_uuid);
    reply->hello.request_bytes = job->engine->budget.limit;
    job->connection->version = job->request.hello.version;
    return job_finish(job);
}

static embc_status join(struct job *job) {
    connection_join(job->connection, job->served);
    return greet(job);
}

static embc_status admit_user(struct job *job) {
    uint32_t uid = job->connection->caller.uid;
    if (uid != job->served->owner_uid && !is_privileged(uid))
        return FAIL(&job->error, EMBC_DENIED, "model \"%s\" belongs to uid %u, and you are uid %u",
                    job->served->model.name, job->served->owner_uid, uid);
    return job->request.hello.snapshot[0] ? snapshot_open(job, join) : join(job);
}

static void forget_leaving(struct hello *hello) {
    if (hello->leaving)
        served_release(hello->leaving);
    hello->leaving = NULL;
}

static void end_hello(struct job *job) {
    forget_leaving((struct hello *)job);
    snapshot_opening_end((struct snapshot_opening *)job);
}

static embc_status open_model(struct job *job) {
    const struct hello *hello = (struct hello *)job;
    return served_open(job, hello->uid, hello->create, hello->reached);
}

static embc_status reach_model(struct job *job) {
    enum { MOST_ATTEMPTS = 8 };
    struct hello *hello = (struct hello *)job;
    struct engine *engine = job->engine;
    TRY(job_wanted(job));
    /* The damage may have been mended since. */
    if (job->served->damage.status != EMBC_OK && served_is_idle(job->served) &&
        served_take_turn(job))
        return served_close(job, open_model);
    bool is_open = job->served->model.store && !job->served->changing;
    uint32_t needed = !is_open + (job->request.hello.snapshot[0] != '\0');
    bool fits = engine->open_models + engine->opening_models + needed <= MAX_OPEN_MODELS;
    if (is_open && (fits || !needed))
        return hello->reached(job);
    if (!is_open && !served_turn_is_free(job))
        return served_await_turn(job);
    if (hello->leaving && hello->leaving->has_own_job)
        return job_wait(job, "an idle model to close, at the limit of open models");
    forget_leaving(hello);
    if (fits && served_take_turn(job))
        return open_model(job);
    if (hello->attempts++ == MOST_ATTEMPTS ||
        !(hello->leaving = retire_idle_model(engine, job->served)))
        return FAIL(&job->error, EMBC_LIMIT, "%d models are in use, which is the limit",
                    MAX_OPEN_MODELS);
    hello->leaving->references++;
    return job_next(job, reach_model);
}

static embc_status seek_model(struct job *job, uint32_t uid, bool create, job_phase *reached) {
    struct hello *hello = (struct hello *)job;
    hello->uid = uid;
    hello->create = create;
    hello->reached = reached;
    job->served = served_acquire(job->engine, job->request.hello.model);
    return job->served ? job_next(job, reach_model) : FAIL_NO_MEMORY(&job->error, "a model");
}

static embc_status start_hello(struct job *job) {
    if (!job->request.hello.model[0])
        return greet(job);
    bool create = job->request.hello.create && !job->request.hello.snapshot[0];
    return seek_model(job, job->connection->caller.uid, create, admit_user);
}

const struct job_kind hello_request = {"hello", start_hello, JOB_NO_MODEL | JOB_LONG,
                                       sizeof(struct hello), end_hello};

static embc_status check_owner(struct job *job) {
    if (job->served->owner_uid != job->request.hello.owner_uid)
        return FAIL(&job->error, EMBC_CONFLICT, "model \"%s\" exists, and belongs to uid %u",
                    job->served->model.name, job->served->owner_uid);
    return job_finish(job);
}

static embc_status start_creating(struct job *job) {
    uint32_t uid = job->connection->caller.uid, owner_uid = job->request.hello.owner_uid;
    if (job->served)
        return FAIL(&job->error, EMBC_INVALID, "creating a model needs a connection without one");
    if (uid != owner_uid && !is_privileged(uid))
        return FAIL(&job->error, EMBC_DENIED,
                    "only root and the daemon's user may create a model for another user");
    return seek_model(job, owner_uid, true, check_owner);
}

const struct job_kind create_model_request = {"create model", start_creating,
                                              JOB_NO_MODEL | JOB_AFTER_ALL | JOB_LONG,
                                              sizeof(struct hello), end_hello};

/* ---- LIST_MODELS ---- */

static embc_status list_in_storage(struct job *job) {
    return storage_list_models(job->engine->storage, &job->reply.models.items,
                               &job->reply.models.count, &job->error);
}

static embc_status show_own_models(struct job *job) {
    TRY(job->status);
    uint32_t uid = job->connection->caller.uid;
    embc_model_info *items = job->reply.models.items;
    uint32_t count = 0;
    for (uint32_t i = 0; i < job->reply.models.count; i++) {
        const struct served_model *served = served_find(job->engine, items[i].name);
        items[i].connections = served ? served_connection_count(served) : 0;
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

const struct job_kind list_models_request = {.name = "list models",
                                             .start = start_listing,
                                             .flags = JOB_NO_MODEL | JOB_AFTER_ALL | JOB_SALVAGES,
                                             .end = end_listing};

/* ---- RESTORE ---- */

static embc_status restored(struct job *job) {
    TRY(served_check_whole(job->served, &job->error));
    log_line(LEVEL_INFO, "restored model \"%s\" to snapshot \"%s\"", job->served->model.name,
             job->request.snapshot.name);
    job->reply.handle = job->served->model.step_count;
    return job_finish(job);
}

static embc_status reopen(struct job *job) {
    fault_point("restore_closed");
    return served_open(job, job->connection->caller.uid, false, restored);
}

static embc_status promote(struct job *job) {
    return store_promote_snapshot(job->served->model.store, job->request.snapshot.name,
                                  &job->error);
}

static embc_status promoted(struct job *job) {
    /* After a failure on the disk, either commit may be the newest: the next must not be skipped.
     */
    job->served->model.changes += job->status != EMBC_NOT_FOUND;
    TRY(job->status);
    fault_point("restore_promoted");
    connections_make_stale(job->served, job->connection, "restored by another connection");
    connection_forget(job->connection);
    return served_close(job, reopen);
}

static embc_status start_restore(struct job *job) {
    TRY(job_wanted(job));
    return served_take_turn(job) ? job_offload(job, promote, promoted) : served_await_turn(job);
}

static void end_restore(struct job *job) {
    if (job->served && job->served->turn == job && !job->served->model.store)
        connection_make_stale(job->connection, "restored, but could not be opened");
}

const struct job_kind restore_request = {.name = "restore",
                                         .start = start_restore,
                                         .flags = JOB_AFTER_ALL | JOB_LONG | JOB_SALVAGES,
                                         .end = end_restore};

/* ---- DROP_MODEL ---- */

static embc_status drop_in_storage(struct job *job) {
    TRY(storage_drop_model(job->engine->storage, job->served->model.name, &job->error));
    log_line(LEVEL_INFO, "dropped model \"%s\"", job->served->model.name);
    return EMBC_OK;
}

static embc_status drop_files(struct job *job) {
    job->served->model.statistics = (struct model_statistics){0};
    return job_offload(job, drop_in_storage, job_conclude);
}

static embc_status start_drop(struct job *job) {
    TRY(job_wanted(job));
    if (!served_take_turn(job))
        return served_await_turn(job);
    connections_make_stale(job->served, NULL, "dropped");
    return served_close(job, drop_files);
}

const struct job_kind drop_model_request = {
    .name = "drop model", .start = start_drop, .flags = JOB_AFTER_ALL | JOB_LONG | JOB_SALVAGES};
