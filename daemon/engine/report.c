#include "daemon/engine/report.h"

#include "daemon/engine/state.h"

struct engine_report engine_report(const struct engine *engine) {
    struct engine_report report = {
        .statistics = engine->statistics,
        .device = engine->backend->name,
        .threads = pool_threads(engine->pool),
        .connections = engine->connection_count,
        .models = engine->open_models,
        .uptime_ns = monotonic_ns() - engine->started_ns,
        .request_bytes = engine->budget.used,
        .request_limit_bytes = engine->budget.limit,
        .write_buffer_limit_bytes = engine->write_buffer_bytes,
        .back_pressure_ns = tiering_back_pressure_ns(engine->tiering),
        .worst_store = storage_worst_status(engine->storage),
        .storage = storage_stats(engine->storage),
    };
    report.storage_failing = report.worst_store.trouble == TROUBLE_DISK;
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        report.tiers[tier] = tiering_usage(engine->tiering, tier);
    const struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        if (!served->model.store)
            continue;
        struct store_stats stats = store_stats(served->model.store);
        report.statistics.rows_read += stats.rows_read;
        report.statistics.rows_written += stats.rows_written;
    }
    return report;
}

static uint64_t cached_bytes(const struct table *table, enum tier tier) {
    return table->cached_rows[tier] * table->layout.slot_bytes;
}

struct table_report table_report(const struct table *table) {
    struct table_report report = {.info = table->record.info, .rows = table->counters};
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        report.cache_bytes[tier] = cached_bytes(table, tier);
    return report;
}

struct model_report model_report(const struct served_model *served) {
    const struct model *model = &served->model;
    struct model_report report = {
        .statistics = model->statistics,
        .name = model->name,
        .step_count = model->step_count,
        .committed_step_count = served->committed_step_count,
        .committed_unix_ns = served->committed_unix_ns,
        .store = store_status(model->store),
        .uncommitted = !served_is_committed(served),
    };
    struct store_stats stats = store_stats(model->store);
    report.statistics.rows_read += stats.rows_read;
    report.statistics.rows_written += stats.rows_written;
    for (uint32_t mark = FIRST_MARK; mark < MARK_END; mark++)
        report.dirty_rows += model->rows.dirty_counts[mark];
    for (uint32_t i = 0; i < model->table_count; i++) {
        report.waiting_keys += model->tables[i]->record.info.waiting;
        for (enum tier tier = 0; tier < TIER_COUNT; tier++)
            report.cache_bytes[tier] += cached_bytes(model->tables[i], tier);
    }
    const struct connection *connection;
    TAILQ_FOREACH(connection, &served->connections, link) {
        report.connections++;
        report.tickets += connection->tickets.count;
    }
    return report;
}

void engine_visit_reports(const struct engine *engine, const struct report_visitor *visitor,
                          void *context) {
    struct engine_report of_engine = engine_report(engine);
    visitor->engine(context, &of_engine);
    const struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        const struct model *model = &served->model;
        if (!model->store || served->damage.status != EMBC_OK || served->snapshot[0])
            continue;
        struct model_report of_model = model_report(served);
        visitor->model(context, &of_model);
        for (uint32_t i = 0; i < model->table_count; i++) {
            struct table_report of_table = table_report(model->tables[i]);
            visitor->table(context, model->name, &of_table);
        }
    }
}
