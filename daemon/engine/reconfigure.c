/* Applying the options that can change: at the start, and on a reload while requests go on. */
#include "daemon/engine/sizing.h"
#include "daemon/engine/state.h"
#include "protocol/base/log.h"

#include <assert.h>

struct reconfiguration {
    struct job job;
    struct engine_options options;
    struct tier_resize resize;
    void (*done)(void *context, const embc_error *);
    void *context;
};

static embc_status choose_sizes(const struct engine *engine, const struct engine_options *options,
                                struct tier_resize *resize, embc_error *error) {
    resize->bytes[TIER_HOST] = options->host_bytes;
    return cache_bytes_for(options, engine->backend, &resize->bytes[TIER_DEVICE], error);
}

static void apply_limits(struct engine *engine, const struct engine_options *options,
                         const struct tier_resize *sizes) {
    storage_set_limits(engine->storage, (struct storage_limits){options->model_limit_bytes,
                                                                sizes->bytes[TIER_DEVICE] +
                                                                    sizes->bytes[TIER_HOST]});
    engine->budget.limit = options->request_bytes;
    engine->backend->request_limit = options->request_bytes;
    engine->commit_interval_ms = options->commit_interval_ms;
    engine->slow_request_ms = options->slow_request_ms;
    budget_free_idle(&engine->budget);
    warn_of_tight_memory(options, engine->backend);
}

embc_status engine_configure(struct engine *engine, const struct engine_options *options,
                             embc_error *error) {
    struct tier_resize resize = {0};
    TRY(choose_sizes(engine, options, &resize, error));
    enum outcome outcome;
    embc_status status = tiering_resize(engine->tiering, &resize, &outcome, error);
    assert(outcome == OUTCOME_DONE || status != EMBC_OK); /* empty tiers have nothing to wait for */
    tiering_end_resize(engine->tiering, &resize);
    apply_limits(engine, options, &resize);
    return status;
}

static void warn_of_small_buffer(const struct reconfiguration *change) {
    uint64_t has = change->job.engine->write_buffer_bytes;
    uint64_t suits =
        storage_options_for(&change->options, change->resize.bytes[TIER_DEVICE]).write_buffer_bytes;
    if (suits > 2 * has)
        log_line(LEVEL_WARNING,
                 "storage.write_buffer_size stays at %s until a restart, which makes it %s",
                 size_text(has).text, size_text(suits).text);
}

static embc_status resize_tiers(struct job *job) {
    struct reconfiguration *change = (struct reconfiguration *)job;
    enum outcome outcome;
    TRY(tiering_resize(job->engine->tiering, &change->resize, &outcome, &job->error));
    if (outcome == OUTCOME_PAUSED)
        return job_yield(job, resize_tiers);
    if (outcome == OUTCOME_BLOCKED)
        return job_wait(job, "rows to leave the part of the cache that goes");
    warn_of_small_buffer(change);
    apply_limits(job->engine, &change->options, &change->resize);
    return job_finish(job);
}

static embc_status start(struct job *job) {
    struct reconfiguration *change = (struct reconfiguration *)job;
    TRY(choose_sizes(job->engine, &change->options, &change->resize, &job->error));
    return job_next(job, resize_tiers);
}

static void end(struct job *job) {
    struct reconfiguration *change = (struct reconfiguration *)job;
    tiering_end_resize(job->engine->tiering, &change->resize);
    change->done(change->context, job->status == EMBC_OK ? NULL : &job->error);
}

void engine_reconfigure(struct engine *engine, const struct engine_options *options,
                        void (*done)(void *context, const embc_error *), void *context) {
    static const struct job_kind kind = {"reload", start, 0, sizeof(struct reconfiguration), end};
    struct reconfiguration *change = (struct reconfiguration *)job_create(engine, &kind);
    if (!change) {
        done(context, &(embc_error){EMBC_NO_MEMORY, "out of memory for a reload"});
        return;
    }
    change->options = *options;
    change->done = done;
    change->context = context;
    job_begin(&change->job, NULL);
    engine_pump(engine);
}
