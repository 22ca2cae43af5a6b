/* The engine's life, and the pump that drives it. */
#include "daemon/engine/requests/requests.h"
#include "daemon/engine/resize.h"
#include "daemon/engine/sizing.h"
#include "daemon/engine/state.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"

#include <stdlib.h>
#include <sys/random.h>

enum { TICK_MS = 250 };

static void stop_advance(struct engine *);

/* ---- The pump ---- */

void engine_pump(struct engine *engine) {
    engine->moved = true;
    if (engine->pumping || engine->stop.closing)
        return;
    engine->pumping = true;
    for (uint32_t round = 0; engine->moved; round++) {
        engine->progress += round > 0;
        engine->moved = false;
        outflow_advance(engine);
        inflow_advance(engine);
        jobs_advance(engine);
        if (!engine->moved)
            prefetches_advance(engine);
    }
    engine->pumping = false;
    if (engine->stop.stopped)
        stop_advance(engine);
}

static void on_soon(uv_idle_t *soon) {
    struct engine *engine = CONTAINER_OF(soon, struct engine, soon);
    uv_idle_stop(soon);
    jobs_wake_yielded(engine);
    engine_pump(engine);
}

void engine_pump_soon(struct engine *engine) {
    uv_idle_start(&engine->soon, on_soon);
}

static void wake(void *context) {
    struct engine *engine = context;
    uv_async_send(&engine->wake);
}

static void on_wake(uv_async_t *handle) {
    struct engine *engine = CONTAINER_OF(handle, struct engine, wake);
    outflow_unblock(engine);
    engine_pump(engine);
}

static void report_progress(struct engine *engine) {
    struct job *job;
    TAILQ_FOREACH(job, &engine->jobs, link) {
        if (!job->connection || !(job->kind->flags & JOB_LONG))
            continue;
        uint64_t progress = progress_of(engine, job->model);
        if (progress != job->reported_progress)
            connection_report_progress(job);
        job->reported_progress = progress;
    }
}

static void on_tick(uv_timer_t *tick) {
    struct engine *engine = CONTAINER_OF(tick, struct engine, tick);
    uint64_t interval_ms = engine->commit_interval_ms;
    uv_timer_start(tick, on_tick, interval_ms ? min_u64(interval_ms, TICK_MS) : TICK_MS, 0);
    report_progress(engine);
    if (interval_ms && !engine->stop.stopped)
        commits_start_due(engine);
    on_wake(&engine->wake);
}

struct engine_pulse engine_pulse(const struct engine *constant) {
    struct engine *engine = (struct engine *)constant;
    if (engine->stop.closing)
        return (struct engine_pulse){engine->progress, true};
    embc_error ignored;
    struct engine_pulse pulse = {engine->progress + progress_of(engine, NULL),
                                 !TAILQ_EMPTY(&engine->jobs) &&
                                     storage_health(engine->storage, &ignored) == EMBC_OK};
    const struct model *model;
    TAILQ_FOREACH(model, &engine->models, link) {
        pulse.progress += progress_of(engine, model);
    }
    return pulse;
}

/* ---- Stopping ---- */

static void on_handle_closed(uv_handle_t *handle) {
    struct engine *engine = handle->data;
    if (--engine->stop.open_handles)
        return;
    if (engine->stop.stopped)
        engine->stop.stopped(engine->stop.context, !engine->stop.failed);
    free(engine);
}

/* Also for an engine that is made only in part. Nothing can wake it once its handles close. */
static void destroy(struct engine *engine) {
    struct backend *backend = engine->backend;
    if (engine->storage)
        storage_close(engine->storage);
    if (backend) {
        backend->ops->wait(backend, backend->ops->fence(backend));
        outflow_free(engine);
        inflow_free(engine);
        row_stagings_free(engine);
        backend->ops->destroy(backend);
    }
    while (!TAILQ_EMPTY(&engine->models))
        model_free(TAILQ_FIRST(&engine->models));
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        cache_free(&engine->tiers[tier]);
    memory_unmap(engine->host_rows, engine->tier_memory_bytes[TIER_HOST]);
    advisor_destroy(engine->advisor);
    budget_free_idle(&engine->budget);
    free(engine->tables.tables);
    pool_destroy(engine->pool);

    uv_handle_t *handles[] = {(uv_handle_t *)&engine->wake, (uv_handle_t *)&engine->soon,
                              (uv_handle_t *)&engine->tick};
    engine->stop.closing = true;
    engine->stop.open_handles = COUNT_OF(handles);
    for (size_t i = 0; i < COUNT_OF(handles); i++) {
        handles[i]->data = engine;
        uv_close(handles[i], on_handle_closed);
    }
}

static void close_stores(uv_work_t *thread) {
    struct engine *engine = CONTAINER_OF(thread, struct engine, stop.thread);
    const struct model *model;
    TAILQ_FOREACH(model, &engine->models, link) {
        if (model->store)
            store_close(model->store);
    }
}

static void after_closing(uv_work_t *thread, int cancelled) {
    (void)cancelled;
    destroy(CONTAINER_OF(thread, struct engine, stop.thread));
}

/* Requests that were under way end first, then the last commits are made. */
static void stop_advance(struct engine *engine) {
    if (!TAILQ_EMPTY(&engine->jobs) || engine->inflow.loading)
        return;
    struct model *model;
    if (!engine->stop.committing) {
        engine->stop.committing = true;
        TAILQ_FOREACH(model, &engine->models, link) {
            if (model->store && !model_is_committed(model))
                commit_start(model);
        }
        engine_pump_soon(engine);
        return;
    }
    TAILQ_FOREACH(model, &engine->models, link) {
        engine->stop.failed |= model->store && !model_is_committed(model);
    }
    engine->stop.closing = true;
    uv_timer_stop(&engine->tick);
    uv_queue_work(engine->loop, &engine->stop.thread, close_stores, after_closing);
}

void engine_stop(struct engine *engine, void (*stopped)(void *context, bool committed),
                 void *context) {
    engine->stop.stopped = stopped;
    engine->stop.context = context;
    engine_pump(engine);
}

/* ---- Starting ---- */

static embc_status start(struct engine *engine, const struct engine_options *options,
                         embc_error *error) {
    TRY(pool_create(options->threads, &engine->pool, error));
    engine->planner.pool = engine->pool;
    if (getrandom(&engine->planner.seed, sizeof engine->planner.seed, GRND_NONBLOCK) < 0)
        engine->planner.seed = engine->started_ns;
    struct backend *backend;
    TRY(choose_backend(options, &(struct backend_options){engine->pool, wake, engine}, true,
                       &backend, error));
    engine->backend = backend;
    uint64_t cache_bytes;
    TRY(cache_bytes_for(options, backend, &cache_bytes, error));

    struct storage_options storage_options = storage_options_for(options, cache_bytes);
    storage_options.wake = wake;
    storage_options.wake_context = engine;
    struct storage *storage;
    TRY(storage_open(&storage_options, &storage, error));
    engine->storage = storage;
    engine->counters.write_buffer_limit_bytes = storage_options.write_buffer_bytes;

    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        TRY(cache_init(&engine->tiers[tier], &engine->policy, &engine->names, error));
    engine->transfer_bytes = transfer_bytes_for(cache_bytes);
    TRY(outflow_init(engine, error));
    TRY(inflow_init(engine, error));
    TRY(row_stagings_init(engine, error));
    TRY(resize_at_start(engine, options, error));
    log_line(LEVEL_INFO, "the cache has %s on %s, with %u threads", size_text(cache_bytes).text,
             backend->name, pool_threads(engine->pool));
    return EMBC_OK;
}

embc_status engine_create(uv_loop_t *loop, const struct engine_options *options,
                          struct engine **created, embc_error *error) {
    struct engine *engine = memory_new(1, sizeof *engine);
    if (!engine || uv_async_init(loop, &engine->wake, on_wake) != 0) {
        free(engine);
        return FAIL_NO_MEMORY(error, "the engine");
    }
    uv_idle_init(loop, &engine->soon);
    uv_timer_init(loop, &engine->tick);
    engine->loop = loop;
    engine->started_ns = monotonic_ns();
    engine->budget = (struct budget){.shed = prefetch_shed, .shed_context = engine};
    TAILQ_INIT(&engine->jobs);
    TAILQ_INIT(&engine->models);
    TAILQ_INIT(&engine->claims.queue);
    TAILQ_INIT(&engine->prefetches);
    TAILQ_INIT(&engine->all_prefetches);
    policy_init(&engine->policy);
    embc_status status = start(engine, options, error);
    if (status != EMBC_OK) {
        destroy(engine);
        return status;
    }
    uv_timer_start(&engine->tick, on_tick, 0, 0);
    *created = engine;
    return EMBC_OK;
}
