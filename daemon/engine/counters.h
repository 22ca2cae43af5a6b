/* What the engine counts, for stats and metrics. Read it on the loop's thread. */
#ifndef EMBC_COUNTERS_H
#define EMBC_COUNTERS_H

#include "protocol/base/types.h"
#include "storage/storage.h"

struct engine;

enum tier { TIER_DEVICE, TIER_HOST, TIER_COUNT };

enum stage {
    STAGE_PLAN,   /* copying keys and finding the distinct rows */
    STAGE_FIND,   /* finding their slots */
    STAGE_ROOM,   /* evicting, and waiting for the write-back buffer: back pressure */
    STAGE_FILL,   /* waiting for missed rows */
    STAGE_LOOKUP, /* the kernels */
    STAGE_UPDATE,
    STAGE_COMMIT,
    STAGE_COUNT,
};

extern const char *const stage_names[STAGE_COUNT];

/* Bucket i counts times above the bound of i - 1 and up to 2^i microseconds; the last, the rest. */
enum { LATENCY_BUCKETS = 28 };

struct latency {
    uint64_t count;
    uint64_t total_ns;
    uint64_t buckets[LATENCY_BUCKETS];
};

struct row_counters {
    uint64_t hits[TIER_COUNT]; /* first tier: a lookup's distinct rows; second: rows fetched */
    uint64_t misses[TIER_COUNT];
    uint64_t evictions[TIER_COUNT];
};

struct engine_counters {
    const char *device;
    uint32_t threads;
    uint32_t connections;
    uint32_t models;
    uint64_t uptime_ns;
    struct {
        uint64_t size_bytes;
        uint64_t used_bytes;
        uint64_t rows;
    } tiers[TIER_COUNT];
    struct row_counters rows;
    uint64_t rows_read; /* of all models */
    uint64_t rows_written;
    uint64_t request_bytes; /* in use */
    uint64_t request_limit_bytes;
    uint64_t write_buffer_limit_bytes;
    uint64_t back_pressure_ns; /* while rows waited for room in the write-back buffer */
    uint64_t requests;
    uint64_t refusals;
    bool storage_failing;
    struct latency stages[STAGE_COUNT];
    struct storage_stats storage;
};

struct model_counters {
    const char *name;
    uint64_t step_count;
    uint64_t steps; /* since the daemon started, as are those below */
    uint64_t lookups;
    uint64_t prefetches;
    uint64_t prefetched_rows; /* that were not in the first tier */
    uint64_t plans_reused;
    uint64_t commits;
    uint64_t failed_commits;
    uint64_t rows_read;
    uint64_t rows_written;
    uint64_t committed_step_count;
    int64_t committed_unix_ns;
    bool uncommitted; /* it has changed since */
    uint64_t dirty_rows;
    uint32_t tickets;
    uint32_t connections;
    struct row_counters rows;
    uint64_t stage_ns[STAGE_COUNT];
};

/* Pointers are good during the call alone. A model's tables follow it. */
struct counters_visitor {
    void (*engine)(void *context, const struct engine_counters *);
    void (*model)(void *context, const struct model_counters *);
    void (*table)(void *context, const char *model, const embc_table_info *,
                  const struct row_counters *);
};

void engine_visit_counters(struct engine *, const struct counters_visitor *, void *context);

#endif
