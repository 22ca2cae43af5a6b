/* Checks the invariants that tiering.h lists, by counting everything again. */
#include "daemon/tiering/internal.h"

#include <inttypes.h>
#include <stdlib.h>

#define BROKEN(error, number, format, ...)                                                         \
    FAIL(error, EMBC_CORRUPT, "tiering's invariant " #number " is broken: " format, __VA_ARGS__)

struct table_tally {
    uint64_t dirty[MARK_END];
    uint64_t loading;
    uint64_t cached[TIER_COUNT];
};

struct recount {
    const struct tiering *tiering;
    struct table_tally *tables; /* by number */
    uint32_t *pins;             /* by slot of the first tier */
};

static embc_status count_tier(struct recount *recount, enum tier tier, embc_error *error) {
    const struct tiering *tiering = recount->tiering;
    const struct cache *cache = &tiering->tiers[tier];
    for (uint32_t slot = 0; slot < cache_slot_end(cache); slot++) {
        const struct slot *row = &cache->slots[slot];
        uint32_t pins = tier == TIER_DEVICE ? recount->pins[slot] : 0;
        if (row->pins != pins)
            return BROKEN(error, 3, "slot %u has %u pins, and %u plans", slot, row->pins, pins);
        if (!row->table)
            continue;
        bool loading = row->flags & SLOT_LOADING;
        if (loading && (row->dirty || tier == TIER_HOST))
            return BROKEN(error, 4, "loading slot %u is dirty, or in the RAM tier", slot);
        if (tier == TIER_HOST &&
            cache_find(&tiering->tiers[TIER_DEVICE], row->table, row->key) != NO_SLOT)
            return BROKEN(error, 1, "row %" PRIu64 " of table \"%s\" is in both tiers", row->key,
                          table_of(tiering, row)->record.info.name);
        recount->tables[row->table].dirty[row->dirty]++;
        recount->tables[row->table].loading += loading;
        recount->tables[row->table].cached[tier]++;
    }
    return EMBC_OK;
}

static embc_status count_pins(struct recount *recount, embc_error *error) {
    const struct tiering *tiering = recount->tiering;
    uint32_t lacking = 0;
    const struct plan *plan;
    TAILQ_FOREACH(plan, &tiering->pinning, placement.link) {
        const struct placement *placement = &plan->placement;
        lacking += placement->firm && placement->located && placement->missing;
        for (const struct row_range *range = plan->ranges; range < plan->ranges + plan->range_count;
             range++)
            for (uint32_t i = range->begin; range->pinned && i < range->end; i++)
                if (placement->slots[i] != NO_SLOT)
                    recount->pins[placement->slots[i]]++;
    }
    if (lacking > (tiering->room_holder != NULL))
        return BROKEN(error, 5, "%u plans have firm pins and lack slots", lacking);
    return EMBC_OK;
}

static embc_status check_model(const struct recount *recount, const struct model *model,
                               embc_error *error) {
    uint64_t bytes = 0;
    for (uint32_t mark = FIRST_MARK; mark < MARK_END; mark++) {
        uint64_t rows = 0;
        for (uint32_t i = 0; i < model->table_count; i++) {
            uint64_t dirty = recount->tables[model->tables[i]->number].dirty[mark];
            rows += dirty;
            bytes += dirty * model->tables[i]->layout.slot_bytes;
        }
        if (rows != model->rows.dirty_counts[mark])
            return BROKEN(error, 2,
                          "model \"%s\" counts %" PRIu64 " rows with mark %u, and has %" PRIu64,
                          model->name, model->rows.dirty_counts[mark], mark, rows);
    }
    if (bytes != model->rows.dirty_bytes)
        return BROKEN(error, 2, "model \"%s\" miscounts its dirty bytes", model->name);
    return EMBC_OK;
}

static embc_status check_all(struct recount *recount, embc_error *error) {
    const struct tiering *tiering = recount->tiering;
    TRY(count_pins(recount, error));
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        TRY(count_tier(recount, tier, error));
    uint64_t loading = 0;
    for (uint32_t number = 1; number < tiering->tables->capacity; number++) {
        const struct table *table = tiering->tables->tables[number];
        if (!table)
            continue;
        if (table == table->model->tables[0])
            TRY(check_model(recount, table->model, error));
        if (table->loading != recount->tables[number].loading)
            return BROKEN(error, 4, "table \"%s\" miscounts its loading rows",
                          table->record.info.name);
        if (memcmp(table->cached_rows, recount->tables[number].cached, sizeof table->cached_rows) !=
            0)
            return BROKEN(error, 6, "table \"%s\" miscounts its cached rows",
                          table->record.info.name);
        loading += table->loading;
    }
    if (loading != tiering->fills.loading)
        return BROKEN(error, 4, "%" PRIu64 " rows are loading, and the count is %" PRIu64, loading,
                      tiering->fills.loading);
    return EMBC_OK;
}

/* It does not allocate through memory.h, where tests count and fail the daemon's allocations. */
embc_status tiering_check(const struct tiering *tiering, embc_error *error) {
    struct recount recount = {
        tiering, calloc(tiering->tables->capacity + 1, sizeof *recount.tables),
        calloc(cache_slot_end(&tiering->tiers[TIER_DEVICE]) + 1, sizeof *recount.pins)};
    embc_status status = recount.tables && recount.pins
                             ? check_all(&recount, error)
                             : FAIL_NO_MEMORY(error, "checking the invariants");
    free(recount.tables);
    free(recount.pins);
    return status;
}
