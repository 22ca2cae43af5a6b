/* All memory that the new sizes need is taken first, so that a failure changes nothing. Then the
 * pages that go are emptied, at the head of the queue for room: requests that miss wait meanwhile,
 * and the others go on. */
#include "daemon/engine/resize.h"

#include "daemon/cache/pages.h"
#include "daemon/engine/sizing.h"
#include "daemon/engine/state.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"

struct tier_shape {
    uint64_t bytes;
    uint32_t page_bytes;
    uint32_t page_count;
};

struct sizes {
    struct engine_options options;
    struct tier_shape shapes[TIER_COUNT];
    struct advisor *advisor; /* for a first tier of another size; else NULL */
};

static uint64_t extent_of(const struct cache *cache) {
    return (uint64_t)cache->page_count * cache->page_bytes;
}

static embc_status set_memory(struct engine *engine, enum tier tier, uint64_t bytes,
                              embc_error *error) {
    if (bytes == engine->tier_memory_bytes[tier])
        return EMBC_OK;
    if (tier == TIER_DEVICE) {
        TRY(engine->backend->ops->resize(engine->backend, bytes, error));
    } else {
        char *rows = memory_remap(engine->host_rows, engine->tier_memory_bytes[tier], bytes);
        if (!rows)
            return FAIL(error, EMBC_NO_MEMORY, "out of memory for a cache.host_size of %s",
                        size_text(bytes).text);
        engine->host_rows = rows;
    }
    engine->tier_memory_bytes[tier] = bytes;
    return EMBC_OK;
}

static embc_status reserve(struct engine *engine, struct sizes *sizes, embc_error *error) {
    sizes->shapes[TIER_HOST].bytes = sizes->options.host_bytes;
    TRY(cache_bytes_for(&sizes->options, engine->backend, &sizes->shapes[TIER_DEVICE].bytes,
                        error));
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        struct cache *cache = &engine->tiers[tier];
        struct tier_shape *shape = &sizes->shapes[tier];
        shape->page_bytes = page_bytes_after_resize(cache, shape->bytes);
        uint64_t page_count = shape->bytes / shape->page_bytes;
        TRY(set_memory(engine, tier, max_u64(extent_of(cache), page_count * shape->page_bytes),
                       error));
        shape->page_count = (uint32_t)page_count;
        if (!pages_reserve(cache, shape->page_count))
            return FAIL_NO_MEMORY(error, "the cache's pages");
    }
    uint64_t cache_bytes = sizes->shapes[TIER_DEVICE].bytes;
    if (cache_bytes != engine->counters.tiers[TIER_DEVICE].size_bytes &&
        !(sizes->advisor = advisor_create(cache_bytes)))
        return FAIL_NO_MEMORY(error, "the advisor");
    return EMBC_OK;
}

static void apply(struct engine *engine, struct sizes *sizes) {
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        const struct tier_shape *shape = &sizes->shapes[tier];
        pages_resize(&engine->tiers[tier], shape->page_bytes, shape->page_count);
        engine->counters.tiers[tier].size_bytes = shape->bytes;
    }
    if (sizes->advisor) {
        advisor_destroy(engine->advisor);
        engine->advisor = sizes->advisor;
        sizes->advisor = NULL;
    }
    engine->budget.limit = sizes->options.request_bytes;
    engine->backend->request_limit = sizes->options.request_bytes;
    engine->commit_interval_ms = sizes->options.commit_interval_ms;
    budget_free_idle(&engine->budget);
}

/* Gives back what the sizes in force, old or new, do not need. */
static void trim(struct engine *engine, struct sizes *sizes) {
    embc_error error;
    advisor_destroy(sizes->advisor);
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        if (set_memory(engine, tier, extent_of(&engine->tiers[tier]), &error) != EMBC_OK)
            log_line(LEVEL_WARNING, "cannot give memory back: %s", error.message);
}

embc_status resize_at_start(struct engine *engine, const struct engine_options *options,
                            embc_error *error) {
    struct sizes sizes = {.options = *options};
    TRY(reserve(engine, &sizes, error));
    apply(engine, &sizes);
    return EMBC_OK;
}

struct resize {
    struct job job;
    struct sizes sizes;
    struct room_turn turn;
    void (*done)(void *context, const embc_error *);
    void *context;
};

static enum room vacate(struct engine *engine, enum tier tier, const struct tier_shape *shape) {
    struct cache *cache = &engine->tiers[tier];
    struct evictor evictor = evictor_for(engine, tier, false);
    /* First, and never afterwards: what it delivers takes free pages of the RAM tier. */
    outflow_advance(engine);
    enum room room = evict_pages_from(
        cache, shape->page_bytes == cache->page_bytes ? shape->page_count : 0, &evictor);
    outflow_flush(engine);
    return room;
}

static void warn_of_small_buffer(const struct engine *engine, const struct sizes *sizes) {
    uint64_t has = engine->counters.write_buffer_limit_bytes;
    uint64_t suits =
        storage_options_for(&sizes->options, sizes->shapes[TIER_DEVICE].bytes).write_buffer_bytes;
    if (suits > 2 * has)
        log_line(LEVEL_WARNING,
                 "storage.write_buffer_size stays at %s until a restart, which makes it %s",
                 size_text(has).text, size_text(suits).text);
}

static embc_status empty_pages(struct job *job) {
    struct resize *resize = (struct resize *)job;
    struct engine *engine = job->engine;
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        enum room room = vacate(engine, tier, &resize->sizes.shapes[tier]);
        if (room != ROOM_MADE)
            return room == ROOM_LATER ? storage_health(engine->storage, &job->error) : EMBC_OK;
    }
    warn_of_small_buffer(engine, &resize->sizes);
    apply(engine, &resize->sizes);
    return job_finish(job);
}

static embc_status start(struct job *job) {
    struct resize *resize = (struct resize *)job;
    if (!room_take_turn(job->engine, &resize->turn))
        return EMBC_OK;
    TRY(reserve(job->engine, &resize->sizes, &job->error));
    return job_next(job, empty_pages);
}

static void end(struct job *job) {
    struct resize *resize = (struct resize *)job;
    trim(job->engine, &resize->sizes);
    room_end_turn(job->engine, &resize->turn);
    resize->done(resize->context, job->status == EMBC_OK ? NULL : &job->error);
}

void engine_reconfigure(struct engine *engine, const struct engine_options *options,
                        void (*done)(void *context, const embc_error *), void *context) {
    static const struct job_kind kind = {start, 0, sizeof(struct resize), end};
    struct resize *resize = (struct resize *)job_create(engine, &kind);
    if (!resize) {
        done(context, &(embc_error){EMBC_NO_MEMORY, "out of memory for a reload"});
        return;
    }
    resize->sizes.options = *options;
    resize->done = done;
    resize->context = context;
    job_begin(&resize->job, NULL);
    engine_pump(engine);
}
