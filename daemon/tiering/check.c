/* Checks the invariants that tiering.h lists, by counting everything again. */
#include "daemon/tiering/internal.h"

#include <inttypes.h>
#include <stdlib.h>

#define BROKEN(error, number, format, ...)                                                         \
    FAIL(error, EMBC_CORRUPT, "tiering's invariant " #number " is broken: " format, __VA_ARGS__)

struct table_tally {
    uint64_t dirty[MARK_END];
    uint64_t loading;
};

struct recount {
    const struct tiering *tiering;
    struct table_tally *tables; /* by number */
    uint16_t *pins;             /* by slot of the first tier */
};

static bool is_loaded_in(const struct cache *cache, const struct slot *row) {
    uint32_t slot = cache_find(cache, row->table, row->key);
    return slot != NO_SLOT && !(cache->slots[slot].flags & SLOT_LOADING);
}

/* For a row in the RAM tier, or an evicted one in the queue. */
static embc_status check_outside(const struct tiering *tiering, const struct slot *row, bool queued,
                                 embc_error *error) {
    const struct table *table = table_of(tiering, row);
    if (is_loaded_in(&tiering->tiers[TIER_DEVICE], row) ||
        (queued && is_loaded_in(&tiering->tiers[TIER_HOST], row)))
        return BROKEN(error, 1, "row %" PRIu64 " of table \"%s\" is in two places", row->key,
                      table->record.info.name);
    if (!table->spilled)
        return BROKEN(error, 6, "table \"%s\" has a row outside the first tier",
                      table->record.info.name);
    return EMBC_OK;
}

static embc_status count_tier(struct recount *recount, enum tier tier, embc_error *error) {
    const struct cache *cache = &recount->tiering->tiers[tier];
    for (uint32_t slot = 0; slot < cache_slot_end(cache); slot++) {
        const struct slot *row = &cache->slots[slot];
        uint32_t pins = tier == TIER_DEVICE ? recount->pins[slot] : 0;
        if (row->pins != pins)
            return BROKEN(error, 3, "slot %u has %u pins, and %u claims", slot, row->pins, pins);
        if (!row->table || (row->flags & SLOT_LOST))
            continue;
        bool loading = row->flags & SLOT_LOADING;
        if (loading && (row->dirty || tier == TIER_HOST))
            return BROKEN(error, 4, "loading slot %u is dirty, or in the RAM tier", slot);
        recount->tables[row->table].dirty[row->dirty]++;
        recount->tables[row->table].loading += loading;
        if (tier == TIER_HOST)
            TRY(check_outside(recount->tiering, row, false, error));
    }
    return EMBC_OK;
}

static embc_status count_queue(struct recount *recount, embc_error *error) {
    const struct out_transfer *transfer;
    TAILQ_FOREACH(transfer, &recount->tiering->evictions.ready, link) {
        for (uint32_t i = transfer->delivered; i < transfer->count; i++) {
            const struct victim *victim = &transfer->victims[i];
            if (!victim->row.table)
                continue;
            recount->tables[victim->row.table].dirty[victim->row.dirty]++;
            if (victim->evicted)
                TRY(check_outside(recount->tiering, &victim->row, true, error));
        }
    }
    return EMBC_OK;
}

static embc_status count_pins(struct recount *recount, embc_error *error) {
    const struct claims *claims = &recount->tiering->claims;
    const struct claim *claim;
    LIST_FOREACH(claim, &claims->pinning, pinning_link) {
        for (uint32_t i = 0; i < claim->plan->batch.row_count; i++) {
            uint32_t slot = claim->plan->placement.slots[i];
            if (slot != NO_SLOT)
                recount->pins[slot]++;
            else if (TAILQ_FIRST(&claims->queue) != &claim->turn)
                return BROKEN(error, 5, "a %s holds pins and lacks slots out of turn", claim->what);
        }
    }
    return EMBC_OK;
}

static embc_status check_model(const struct recount *recount, const struct model *model,
                               embc_error *error) {
    for (uint8_t mark = FIRST_MARK; mark < MARK_END; mark++) {
        uint64_t rows = 0;
        for (uint32_t i = 0; i < model->table_count; i++)
            rows += recount->tables[model->tables[i]->number].dirty[mark];
        if (rows != model->dirty.counts[mark])
            return BROKEN(error, 2,
                          "model \"%s\" counts %" PRIu64 " rows with mark %u, and has %" PRIu64,
                          model->name, model->dirty.counts[mark], mark, rows);
    }
    return EMBC_OK;
}

static embc_status check_all(struct recount *recount, embc_error *error) {
    const struct tiering *tiering = recount->tiering;
    TRY(count_pins(recount, error));
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        TRY(count_tier(recount, tier, error));
    TRY(count_queue(recount, error));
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
