#include "daemon/tiering/locate.h"

#include "daemon/tiering/internal.h"

enum {
    AHEAD = 16,
    BLOCK_ROWS = 256, /* few enough that their slots stay in the first-level cache and the TLB */
};

struct search {
    struct tiering *tiering;
    struct plan *plan;
    bool touch;
};

/* Most rows are where they were, and checking a slot is cheaper than finding it. */
static void find_again(const struct cache *cache, uint32_t table, const uint64_t *keys,
                       uint32_t count, uint32_t *slots) {
    for (uint32_t i = 0; i < count; i++) {
        uint32_t ahead = (uint32_t)min_u64(i + AHEAD, count - 1);
        if (slots[ahead] == NO_SLOT)
            cache_prefetch(cache, table, keys[ahead]);
        else
            __builtin_prefetch(&cache->slots[slots[ahead]], 1);
        const struct slot *row = slots[i] == NO_SLOT ? NULL : &cache->slots[slots[i]];
        if (!row || row->key != keys[i] || row->table != table || (row->flags & SLOT_LOST))
            slots[i] = cache_find(cache, table, keys[i]);
    }
}

/* The hardware's prefetcher loses track of these arrays among the random accesses to slots. */
static void prefetch_arrays(const struct plan *plan, size_t row) {
    __builtin_prefetch(&plan->batch.row_keys[row]);
    __builtin_prefetch(&plan->uses[row]);
    __builtin_prefetch(&plan->placement.slots[row]);
    __builtin_prefetch(&plan->placement.places[row]);
}

static void locate_block(const struct search *search, struct row_range *range, size_t begin,
                         size_t end) {
    const struct plan *plan = search->plan;
    const struct cache *cache = &search->tiering->tiers[TIER_DEVICE];
    const struct policy policy = search->tiering->policy;
    const struct reservations *reservations = &search->tiering->reservations;
    const struct table *table = plan->tables[range->table].table;
    (plan->placement.searched ? find_again
                              : cache_find_many)(cache, table->number, plan->batch.row_keys + begin,
                                                 end - begin, plan->placement.slots + begin);
    uint32_t slot_bytes = table->layout.slot_bytes;
    uint32_t reservation = plan->placement.reservation;
    bool newest = reservation == reservations->newest;
    bool touch = search->touch;
    uint32_t missing = 0;
    uint32_t loading = 0;
    for (size_t i = begin; i < end; i++) {
        if (i % 8 == 0)
            prefetch_arrays(plan, min_u64(i + BLOCK_ROWS, plan->batch.row_count - 1));
        uint32_t slot = plan->placement.slots[i];
        if (slot == NO_SLOT) {
            missing++;
            continue;
        }
        struct slot *row = &cache->slots[slot];
        plan->placement.places[i] = cache_place(cache, slot, slot_bytes);
        loading += (row->flags & SLOT_LOADING) != 0;
        if (touch)
            row->heat = policy_touch(&policy, row->heat, plan->uses[i + 1] - plan->uses[i]);
        if (reservation)
            row->reservation = !newest && reservation_is_live(reservations, row->reservation)
                                   ? newer_reservation(row->reservation, reservation)
                                   : reservation;
    }
    range->counts[0] += missing;
    range->counts[1] += loading;
}

static void locate_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct search *search = context;
    struct row_range *range = &search->plan->ranges[index];
    range->counts[0] = range->counts[1] = 0;
    for (size_t begin = range->begin; begin < range->end; begin += BLOCK_ROWS)
        locate_block(search, range, begin, min_u64(begin + BLOCK_ROWS, range->end));
}

struct located locate_rows(struct tiering *tiering, struct plan *plan, bool touch) {
    const struct cache *cache = &tiering->tiers[TIER_DEVICE];
    struct located found = {0};
    if (!touch && plan->placement.complete && plan->placement.removals == cache->removals)
        return found;
    plan->batch.places_version++;
    struct search search = {tiering, plan, touch};
    spread(tiering->pool, plan->range_count, plan->batch.row_count, locate_range, &search);
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        plan->tables[i].missing = 0;
    for (const struct row_range *range = plan->ranges; range < plan->ranges + plan->range_count;
         range++) {
        plan->tables[range->table].missing += range->counts[0];
        found.missing += range->counts[0];
        found.loading += range->counts[1];
    }
    plan->placement.searched = true;
    plan->placement.complete = !found.missing && !found.loading;
    plan->placement.removals = cache->removals;
    return found;
}

void locate_want(struct tiering *tiering, const struct plan *plan) {
    struct cache *cache = &tiering->tiers[TIER_DEVICE];
    evict_begin(cache);
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        evict_want(cache, plan->tables[i].table->layout.slot_bytes, plan->batch.tables[i].row_count,
                   plan->tables[i].missing);
}

struct claiming {
    struct fill *fill;
    struct row_inits inits;
    bool touch;
    bool pin;
};

static void claim_table(struct tiering *tiering, struct plan *plan, uint32_t index,
                        struct claiming *claiming) {
    struct cache *cache = &tiering->tiers[TIER_DEVICE];
    struct plan_table *part = &plan->tables[index];
    struct table *table = part->table;
    const uint64_t *keys = plan->batch.row_keys;
    uint32_t first = plan->batch.tables[index].first_row;
    uint32_t end = first + plan->batch.tables[index].row_count;
    for (uint32_t i = first; part->missing && i < end; i++) {
        if (i + AHEAD < end && plan->placement.slots[i + AHEAD] == NO_SLOT)
            cache_prefetch(cache, table->number, keys[i + AHEAD]);
        if (plan->placement.slots[i] != NO_SLOT)
            continue;
        struct slot row = {.key = keys[i],
                           .table = table->number,
                           .heat = policy_fresh(&tiering->policy),
                           .reservation = plan->placement.reservation,
                           .pins = claiming->pin};
        if (claiming->touch)
            row.heat = policy_touch(&tiering->policy, row.heat, plan->uses[i + 1] - plan->uses[i]);
        uint32_t slot = plan->placement.slots[i] =
            cache_claim(cache, table->layout.slot_bytes, &row);
        if (slot == NO_SLOT)
            return;
        plan->placement.places[i] = cache_place(cache, slot, table->layout.slot_bytes);
        part->missing--;
        if (table->spilled)
            fill_add(tiering, claiming->fill, table, slot);
        else
            row_inits_add(tiering, &claiming->inits, table, slot);
    }
}

embc_status locate_claim(struct tiering *tiering, struct plan *plan, uint64_t barrier, bool touch,
                         struct fill_owner *owner, embc_error *error) {
    uint32_t missing = 0;
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        missing += plan->tables[i].missing;
    struct claiming claiming;
    claiming.fill = fill_create(missing, barrier);
    claiming.inits.count = 0;
    claiming.touch = touch;
    claiming.pin = owner != NULL;
    if (!claiming.fill)
        return FAIL_NO_MEMORY(error, "the list of missed rows");
    plan->batch.places_version++;
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        claim_table(tiering, plan, i, &claiming);
    fill_start(tiering, claiming.fill, owner);
    fills_advance(tiering);
    row_inits_flush(tiering, &claiming.inits);
    return EMBC_OK;
}
