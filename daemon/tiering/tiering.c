/* Tiering's life, and the calls that only pass something on. */
#include "daemon/tiering/internal.h"
#include "protocol/base/memory.h"

#include <stdlib.h>

static embc_status start(struct tiering *tiering, embc_error *error) {
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        TRY(cache_init(&tiering->tiers[tier], &tiering->policy, &tiering->reservations, error));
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
    tiering->storage = options->storage;
    tiering->tables = options->tables;
    tiering->transfer_bytes = options->transfer_bytes;
    tiering->wake = options->wake;
    tiering->wake_context = options->wake_context;
    TAILQ_INIT(&tiering->claims.queue);
    policy_init(&tiering->policy);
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
    memory_unmap(tiering->host_rows, tiering->memory_bytes[TIER_HOST]);
    advisor_destroy(tiering->advisor);
    free(tiering);
}

uint64_t tiering_bookkeeping_bound(uint64_t cache_bytes, uint64_t host_bytes) {
    return cache_overhead_bound(cache_bytes) + cache_overhead_bound(host_bytes);
}

uint64_t tiering_staging_bound(uint32_t transfer_bytes) {
    uint64_t lists_bytes = TRANSFER_ROWS * (sizeof(struct victim) + sizeof(struct row_move));
    return 2 * TRANSFERS * (transfer_bytes + lists_bytes);
}

void tiering_advance(struct tiering *tiering) {
    eviction_queue_advance(tiering);
    fills_advance(tiering);
}

bool tiering_changed(struct tiering *tiering) {
    bool changed = tiering->changed;
    tiering->changed = false;
    return changed;
}

bool tiering_is_loading(const struct tiering *tiering) {
    return tiering->fills.loading > 0;
}

struct tier_usage tiering_usage(const struct tiering *tiering, enum tier tier) {
    const struct cache *cache = &tiering->tiers[tier];
    return (struct tier_usage){tiering->size_bytes[tier], cache->used_bytes, cache->row_count};
}

uint64_t tiering_back_pressure_ns(const struct tiering *tiering) {
    return tiering->evictions.back_pressure_ns;
}

void tiering_reserve(struct tiering *tiering, struct plan *plan) {
    if (!reservation_is_live(&tiering->reservations, plan->placement.reservation))
        plan->placement.reservation = reservation_begin(&tiering->reservations);
}

void tiering_unreserve(struct tiering *tiering, struct plan *plan) {
    reservation_end(&tiering->reservations, plan->placement.reservation);
    tiering->changed = true;
}

void tiering_age_rows(struct tiering *tiering, const struct plan *plan) {
    const struct batch *batch = &plan->batch;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < batch->table_count; i++)
        bytes += (uint64_t)batch->tables[i].row_count * batch->tables[i].layout->slot_bytes;
    policy_advance(&tiering->policy, bytes, tiering->size_bytes[TIER_DEVICE]);
}

void tiering_observe_lookup(struct tiering *tiering, const struct plan *plan) {
    for (uint32_t i = 0; i < plan->batch.table_count; i++) {
        const struct batch_table *table = &plan->batch.tables[i];
        advisor_observe(tiering->advisor, plan->tables[i].table->number, table->layout->slot_bytes,
                        plan->batch.row_keys + table->first_row, plan->uses + table->first_row,
                        table->row_count);
    }
    advisor_end_lookup(tiering->advisor, &tiering->policy);
}

uint32_t tiering_advice(const struct tiering *tiering, embc_advice *points, uint32_t capacity) {
    return advisor_curve(tiering->advisor, points, capacity);
}
