/* Admission: giving missed rows their slots, a round of ranges at a time.
 * A first pass lists each range's misses, and looks for them in the RAM tier. A second fills their
 * slots in. A row is promoted if it was found, loaded by a fill if the store may have it, and else
 * given its initial value. */
#include "daemon/tiering/internal.h"

enum { MISS_WORK = 16 }; /* what a miss costs, in the unit of pool_spread() */

struct admitting {
    struct tiering *tiering;
    struct plan *plan;
    struct fill *fill; /* NULL if no table has spilled */
    uint32_t part_count;
    uint32_t row_count;
};

/* A part's arrays in the scratch: its rows' indexes in the plan, and their slots in the RAM tier.
 */
static uint32_t *rows_of(const struct admitting *round, const struct admission *part) {
    return round->tiering->scratch->listed[TIER_DEVICE] + part->first;
}

static uint32_t *host_slots_of(const struct admitting *round, const struct admission *part) {
    return round->tiering->scratch->listed[TIER_HOST] + part->first;
}

static struct table *table_of_part(const struct admitting *round, const struct admission *part) {
    return round->plan->tables[part->range->table].table;
}

static void list_misses(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct admitting *round = context;
    const struct admission *part = &round->tiering->scratch->admissions[index];
    const struct table *table = table_of_part(round, part);
    const uint32_t *slots = round->plan->placement.slots;
    uint32_t *rows = rows_of(round, part);
    uint32_t *host_slots = host_slots_of(round, part);
    for (uint32_t i = part->range->begin, count = 0; count < part->count; i++) {
        rows[count] = i;
        count += slots[i] == NO_SLOT;
    }
    if (!table->cached_rows[TIER_HOST]) {
        memset(host_slots, 0xff, part->count * sizeof *host_slots);
        return;
    }
    uint64_t keys[RANGE_ROWS];
    for (uint32_t i = 0; i < part->count; i++)
        keys[i] = round->plan->batch.row_keys[rows[i]];
    for (uint32_t begin = 0; begin < part->count; begin += BLOCK_ROWS)
        cache_find_many(&round->tiering->tiers[TIER_HOST], table->number, keys + begin,
                        (uint32_t)min_u64(BLOCK_ROWS, part->count - begin), host_slots + begin);
}

/* What a missed row's slot starts as. `kept` is its slot in the RAM tier, or NULL. */
static struct slot new_slot(const struct admitting *round, const struct table *table,
                            uint32_t index, const struct slot *kept) {
    const struct plan *plan = round->plan;
    const struct policy *policy = &round->tiering->ranking->policy;
    struct slot row = {.key = plan->batch.row_keys[index], .table = table->number};
    if (kept) {
        row = *kept;
    } else if (table->spilled) {
        row.flags = SLOT_LOADING;
        row.stamp = round->fill->number;
    }
    if (!kept || policy_rank(policy, row.heat) < policy_rank(policy, policy_fresh(policy)))
        row.heat = policy_fresh(policy);
    if (plan->placement.touch)
        row.heat = policy_touch(policy, row.heat, plan->uses[index + 1] - plan->uses[index]);
    if (plan->placement.forecast)
        row.next_use = plan->placement.next_uses[index];
    row.pins = 1;
    return row;
}

/* What a part's rows need next, as it is being listed. */
struct admitted {
    uint32_t promoted;
    uint32_t others;
};

static void admit_block(const struct admitting *round, const struct admission *part, uint32_t begin,
                        uint32_t count, struct admitted *admitted) {
    struct tiering_scratch *scratch = round->tiering->scratch;
    struct cache *cache = &round->tiering->tiers[TIER_DEVICE];
    struct cache *host = &round->tiering->tiers[TIER_HOST];
    struct placement *placement = &round->plan->placement;
    const struct table *table = table_of_part(round, part);
    uint32_t bytes = table->layout.slot_bytes;
    const uint32_t *rows = rows_of(round, part) + begin;
    const uint32_t *host_slots = host_slots_of(round, part) + begin;
    const uint32_t *slots = part->slots + begin;

    for (uint32_t i = 0; i < count; i++)
        prefetch_to_write(&host->slots[host_slots[i] == NO_SLOT ? 0 : host_slots[i]]);
    struct slot contents[BLOCK_ROWS];
    for (uint32_t i = 0; i < count; i++)
        contents[i] = new_slot(round, table, rows[i],
                               host_slots[i] == NO_SLOT ? NULL : &host->slots[host_slots[i]]);
    cache_add_many(cache, slots, contents, count);

    uint32_t vacated[BLOCK_ROWS];
    uint32_t promoted = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint64_t place = cache_place(cache, slots[i], bytes);
        placement->slots[rows[i]] = slots[i];
        placement->places[rows[i]] = place;
        if (host_slots[i] != NO_SLOT) {
            vacated[promoted++] = host_slots[i];
            if (contents[i].flags & SLOT_ABSENT)
                cache->absences[slots[i]] = host->absences[host_slots[i]];
            scratch->tier_moves[part->first + admitted->promoted++] =
                (struct tier_move){place, cache_place(host, host_slots[i], bytes)};
        } else if (table->spilled) {
            round->fill->slots[part->first + admitted->others++] = slots[i];
        } else {
            scratch->inits[part->first + admitted->others++] =
                (struct row_init){place, contents[i].key};
        }
    }
    if (promoted)
        cache_drop_many(host, bytes, vacated, promoted);
}

static void admit_part(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct admitting *round = context;
    struct tiering_scratch *scratch = round->tiering->scratch;
    const struct admission *part = &scratch->admissions[index];
    const struct table *table = table_of_part(round, part);
    struct admitted admitted = {0};
    for (uint32_t begin = 0; begin < part->count; begin += BLOCK_ROWS)
        admit_block(round, part, begin, (uint32_t)min_u64(BLOCK_ROWS, part->count - begin),
                    &admitted);
    scratch->move_lists[index] = (struct move_list){scratch->tier_moves + part->first,
                                                    admitted.promoted, table->layout.slot_bytes};
    scratch->init_lists[index] = (struct init_list){&table->layout, scratch->inits + part->first,
                                                    table->spilled ? 0 : admitted.others};
}

/* Deals free slots out to the ranges that have misses. */
static void choose_parts(struct admitting *round, uint32_t most_rows) {
    struct plan *plan = round->plan;
    struct placement *placement = &plan->placement;
    while (!plan->ranges[placement->first_missing].missing)
        placement->first_missing++;
    for (struct row_range *range = plan->ranges + placement->first_missing;
         range < plan->ranges + plan->range_count && round->row_count < most_rows &&
         round->part_count < BATCH_LISTS;
         range++) {
        struct admission part = {range, .first = round->row_count};
        part.count = (uint32_t)min_u64(range->missing, most_rows - round->row_count);
        part.slots =
            cache_take_slots(&round->tiering->tiers[TIER_DEVICE],
                             plan->batch.tables[range->table].layout->slot_bytes, &part.count);
        if (part.count)
            round->tiering->scratch->admissions[round->part_count++] = part;
        round->row_count += part.count;
    }
}

/* Returns how many rows are promoted. */
static uint32_t count_parts(struct admitting *round) {
    const struct tiering_scratch *scratch = round->tiering->scratch;
    uint32_t all_promoted = 0;
    for (uint32_t i = 0; i < round->part_count; i++) {
        const struct admission *part = &scratch->admissions[i];
        struct table *table = table_of_part(round, part);
        uint32_t promoted = scratch->move_lists[i].count;
        if (round->tiering->tiers[TIER_HOST].page_count &&
            (table->spilled || table->counters.evictions[TIER_DEVICE]))
            count_hits(table, TIER_HOST, promoted, part->count - promoted);
        table->cached_rows[TIER_DEVICE] += part->count;
        table->cached_rows[TIER_HOST] -= promoted;
        part->range->missing -= part->count;
        round->plan->tables[part->range->table].missing -= part->count;
        all_promoted += promoted;
        if (table->spilled && promoted < part->count) {
            fill_add(round->tiering, round->fill, table, part->first, part->count - promoted);
            part->range->fills |= UINT64_C(1) << round->fill->number % 64;
            round->plan->placement.fills |= part->range->fills;
            round->plan->placement.newest_fill = round->fill->number;
        }
    }
    return all_promoted;
}

static bool has_spilled(const struct plan *plan) {
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        if (plan->tables[i].missing && plan->tables[i].table->spilled)
            return true;
    return false;
}

/* The plan's misses were outside the first tier when they were found, and nobody has admitted rows
 * since. So they were demoted before then. They were queued before then too, unless they have been
 * evicted from the RAM tier. */
embc_status admit_rows(struct tiering *tiering, struct claim *claim, uint32_t *count) {
    struct plan *plan = claim->plan;
    struct placement *placement = &plan->placement;
    struct backend *backend = tiering->backend;
    struct admitting round = {.tiering = tiering, .plan = plan};
    uint32_t most_rows = batch_rows(tiering, placement->missing);
    uint64_t last_write = placement->host_evictions == tiering->host_evictions
                              ? placement->last_write
                              : claim->model->rows.last_write;
    if (has_spilled(plan) && !(round.fill = fill_create(tiering, claim, most_rows, last_write)))
        return FAIL_NO_MEMORY(claim->error, "the list of missed rows");
    choose_parts(&round, most_rows);
    uint64_t work = (uint64_t)round.row_count * MISS_WORK;
    pool_spread(tiering->pool, round.part_count, work / 2, list_misses, &round);
    pool_spread(tiering->pool, round.part_count, work, admit_part, &round);

    uint32_t promoted = count_parts(&round);
    uint32_t loading = round.fill ? fill_start(tiering, round.fill) : 0;
    if (promoted)
        backend->ops->promote(backend, tiering->scratch->move_lists, round.part_count,
                              placement->demoted);
    if (promoted + loading < round.row_count)
        backend->ops->initialize(backend, tiering->scratch->init_lists, round.part_count);
    fills_advance(tiering);
    tiering->admissions += round.row_count > 0;
    placement->admissions = tiering->admissions;
    placement->missing -= round.row_count;
    plan->batch.places_version++;
    *count = round.row_count;
    return EMBC_OK;
}
