/* What is counted for stats and metrics. Nothing here is ever read to make a decision. */
#ifndef EMBC_STATISTICS_H
#define EMBC_STATISTICS_H

#include <stdint.h>

struct model;
struct table;

/* The first tier is the back end's memory (cache.size). The second is RAM (cache.host_size). */
enum tier { TIER_DEVICE, TIER_HOST, TIER_COUNT };

enum stage {
    STAGE_PLAN,   /* copying keys and finding the distinct rows */
    STAGE_FIND,   /* finding their slots */
    STAGE_ROOM,   /* evicting, and waiting for room in the write-back buffer */
    STAGE_FILL,   /* waiting for missed rows */
    STAGE_LOOKUP, /* the lookup kernel */
    STAGE_UPDATE, /* the kernels that inspect gradients and update rows */
    STAGE_COMMIT,
    STAGE_COUNT,
};

extern const char *const stage_names[STAGE_COUNT];

enum { LATENCY_BUCKETS = 28 };

/* A histogram. Bucket i counts times of more than 2^(i-1) microseconds and up to 2^i. The last
 * bucket also has all longer ones. */
struct latency {
    uint64_t count;
    uint64_t total_ns;
    uint64_t buckets[LATENCY_BUCKETS];
};

/* A row is admitted when it comes to exist, by a step or a write. */
enum row_fate { FATE_ADMITTED, FATE_EXPIRED, FATE_DELETED, FATE_COUNT };

/* The first tier counts the distinct rows of each lookup. The RAM tier counts the rows that are
 * looked for there. */
struct row_counters {
    uint64_t hits[TIER_COUNT];
    uint64_t misses[TIER_COUNT];
    uint64_t evictions[TIER_COUNT];
    uint64_t fates[FATE_COUNT];
};

/* Over all models, since the daemon started. */
struct daemon_statistics {
    struct row_counters rows;
    uint64_t rows_read; /* these two leave out stores that are still open, which count their own */
    uint64_t rows_written;
    uint64_t requests;
    uint64_t refusals;
    struct latency stages[STAGE_COUNT];
};

/* One model's, since the daemon started. */
struct model_statistics {
    struct row_counters rows;
    uint64_t rows_read; /* these two leave out the open store, as above */
    uint64_t rows_written;
    uint64_t steps;
    uint64_t lookups;
    uint64_t prefetches;
    uint64_t prefetched_rows; /* rows that a prefetch brought into the first tier */
    uint64_t plans_reused;    /* lookups that used a prefetch's plan */
    uint64_t commits;
    uint64_t failed_commits;
    uint64_t stage_ns[STAGE_COUNT];
};

void count_stage(struct model *, enum stage, uint64_t took_ns);

/* These three count for the table, its model and the daemon. */
void count_hits(struct table *, enum tier, uint64_t hits, uint64_t misses);
/* Several threads may call these two at once. */
void count_evictions(struct table *, enum tier, uint64_t rows);
void count_fate(struct table *, enum row_fate, uint64_t rows);

#endif
