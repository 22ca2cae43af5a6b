/* STATS and ADVISE. docs/operations.md says what each stat means. */
#include "daemon/cache/advisor.h"
#include "daemon/engine/report.h"
#include "daemon/requests/requests.h"

#include <assert.h>
#include <stdio.h>

enum { MOST_STATS = 96 };

struct stats {
    struct job job;
    embc_stat items[MOST_STATS];
};

static embc_stat *add(struct job *job, const char *prefix, const char *name, embc_stat_kind kind) {
    assert(job->reply.stats.count < MOST_STATS);
    embc_stat *stat = &job->reply.stats.items[job->reply.stats.count++];
    snprintf(stat->name, sizeof stat->name, "%s%s", prefix, name);
    stat->kind = kind;
    return stat;
}

static void add_count(struct job *job, const char *name, uint64_t count) {
    add(job, "", name, EMBC_COUNT)->count = count;
}

static void add_seconds(struct job *job, const char *name, uint64_t ns) {
    add(job, name, "_seconds", EMBC_REAL)->real = (double)ns / 1e9;
}

static void add_rows(struct job *job, const struct row_counters *rows, uint64_t rows_read,
                     uint64_t rows_written) {
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        const char *prefix = tier == TIER_HOST ? "host_" : "";
        add(job, prefix, "hits", EMBC_COUNT)->count = rows->hits[tier];
        add(job, prefix, "misses", EMBC_COUNT)->count = rows->misses[tier];
        add(job, prefix, "evictions", EMBC_COUNT)->count = rows->evictions[tier];
    }
    add_count(job, "rows_read", rows_read);
    add_count(job, "rows_written", rows_written);
    add_count(job, "rows_admitted", rows->fates[FATE_ADMITTED]);
    add_count(job, "rows_expired", rows->fates[FATE_EXPIRED]);
    add_count(job, "rows_deleted", rows->fates[FATE_DELETED]);
}

static void add_trouble(struct job *job, const char *name, const struct store_status *store) {
    embc_stat *stat = add(job, "", name, EMBC_TEXT);
    snprintf(stat->text, sizeof stat->text, "%.*s", (int)sizeof stat->text - 1,
             store->trouble ? store->cause.message : "");
}

static void add_store(struct job *job, const struct store_status *store) {
    add_count(job, "disk_bytes", store->disk_bytes);
    add_count(job, "live_bytes", store->live_bytes);
    add_count(job, "sst_files", store->files);
    add_count(job, "pending_compaction_bytes", store->pending_compaction_bytes);
    add_count(job, "failed_compactions", store->failed_compactions);
    add_trouble(job, "trouble", store);
}

static void add_model(struct job *job, const struct model_report *model) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t age_ns = (int64_t)now.tv_sec * 1000000000 + now.tv_nsec - model->committed_unix_ns;
    add_rows(job, &model->statistics.rows, model->statistics.rows_read,
             model->statistics.rows_written);
    add_count(job, "connections", model->connections);
    add_count(job, "step_count", model->step_count);
    add_count(job, "steps", model->statistics.steps);
    add_count(job, "lookups", model->statistics.lookups);
    add_count(job, "prefetches", model->statistics.prefetches);
    add_count(job, "prefetched_rows", model->statistics.prefetched_rows);
    add_count(job, "plans_reused", model->statistics.plans_reused);
    add_count(job, "tickets", model->tickets);
    add_count(job, "model_cache_bytes", model->cache_bytes[TIER_DEVICE]);
    add_count(job, "model_host_bytes", model->cache_bytes[TIER_HOST]);
    add_count(job, "dirty_rows", model->dirty_rows);
    add_count(job, "waiting_keys", model->waiting_keys);
    add_count(job, "commits", model->statistics.commits);
    add_count(job, "failed_commits", model->statistics.failed_commits);
    add_count(job, "committed_step_count", model->committed_step_count);
    add_store(job, &model->store);
    add_seconds(job, "commit_age", age_ns > 0 ? (uint64_t)age_ns : 0);
    for (enum stage stage = 0; stage < STAGE_COUNT; stage++)
        add_seconds(job, stage_names[stage], model->statistics.stage_ns[stage]);
}

static void add_all_models(struct job *job, const struct engine_report *engine) {
    add_rows(job, &engine->statistics.rows, engine->statistics.rows_read,
             engine->statistics.rows_written);
    add_count(job, "connections", engine->connections);
    add_count(job, "models", engine->models);
    add_count(job, "requests", engine->statistics.requests);
    add_count(job, "refusals", engine->statistics.refusals);
    for (enum stage stage = 0; stage < STAGE_COUNT; stage++)
        add_seconds(job, stage_names[stage], engine->statistics.stages[stage].total_ns);
}

static void add_shared(struct job *job, const struct engine_report *engine) {
    embc_stat *device = add(job, "", "device", EMBC_TEXT);
    snprintf(device->text, sizeof device->text, "%s", engine->device);
    add_count(job, "threads", engine->threads);
    add_seconds(job, "uptime", engine->uptime_ns);
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        const char *prefix = tier == TIER_HOST ? "host_" : "cache_";
        add(job, prefix, "bytes", EMBC_COUNT)->count = engine->tiers[tier].size_bytes;
        add(job, prefix, "used_bytes", EMBC_COUNT)->count = engine->tiers[tier].used_bytes;
        add(job, prefix, "rows", EMBC_COUNT)->count = engine->tiers[tier].rows;
    }
    add_count(job, "request_bytes", engine->request_bytes);
    add_count(job, "request_limit_bytes", engine->request_limit_bytes);
    add_count(job, "write_buffer_bytes", engine->storage.buffered_bytes);
    add_count(job, "write_buffer_limit_bytes", engine->write_buffer_limit_bytes);
    add_seconds(job, "back_pressure", engine->back_pressure_ns);
    add_count(job, "index_bytes", engine->storage.index_bytes);
    add_count(job, "disk_read_bytes", engine->storage.disk_read_bytes);
    add_count(job, "disk_written_bytes", engine->storage.disk_written_bytes);
    add_count(job, "ring_reads", engine->storage.ring_reads);
    add_count(job, "ring_writes", engine->storage.ring_writes);
    add_count(job, "io_uring", engine->storage.io_uring);
    add_count(job, "direct_io", engine->storage.direct_io);
    add_count(job, "storage_failing", engine->storage_failing);
    add_trouble(job, "storage_trouble", &engine->worst_store);
    add_count(job, "disk_free_bytes", engine->storage.disk_free_bytes);
}

static embc_status give_stats(struct job *job) {
    struct engine_report engine = engine_report(job->engine);
    job->reply.stats.items = ((struct stats *)job)->items;
    if (job->served) {
        struct model_report model = model_report(job->served);
        add_model(job, &model);
    } else {
        add_all_models(job, &engine);
    }
    add_shared(job, &engine);
    return job_finish(job);
}

const struct job_kind stats_request = {"stats", give_stats, JOB_NO_MODEL, sizeof(struct stats),
                                       NULL};

struct advice {
    struct job job;
    embc_advice points[ADVISOR_POINTS];
};

static embc_status advise(struct job *job) {
    job->reply.advice.items = ((struct advice *)job)->points;
    job->reply.advice.count =
        tiering_advice(job->engine->tiering, job->reply.advice.items, ADVISOR_POINTS);
    return job_finish(job);
}

const struct job_kind advise_request = {"advise", advise, JOB_NO_MODEL, sizeof(struct advice),
                                        NULL};
