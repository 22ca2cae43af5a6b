/* The engine's life, and the pump that drives it. */
#include "daemon/engine/commit.h"
#include "daemon/engine/sizing.h"
#include "daemon/engine/state.h"
#include "daemon/model/live_bytes.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"

#include <stdlib.h>
#include <sys/random.h>

enum { TICK_MS = 250 };

static void stop_advance(struct engine *);

/* ---- The pump ---- */

static void check_invariants(const struct engine *engine) {
    (void)engine;
#ifdef EMBC_FAULTS
    embc_error error;
    if (tiering_check(engine->tiering, &error) != EMBC_OK) {
        log_line(LEVEL_ERROR, "%s", error.message);
        abort();
    }
#endif
}

void engine_pump(struct engine *engine) {
    engine->moved = true;
    if (engine->pumping || engine->stop.closing)
        return;
    engine->pumping = true;
    for (uint32_t round = 0; engine->moved; round++) {
        engine->progress += round > 0;
        engine->moved = false;
        tiering_advance(engine->tiering);
        jobs_advance(engine);
        engine->moved |= tiering_changed(engine->tiering);
        if (!engine->moved)
            prefetches_advance(engine);
        engine->moved |= tiering_changed(engine->tiering);
    }
    check_invariants(engine);
    engine->pumping = false;
    if (engine->stop.stopped)
        stop_advance(engine);
}

static void on_soon(uv_idle_t *soon) {
    struct engine *engine = CONTAINER_OF(soon, struct engine, soon);
    uv_idle_stop(soon);
    jobs_wake_yielded(engine);
    prefetches_wake(engine);
    engine_pump(engine);
}

void engine_pump_soon(struct engine *engine) {
    uv_idle_start(&engine->soon, on_soon);
}

static void wake(void *context) {
    struct engine *engine = context;
    uv_async_send(&engine->wake);
}

/* A model that is closing has no tables, and its store would take all its rows for dead. */
static void report_live_bytes(struct engine *engine) {
    enum { PAUSE_NS = 2 * 1000 * 1000 };
    uint64_t now_ns = monotonic_ns();
    if (now_ns - engine->live_bytes_ns < PAUSE_NS || engine->stop.closing)
        return;
    engine->live_bytes_ns = now_ns;
    const struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        if (served->model.store && !served->changing)
            model_report_live_bytes(&served->model);
    }
}

static void on_wake(uv_async_t *handle) {
    struct engine *engine = CONTAINER_OF(handle, struct engine, wake);
    report_live_bytes(engine);
    tiering_wake(engine->tiering);
    engine_pump(engine);
}

/* A model that is training does this before each step. This is for those that are not. */
static void write_back_early(struct engine *engine) {
    struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        if (served->model.rows.dirty_bytes && !served->changing && served_shares_cache(served)) {
            pool_begin_turn(engine->pool);
            tiering_write_back(engine->tiering, &served->model, 0);
        }
    }
}

static void on_tick(uv_timer_t *tick) {
    struct engine *engine = CONTAINER_OF(tick, struct engine, tick);
    uint64_t interval_ms = engine->commit_interval_ms;
    uv_timer_start(tick, on_tick, interval_ms ? min_u64(interval_ms, TICK_MS) : TICK_MS, 0);
    jobs_report_progress(engine);
    if (interval_ms && !engine->stop.stopped)
        commits_start_due(engine);
    write_back_early(engine);
    on_wake(&engine->wake);
}

struct engine_pulse engine_pulse(const struct engine *engine) {
    if (engine->stop.closing)
        return (struct engine_pulse){engine->progress, true};
    embc_error ignored;
    struct engine_pulse pulse = {engine->progress + served_progress(engine, NULL),
                                 !TAILQ_EMPTY(&engine->jobs) &&
                                     storage_health(engine->storage, &ignored) == EMBC_OK};
    const struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        pulse.progress += served_progress(engine, served);
    }
    return pulse;
}

bool engine_trouble(const struct engine *engine, embc_error *cause) {
    if (engine->stop.closing)
        return false;
    struct store_status worst = storage_worst_status(engine->storage);
    *cause = worst.cause;
    return worst.trouble != TROUBLE_NONE;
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
        tiering_destroy(engine->tiering);
        row_stagings_free(&engine->stagings, backend);
        backend->ops->destroy(backend);
    }
    while (!TAILQ_EMPTY(&engine->models))
        served_free(TAILQ_FIRST(&engine->models));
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
    const struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        if (served->model.store)
            store_close(served->model.store);
    }
}

static void after_closing(uv_work_t *thread, int cancelled) {
    (void)cancelled;
    destroy(CONTAINER_OF(thread, struct engine, stop.thread));
}

/* Requests that were under way end first, then the last commits are made. */
static void stop_advance(struct engine *engine) {
    if (!TAILQ_EMPTY(&engine->jobs) || tiering_is_busy(engine->tiering))
        return;
    struct served_model *served;
    if (!engine->stop.committing) {
        engine->stop.committing = true;
        TAILQ_FOREACH(served, &engine->models, link) {
            if (served->model.store && !served_is_committed(served))
                commit_start(served);
        }
        engine_pump_soon(engine);
        return;
    }
    TAILQ_FOREACH(served, &engine->models, link) {
        engine->stop.failed |= served->model.store && !served_is_committed(served);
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
    storage_options.live_bytes_of = catalog_live_bytes;
    storage_options.wake = wake;
    storage_options.wake_context = engine;
    struct storage *storage;
    TRY(storage_open(&storage_options, &storage, error));
    engine->storage = storage;
    engine->write_buffer_bytes = storage_options.write_buffer_bytes;

    uint32_t transfer_bytes = transfer_bytes_for(cache_bytes);
    TRY(tiering_create(&(struct tiering_options){engine->pool, backend, &engine->tables,
                                                 transfer_bytes, wake, engine},
                       &engine->tiering, error));
    TRY(row_stagings_init(&engine->stagings, backend, transfer_bytes, error));
    TRY(engine_configure(engine, options, error));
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
    TAILQ_INIT(&engine->connections);
    prefetches_init(&engine->prefetches);
    embc_status status = start(engine, options, error);
    if (status != EMBC_OK) {
        destroy(engine);
        return status;
    }
    uv_timer_start(&engine->tick, on_tick, 0, 0);
    *created = engine;
    return EMBC_OK;
}
