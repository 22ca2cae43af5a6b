/* Reports: the statistics and the present state of the engine and of each model, for stats and
 * metrics. Ask for them on the loop's thread. */
#ifndef EMBC_REPORT_H
#define EMBC_REPORT_H

#include "daemon/tiering/tiering.h"

struct engine;
struct served_model;

struct engine_report {
    struct daemon_statistics statistics; /* with the rows that open stores have read and written */
    const char *device;
    uint32_t threads;
    uint32_t connections;
    uint32_t models; /* that are open */
    uint64_t uptime_ns;
    struct tier_usage tiers[TIER_COUNT];
    uint64_t request_bytes; /* in use */
    uint64_t request_limit_bytes;
    uint64_t write_buffer_limit_bytes;
    uint64_t back_pressure_ns; /* for which rows waited for room in the write-back buffer */
    bool storage_failing;
    struct store_status worst_store; /* of the model that has the worst trouble */
    struct storage_stats storage;
};

struct model_report {
    struct model_statistics statistics; /* with the rows that its store has read and written */
    const char *name;
    uint64_t step_count;
    uint64_t committed_step_count;
    int64_t committed_unix_ns;
    bool uncommitted; /* it has changed since then */
    struct store_status store;
    uint64_t cache_bytes[TIER_COUNT];
    uint64_t dirty_rows;
    uint64_t waiting_keys;
    uint32_t tickets;
    uint32_t connections;
};

struct table_report {
    struct table_info info;
    struct row_counters rows;
    uint64_t cache_bytes[TIER_COUNT];
};

struct engine_report engine_report(const struct engine *);
/* The model must be open. */
struct model_report model_report(const struct served_model *);
struct table_report table_report(const struct table *);

/* Pointers are good during the call alone. A model's tables follow it. */
struct report_visitor {
    void (*engine)(void *context, const struct engine_report *);
    void (*model)(void *context, const struct model_report *);
    void (*table)(void *context, const char *model, const struct table_report *);
};

/* Visits the engine, and each model that is open and whole. */
void engine_visit_reports(const struct engine *, const struct report_visitor *, void *context);

#endif
