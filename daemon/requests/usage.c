/* USAGE: what each table, or each model, has of the cache. */
#include "daemon/engine/report.h"
#include "daemon/requests/requests.h"
#include "protocol/base/memory.h"

#include <stdio.h>
#include <stdlib.h>

static void add(struct job *job, const char *name, const uint64_t cache_bytes[TIER_COUNT],
                const struct row_counters *rows) {
    embc_usage_info *usage = &job->reply.usage.items[job->reply.usage.count++];
    snprintf(usage->name, sizeof usage->name, "%s", name);
    usage->cache_bytes = cache_bytes[TIER_DEVICE];
    usage->host_bytes = cache_bytes[TIER_HOST];
    usage->hits = rows->hits[TIER_DEVICE];
    usage->misses = rows->misses[TIER_DEVICE];
}

static void add_tables(struct job *job, const struct model *model) {
    for (uint32_t i = 0; i < model->table_count; i++) {
        struct table_report table = table_report(model->tables[i]);
        if (!model->tables[i]->dead)
            add(job, table.info.name, table.cache_bytes, &table.rows);
    }
}

static void add_models(struct job *job) {
    uint32_t uid = job->connection->caller.uid;
    const struct served_model *served;
    TAILQ_FOREACH(served, &job->engine->models, link) {
        if (!served->model.store || (served->owner_uid != uid && !is_privileged(uid)))
            continue;
        struct model_report model = model_report(served);
        add(job, model.name, model.cache_bytes, &model.statistics.rows);
    }
}

static embc_status give_usage(struct job *job) {
    uint32_t most = job->served ? job->served->model.table_count : job->engine->open_models;
    job->reply.usage.items = memory_new(most, sizeof *job->reply.usage.items);
    if (!job->reply.usage.items)
        return FAIL_NO_MEMORY(&job->error, "the list of what uses the cache");
    if (job->served)
        add_tables(job, &job->served->model);
    else
        add_models(job);
    return job_finish(job);
}

static void end_usage(struct job *job) {
    free(job->reply.usage.items);
}

const struct job_kind usage_request = {
    .name = "usage", .start = give_usage, .flags = JOB_NO_MODEL, .end = end_usage};
