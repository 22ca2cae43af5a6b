#include "daemon/metrics/exposition.h"

#include "protocol/base/util.h"
#include "protocol/base/version.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The struct that a family's value lies in. */
enum source { OF_ENGINE, OF_MODEL, OF_TABLE };

enum field_type { FLAG, U32, U64, NANOSECONDS, AGE /* of a Unix time in nanoseconds */ };

/* A name that ends in _total is a counter, and any other is a gauge. */
struct family {
    const char *name;
    enum source source;
    size_t offset;
    enum field_type type;
    size_t tier_stride; /* from the first tier's value to the next; 0 if there is one value */
    const char *help;
};

#define ENGINE(member) OF_ENGINE, offsetof(struct engine_report, member)
#define MODEL(member) OF_MODEL, offsetof(struct model_report, member)
#define TABLE(member) OF_TABLE, offsetof(struct table_report, member)
#define TIER_BYTES sizeof(((struct engine_report *)NULL)->tiers[0])

static const struct family families[] = {
    {"uptime_seconds", ENGINE(uptime_ns), NANOSECONDS, 0, "Time since the daemon started."},
    {"threads", ENGINE(threads), U32, 0, "Threads that plan and compute."},
    {"connections", ENGINE(connections), U32, 0, "Open connections."},
    {"models", ENGINE(models), U32, 0, "Open models."},
    {"requests_total", ENGINE(statistics.requests), U64, 0, "Requests received."},
    {"refusals_total", ENGINE(statistics.refusals), U64, 0, "Requests answered with an error."},
    {"request_memory_bytes", ENGINE(request_bytes), U64, 0, "Held by buffers, plans and tickets."},
    {"request_memory_limit_bytes", ENGINE(request_limit_bytes), U64, 0, "server.request_memory."},
    {"cache_size_bytes", ENGINE(tiers[0].size_bytes), U64, TIER_BYTES, "The size of a tier."},
    {"cache_used_bytes", ENGINE(tiers[0].used_bytes), U64, TIER_BYTES, "Taken by rows."},
    {"cache_rows", ENGINE(tiers[0].rows), U64, TIER_BYTES, "Rows in a tier."},
    {"cache_hits_total", ENGINE(statistics.rows.hits), U64, 8, "Distinct rows found in a tier."},
    {"cache_misses_total", ENGINE(statistics.rows.misses), U64, 8,
     "Distinct rows not found in a tier."},
    {"cache_evictions_total", ENGINE(statistics.rows.evictions), U64, 8,
     "Rows evicted from a tier."},
    {"write_buffer_bytes", ENGINE(storage.buffered_bytes), U64, 0, "Rows on their way to disk."},
    {"write_buffer_limit_bytes", ENGINE(write_buffer_limit_bytes), U64, 0,
     "storage.write_buffer_size."},
    {"back_pressure_seconds_total", ENGINE(back_pressure_ns), NANOSECONDS, 0,
     "Time that rows waited for room in the write-back buffer."},
    {"disk_read_bytes_total", ENGINE(storage.disk_read_bytes), U64, 0, "Read from the store."},
    {"disk_written_bytes_total", ENGINE(storage.disk_written_bytes), U64, 0,
     "Written to the store, compaction included."},
    {"disk_free_bytes", ENGINE(storage.disk_free_bytes), U64, 0, "Free on the store's disk."},
    {"storage_index_bytes", ENGINE(storage.index_bytes), U64, 0,
     "Indexes of the rows on disk, in RAM."},
    {"storage_failing", ENGINE(storage_failing), FLAG, 0, "1 while the disk is full or failing."},
    {"storage_io_uring", ENGINE(storage.io_uring), FLAG, 0, "1 if io_uring is in use."},
    {"storage_direct_io", ENGINE(storage.direct_io), FLAG, 0, "1 if direct I/O is in use."},

    {"model_step", MODEL(step_count), U64, 0, "The model's step count."},
    {"model_committed_step", MODEL(committed_step_count), U64, 0, "That of its newest commit."},
    {"model_last_commit_age_seconds", MODEL(committed_unix_ns), AGE, 0,
     "Time since its newest commit."},
    {"model_uncommitted", MODEL(uncommitted), FLAG, 0, "1 if it has changed since."},
    {"model_cache_bytes", MODEL(cache_bytes), U64, 8, "Taken by its rows in a tier."},
    {"model_hits_total", MODEL(statistics.rows.hits), U64, 8, "Distinct rows found in a tier."},
    {"model_misses_total", MODEL(statistics.rows.misses), U64, 8,
     "Distinct rows not found in a tier."},
    {"model_dirty_rows", MODEL(dirty_rows), U64, 0, "Cached rows that are newer than on disk."},
    {"model_connections", MODEL(connections), U32, 0, "Open connections to the model."},
    {"model_tickets", MODEL(tickets), U32, 0, "Training lookups that wait for a step."},
    {"model_steps_total", MODEL(statistics.steps), U64, 0, "Steps applied."},
    {"model_lookups_total", MODEL(statistics.lookups), U64, 0, "Lookups served."},
    {"model_prefetches_total", MODEL(statistics.prefetches), U64, 0, "Prefetches received."},
    {"model_prefetched_rows_total", MODEL(statistics.prefetched_rows), U64, 0,
     "Rows fetched by prefetches."},
    {"model_plans_reused_total", MODEL(statistics.plans_reused), U64, 0,
     "Lookups that a prefetch planned."},
    {"model_commits_total", MODEL(statistics.commits), U64, 0, "Commits made."},
    {"model_failed_commits_total", MODEL(statistics.failed_commits), U64, 0,
     "Commits that failed."},
    {"model_rows_read_total", MODEL(statistics.rows_read), U64, 0, "Rows read from RocksDB."},
    {"model_rows_written_total", MODEL(statistics.rows_written), U64, 0,
     "Rows written to RocksDB."},
    {"model_disk_bytes", MODEL(store.disk_bytes), U64, 0, "Its SST files, with snapshots."},
    {"model_live_bytes", MODEL(store.live_bytes), U64, 0, "What its live rows take on disk."},
    {"model_sst_files", MODEL(store.files), U64, 0, "The count of its SST files."},
    {"model_pending_compaction_bytes", MODEL(store.pending_compaction_bytes), U64, 0,
     "Not yet merged into the bottommost level."},
    {"model_failed_compactions_total", MODEL(store.failed_compactions), U64, 0,
     "Compactions that failed."},
    {"model_space_short", MODEL(store.space_short), FLAG, 0, "1 while it is short of disk space."},
    {"model_compaction_failing", MODEL(store.compaction_failing), FLAG, 0,
     "1 while a compaction fails, or goes round a file."},
    {"model_writes_failing", MODEL(store.writes_failing), FLAG, 0,
     "1 while its rows cannot be written."},

    {"table_rows", TABLE(info.rows), U64, 0, "Rows that exist."},
    {"table_waiting_keys", TABLE(info.waiting), U64, 0, "Keys that wait to be admitted."},
    {"table_rows_admitted_total", TABLE(rows.fates[FATE_ADMITTED]), U64, 0,
     "Rows that came to exist."},
    {"table_rows_expired_total", TABLE(rows.fates[FATE_EXPIRED]), U64, 0,
     "Rows that expired, by ttl_steps or max_rows."},
    {"table_rows_deleted_total", TABLE(rows.fates[FATE_DELETED]), U64, 0,
     "Rows that were deleted."},
    {"table_step", TABLE(info.step), U64, 0, "The table's step count."},
    {"table_cache_bytes", TABLE(cache_bytes), U64, 8, "Taken by its rows in a tier."},
    {"table_hits_total", TABLE(rows.hits), U64, 8, "Distinct rows found in a tier."},
    {"table_misses_total", TABLE(rows.misses), U64, 8, "Distinct rows not found in a tier."},
    {"table_evictions_total", TABLE(rows.evictions), U64, 8, "Rows evicted from a tier."},
};

static const char *const tier_names[TIER_COUNT] = {[TIER_DEVICE] = "device", [TIER_HOST] = "host"};

/* The format wants a family's samples together, so the counters are visited once for each. */
struct pass {
    FILE *out;
    const struct family *family; /* NULL: those that are not in the table */
    const char *separator;       /* what comes before the sample's next label */
};

static void begin_family(struct pass *pass, const char *name, const char *type, const char *help) {
    fprintf(pass->out, "# HELP embcache_%s %s\n# TYPE embcache_%s %s\n", name, help, name, type);
}

static void begin_sample(struct pass *pass, const char *name) {
    fprintf(pass->out, "embcache_%s", name);
    pass->separator = "{";
}

/* Leaves out a label whose value is NULL. */
static void put_label(struct pass *pass, const char *name, const char *value) {
    if (!value)
        return;
    fprintf(pass->out, "%s%s=\"", pass->separator, name);
    for (; *value; value++) {
        if (strchr("\\\"\n", *value))
            fputc('\\', pass->out);
        fputc(*value == '\n' ? 'n' : *value, pass->out);
    }
    fputc('"', pass->out);
    pass->separator = ",";
}

static uint64_t age_ns(uint64_t unix_ns) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t now_ns = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    return now_ns - min_u64(now_ns, unix_ns);
}

static void end_sample(struct pass *pass, enum field_type type, const void *field) {
    uint64_t value = type == FLAG  ? *(const bool *)field
                     : type == U32 ? *(const uint32_t *)field
                                   : *(const uint64_t *)field;
    fputs(pass->separator[0] == ',' ? "} " : " ", pass->out);
    if (type == AGE)
        value = age_ns(value);
    if (type == NANOSECONDS || type == AGE)
        fprintf(pass->out, "%" PRIu64 ".%09" PRIu64 "\n", value / 1000000000, value % 1000000000);
    else
        fprintf(pass->out, "%" PRIu64 "\n", value);
}

static void put_samples(struct pass *pass, enum source source, const void *counters,
                        const char *model, const char *table) {
    const struct family *family = pass->family;
    if (!family || family->source != source)
        return;
    for (size_t tier = 0; tier < (family->tier_stride ? TIER_COUNT : 1); tier++) {
        begin_sample(pass, family->name);
        put_label(pass, "model", model);
        put_label(pass, "table", table);
        put_label(pass, "tier", family->tier_stride ? tier_names[tier] : NULL);
        end_sample(pass, family->type,
                   (const char *)counters + family->offset + tier * family->tier_stride);
    }
}

static void put_histogram(struct pass *pass, const char *stage, const struct latency *latency) {
    uint64_t below = 0;
    for (int i = 0; i < LATENCY_BUCKETS; i++) {
        char bound[24] = "+Inf";
        if (i < LATENCY_BUCKETS - 1)
            snprintf(bound, sizeof bound, "%.9g", (double)(UINT64_C(1) << i) / 1e6);
        below += latency->buckets[i];
        begin_sample(pass, "stage_duration_seconds_bucket");
        put_label(pass, "stage", stage);
        put_label(pass, "le", bound);
        end_sample(pass, U64, &below);
    }
    begin_sample(pass, "stage_duration_seconds_sum");
    put_label(pass, "stage", stage);
    end_sample(pass, NANOSECONDS, &latency->total_ns);
    begin_sample(pass, "stage_duration_seconds_count");
    put_label(pass, "stage", stage);
    end_sample(pass, U64, &latency->count);
}

static void visit_engine(void *context, const struct engine_report *counters) {
    struct pass *pass = context;
    put_samples(pass, OF_ENGINE, counters, NULL, NULL);
    if (pass->family)
        return;
    begin_family(pass, "build_info", "gauge", "The release, and the back end in use.");
    begin_sample(pass, "build_info");
    put_label(pass, "version", EMBC_RELEASE);
    put_label(pass, "device", counters->device);
    end_sample(pass, FLAG, &(bool){true});
    begin_family(pass, "stage_duration_seconds", "histogram", "Time in each stage of a request.");
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        put_histogram(pass, stage_names[stage], &counters->statistics.stages[stage]);
    begin_family(pass, "model_trouble", "gauge", "1 with any trouble, and the file to blame.");
}

static void visit_model(void *context, const struct model_report *counters) {
    struct pass *pass = context;
    put_samples(pass, OF_MODEL, counters, counters->name, NULL);
    if (pass->family)
        return;
    begin_sample(pass, "model_trouble");
    put_label(pass, "model", counters->name);
    put_label(pass, "file", *counters->store.failing_file ? counters->store.failing_file : NULL);
    end_sample(pass, FLAG, &(bool){counters->store.trouble != TROUBLE_NONE});
}

static void visit_table(void *context, const char *model, const struct table_report *counters) {
    put_samples(context, OF_TABLE, counters, model, counters->info.name);
}

char *exposition_render(struct engine *engine, size_t *size) {
    static const struct report_visitor visitor = {visit_engine, visit_model, visit_table};
    char *text = NULL;
    struct pass pass = {.out = open_memstream(&text, size)};
    if (!pass.out)
        return NULL;
    engine_visit_reports(engine, &visitor, &pass);
    for (pass.family = families; pass.family < families + COUNT_OF(families); pass.family++) {
        const char *name = pass.family->name;
        begin_family(&pass, name, strstr(name, "_total") ? "counter" : "gauge", pass.family->help);
        engine_visit_reports(engine, &visitor, &pass);
    }
    bool failed = ferror(pass.out);
    if (fclose(pass.out) == 0 && !failed)
        return text;
    free(text);
    return NULL;
}
