#include "daemon/engine/counters.h"

#include "daemon/engine/state.h"

const char *const stage_names[STAGE_COUNT] = {
    [STAGE_PLAN] = "plan",     [STAGE_FIND] = "find",     [STAGE_ROOM] = "room",
    [STAGE_FILL] = "fill",     [STAGE_LOOKUP] = "lookup", [STAGE_UPDATE] = "update",
    [STAGE_COMMIT] = "commit",
};

uint64_t count_stage(struct model *model, enum stage stage, uint64_t began_ns) {
    uint64_t now_ns = monotonic_ns();
    uint64_t took_ns = now_ns - began_ns;
    struct latency *latency = &model->engine->counters.stages[stage];
    latency->count++;
    latency->total_ns += took_ns;
    latency->buckets[min_u64(log2_up(divide_up(took_ns, 1000)), LATENCY_BUCKETS - 1)]++;
    model->counters.stage_ns[stage] += took_ns;
    return now_ns;
}

void count_hits(struct table *table, enum tier tier, uint64_t hits, uint64_t misses) {
    struct row_counters *all[] = {&table->counters, &table->model->counters.rows,
                                  &table->model->engine->counters.rows};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        all[i]->hits[tier] += hits;
        all[i]->misses[tier] += misses;
    }
}

void count_eviction(struct table *table, enum tier tier) {
    table->counters.evictions[tier]++;
    table->model->counters.rows.evictions[tier]++;
    table->model->engine->counters.rows.evictions[tier]++;
}

struct engine_counters engine_counters_now(struct engine *engine) {
    struct engine_counters counters = engine->counters;
    embc_error ignored;
    counters.device = engine->backend->name;
    counters.threads = pool_threads(engine->pool);
    counters.uptime_ns = monotonic_ns() - engine->started_ns;
    for (uint32_t tier = 0; tier < TIER_COUNT; tier++) {
        counters.tiers[tier].used_bytes = engine->tiers[tier].used_bytes;
        counters.tiers[tier].rows = engine->tiers[tier].row_count;
    }
    counters.request_bytes = engine->budget.used;
    counters.request_limit_bytes = engine->budget.limit;
    counters.storage_failing = storage_health(engine->storage, &ignored) != EMBC_OK;
    counters.storage = storage_stats(engine->storage);
    const struct model *model;
    TAILQ_FOREACH(model, &engine->models, link) {
        struct store_stats stats =
            model->store ? store_stats(model->store) : (struct store_stats){0};
        counters.rows_read += stats.rows_read;
        counters.rows_written += stats.rows_written;
    }
    return counters;
}

struct model_counters model_counters_now(const struct model *model) {
    struct model_counters counters = model->counters;
    struct store_stats stats = store_stats(model->store);
    counters.name = model->name;
    counters.step_count = model->step_count;
    counters.rows_read += stats.rows_read;
    counters.rows_written += stats.rows_written;
    counters.uncommitted = !model_is_committed(model);
    for (uint32_t mark = FIRST_MARK; mark < MARKS_TOGETHER; mark++)
        counters.dirty_rows += model->cut.dirty_rows[mark];
    return counters;
}

uint64_t progress_of(struct engine *engine, const struct model *model) {
    if (model && model->store)
        return model->progress + store_stats(model->store).progress;
    struct storage_stats stats = storage_stats(engine->storage);
    return stats.disk_read_bytes + stats.disk_written_bytes;
}

void engine_visit_counters(struct engine *engine, const struct counters_visitor *visitor,
                           void *context) {
    struct engine_counters counters = engine_counters_now(engine);
    visitor->engine(context, &counters);
    const struct model *model;
    TAILQ_FOREACH(model, &engine->models, link) {
        if (!model->store || model->damage.status != EMBC_OK)
            continue;
        struct model_counters of_model = model_counters_now(model);
        visitor->model(context, &of_model);
        for (uint32_t i = 0; i < model->table_count; i++)
            visitor->table(context, model->name, &model->tables[i]->record.info,
                           &model->tables[i]->counters);
    }
}
