/* Tiering's life, obstacles, and the calls that only pass something on. */
#include "daemon/tiering/internal.h"
#include "protocol/base/memory.h"

#include <stdlib.h>

static embc_status start(struct tiering *tiering, embc_error *error) {
    tiering->ranking = memory_new(1, sizeof *tiering->ranking);
    tiering->scratch = memory_new(1, sizeof *tiering->scratch);
    if (!tiering->ranking || !tiering->scratch)
        return FAIL_NO_MEMORY(error, "the cache");
    policy_init(&tiering->ranking->policy);
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        TRY(cache_init(&tiering->tiers[tier], tiering->pool, tiering->ranking, error));
    TRY(eviction_queue_init(tiering, error));
    return fills_init(tiering, error);
}

embc_status tiering_create(const struct tiering_options *options, struct tiering **created,
                           embc_error *error) {
    struct tiering *tiering = memory_new(1, sizeof *tiering);
    if (!tiering)
        return FAIL_NO_MEMORY(error, "the cache");
    tiering->pool = options->pool;
    tiering->backend = options->backend;
    tiering->tables = options->tables;
    tiering->transfer_bytes = options->transfer_bytes;
    tiering->wake = options->wake;
    tiering->wake_context = options->wake_context;
    TAILQ_INIT(&tiering->pinning);
    TAILQ_INIT(&tiering->room_queue);
    embc_status status = start(tiering, error);
    if (status == EMBC_OK)
        *created = tiering;
    else
        tiering_destroy(tiering);
    return status;
}

void tiering_destroy(struct tiering *tiering) {
    if (!tiering)
        return;
    eviction_queue_free(tiering);
    fills_free(tiering);
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        cache_free(&tiering->tiers[tier]);
    advisor_destroy(tiering->advisor);
    free(tiering->rules);
    free(tiering->ranking);
    free(tiering->scratch);
    free(tiering);
}

uint64_t tiering_bookkeeping_bound(uint64_t cache_bytes, uint64_t host_bytes) {
    return cache_overhead_bound(cache_bytes) + cache_overhead_bound(host_bytes) +
           sizeof(struct ranking);
}

uint64_t tiering_staging_bound(uint32_t transfer_bytes) {
    return sizeof(struct tiering_scratch) +
           TRANSFERS * (2 * (uint64_t)transfer_bytes + TRANSFER_ROWS * sizeof(struct row_read));
}

void tiering_advance(struct tiering *tiering) {
    eviction_queue_advance(tiering);
    fills_advance(tiering);
}

void tiering_wake(struct tiering *tiering) {
    tiering->wakes++;
}

bool tiering_changed(struct tiering *tiering) {
    bool changed = tiering->changed;
    tiering->changed = false;
    return changed;
}

bool tiering_is_busy(const struct tiering *tiering) {
    return tiering->fills.loading > 0 || tiering->evictions.delivered < tiering->evictions.added;
}

struct tier_usage tiering_usage(const struct tiering *tiering, enum tier tier) {
    const struct cache *cache = &tiering->tiers[tier];
    return (struct tier_usage){tiering->size_bytes[tier], cache_used_bytes(cache),
                               cache_row_count(cache)};
}

uint64_t tiering_back_pressure_ns(const struct tiering *tiering) {
    return tiering->evictions.back_pressure_ns;
}

uint32_t batch_rows(const struct tiering *tiering, uint64_t left) {
    enum { TASK_ROWS = 512 };
    uint64_t tasks = pool_slice(tiering->pool, divide_up(left, TASK_ROWS));
    return (uint32_t)min_u64(min_u64(left, tasks * TASK_ROWS), BATCH_ROWS);
}

/* ---- Obstacles ---- */

enum outcome hold_up(const struct tiering *tiering, struct holdup *holdup, enum obstacle obstacle) {
    *holdup = (struct holdup){obstacle, tiering->wakes, tiering->releases};
    if (obstacle == OBSTACLE_NONE)
        return OUTCOME_DONE;
    return obstacle == OBSTACLE_TURN ? OUTCOME_PAUSED : OUTCOME_BLOCKED;
}

bool is_held_up(const struct tiering *tiering, const struct holdup *holdup) {
    bool woken = holdup->wakes != tiering->wakes;
    bool released = holdup->releases != tiering->releases;
    switch (holdup->obstacle) {
    case OBSTACLE_QUEUE:
    case OBSTACLE_STORE:
        return !woken;
    case OBSTACLE_OTHER_STORE:
        return !woken && !released;
    case OBSTACLE_PINS:
        return !released;
    default:
        return false;
    }
}

embc_status check_obstacle(struct tiering *tiering, struct model *model, enum obstacle obstacle,
                           embc_error *error) {
    if (obstacle == OBSTACLE_MEMORY)
        return FAIL_NO_MEMORY(error, "the cache's index");
    if (obstacle == OBSTACLE_STORE && model)
        return store_health(model->store, error);
    if (obstacle == OBSTACLE_OTHER_STORE && tiering->passed_over.status != EMBC_OK)
        return FAIL(error, tiering->passed_over.status, "%s", tiering->passed_over.message);
    return EMBC_OK;
}

/* ---- The policy ---- */

void tiering_age_rows(struct tiering *tiering, const struct plan *plan) {
    policy_advance(&tiering->ranking->policy, plan->row_bytes, tiering->size_bytes[TIER_DEVICE]);
}

struct observation {
    struct advisor *advisor;
    const struct plan *plan;
};

static void observe_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct observation *observation = context;
    const struct plan *plan = observation->plan;
    const struct row_range *range = &plan->ranges[index];
    const struct table *table = plan->tables[range->table].table;
    advisor_observe(observation->advisor, table->number, table->layout.slot_bytes,
                    plan->batch.row_keys + range->begin, plan->uses + range->begin,
                    range->end - range->begin);
}

void tiering_observe_lookup(struct tiering *tiering, const struct plan *plan) {
    pool_spread(tiering->pool, plan->range_count, plan->batch.row_count / 3, observe_range,
                &(struct observation){tiering->advisor, plan});
    advisor_end_lookup(tiering->advisor, &tiering->ranking->policy);
}

uint32_t tiering_advice(const struct tiering *tiering, embc_advice *points, uint32_t capacity) {
    return advisor_curve(tiering->advisor, points, capacity);
}
