/* All that the engine has, for its own files. Only the loop's thread touches it, and the pool's
 * threads while that one waits for them. */
#ifndef EMBC_STATE_H
#define EMBC_STATE_H

#include "daemon/cache/advisor.h"
#include "daemon/engine/claim.h"
#include "daemon/engine/connection.h"
#include "daemon/engine/fill.h"
#include "daemon/engine/model.h"
#include "daemon/engine/outflow.h"
#include "daemon/engine/tiers.h"
#include "protocol/base/util.h"

/* For rows that a client reads or writes. */
struct row_staging {
    struct buffer buffer;
    struct row_move *moves; /* [TRANSFER_ROWS] */
    bool taken;
};

enum { ROW_STAGINGS = 2 };

struct engine {
    uv_loop_t *loop;
    struct pool *pool;
    struct backend *backend;
    struct storage *storage;
    struct planner planner;
    struct budget budget;
    uint64_t commit_interval_ms;

    struct job_list jobs;
    bool moved; /* since each job last looked */
    bool pumping;
    uint64_t progress;
    uv_async_t wake;
    uv_idle_t soon;
    uv_timer_t tick;

    TAILQ_HEAD(, model) models;
    uint32_t opening_models; /* counters.models has those that are open */
    struct table_registry tables;
    uint64_t last_handle; /* of a ticket or a scan */

    struct policy policy;
    struct names names;
    struct advisor *advisor;
    struct cache tiers[TIER_COUNT];
    char *host_rows; /* the RAM tier's memory */
    uint64_t tier_memory_bytes[TIER_COUNT];
    uint32_t transfer_bytes; /* of each staging buffer */
    struct outflow outflow;
    struct inflow inflow;
    struct row_staging row_stagings[ROW_STAGINGS];
    struct claims claims;
    struct prefetch_list prefetches; /* those whose rows are not all on their way */
    TAILQ_HEAD(, prefetch) all_prefetches;

    uint64_t started_ns;
    struct engine_counters counters; /* those that are counted, not looked up */

    struct {
        void (*stopped)(void *context, bool committed);
        void *context;
        bool committing;
        bool closing; /* the stores are in another thread's hands */
        bool failed;
        uv_work_t thread;
        uint32_t open_handles;
    } stop;
};

/* Advances everything until nothing moves. Inside a pump it only asks for another round. */
void engine_pump(struct engine *);
/* Pumps once the loop has polled. */
void engine_pump_soon(struct engine *);

/* Adds the time since `began_ns` to a stage, and returns the time now. */
uint64_t count_stage(struct model *, enum stage, uint64_t began_ns);
void count_hits(struct table *, enum tier, uint64_t hits, uint64_t misses);
void count_eviction(struct table *, enum tier);
struct engine_counters engine_counters_now(struct engine *);
struct model_counters model_counters_now(const struct model *);
/* Rises while long work on the model, or with NULL on any, gets on. */
uint64_t progress_of(struct engine *, const struct model *);

#endif
