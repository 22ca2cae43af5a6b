#include "daemon/tiering/pins.h"

#include "daemon/tiering/internal.h"

/* Finding a row takes about as long as planning this many keys. */
enum { ROW_WORK = 2 };

struct row_search {
    struct cache *cache;
    struct plan *plan;
};

/* ---- Finding ---- */

/* The hardware's prefetcher loses track of these arrays among the random accesses to slots. */
static void prefetch_arrays(const struct plan *plan, size_t row) {
    prefetch_line(&plan->batch.row_keys[row]);
    prefetch_line(&plan->uses[row]);
    prefetch_to_write(&plan->placement.slots[row]);
    prefetch_to_write(&plan->placement.places[row]);
}

/* Pins the slots that were found for rows `begin` to `end`. While a slot is loading, its stamp is
 * the number of its fill. */
static void pin_found(const struct row_search *search, struct row_range *range, size_t begin,
                      size_t end, bool touch) {
    const struct plan *plan = search->plan;
    const struct placement placement = plan->placement;
    const struct cache *cache = search->cache;
    const struct policy policy = cache->ranking->policy;
    uint32_t slot_bytes = plan->batch.tables[range->table].layout->slot_bytes;
    uint32_t missing = 0;
    for (size_t i = begin; i < end; i++) {
        if (i % 8 == 0)
            prefetch_arrays(plan, min_u64(i + BLOCK_ROWS, plan->batch.row_count - 1));
        uint32_t slot = placement.slots[i];
        if (slot == NO_SLOT) {
            missing++;
            continue;
        }
        struct slot *row = &cache->slots[slot];
        placement.places[i] = cache_place(cache, slot, slot_bytes);
        row->pins++;
        if (__builtin_expect(row->flags & SLOT_LOADING, 0))
            range->fills |= UINT64_C(1) << row->stamp % 64;
        if (touch)
            row->heat = policy_touch(&policy, row->heat, plan->uses[i + 1] - plan->uses[i]);
        if (placement.forecast)
            row->next_use = placement.next_uses[i];
    }
    range->missing += missing;
}

static void find_all(const struct row_search *search, struct row_range *range, uint32_t table) {
    struct plan *plan = search->plan;
    bool touch = plan->placement.touch && !range->touched;
    for (size_t begin = range->begin; begin < range->end; begin += BLOCK_ROWS) {
        size_t end = min_u64(begin + BLOCK_ROWS, range->end);
        cache_find_many(search->cache, table, plan->batch.row_keys + begin, end - begin,
                        plan->placement.slots + begin);
        pin_found(search, range, begin, end, touch);
    }
}

static void find_missing(const struct row_search *search, struct row_range *range, uint32_t table) {
    struct plan *plan = search->plan;
    uint32_t *slots = plan->placement.slots;
    for (uint32_t i = range->begin; i < range->end; i++)
        if (slots[i] == NO_SLOT)
            cache_prefetch(search->cache, table, plan->batch.row_keys[i]);
    for (uint32_t i = range->begin; i < range->end; i++) {
        if (slots[i] != NO_SLOT)
            continue;
        slots[i] = cache_find(search->cache, table, plan->batch.row_keys[i]);
        if (slots[i] != NO_SLOT)
            pin_found(search, range, i, i + 1, plan->placement.touch);
        else
            range->missing++;
    }
}

static void find_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct row_search *search = context;
    struct row_range range = search->plan->ranges[index];
    uint32_t table = search->plan->tables[range.table].table->number;
    if (range.pinned && !range.missing)
        return;
    range.missing = 0;
    range.fills = range.pinned ? range.fills : 0;
    (range.pinned ? find_missing : find_all)(search, &range, table);
    range.pinned = true;
    range.touched |= search->plan->placement.touch;
    search->plan->ranges[index] = range;
}

static void add_up(struct plan *plan) {
    struct placement *placement = &plan->placement;
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        plan->tables[i].missing = 0;
    placement->missing = placement->first_missing = 0;
    placement->fills = 0;
    for (uint32_t i = 0; i < plan->range_count; i++) {
        plan->tables[plan->ranges[i].table].missing += plan->ranges[i].missing;
        placement->missing += plan->ranges[i].missing;
        placement->fills |= plan->ranges[i].fills;
    }
}

bool pins_are_current(const struct tiering *tiering, const struct plan *plan) {
    const struct placement *placement = &plan->placement;
    return placement->located &&
           (!placement->missing || placement->admissions == tiering->admissions);
}

bool pins_find(struct tiering *tiering, struct model *model, struct plan *plan) {
    struct placement *placement = &plan->placement;
    if (!placement->listed) {
        TAILQ_INSERT_TAIL(&tiering->pinning, plan, placement.link);
        placement->listed = true;
        placement->losses = model->rows.losses;
    }
    if (!placement->progress)
        placement->admissions = tiering->admissions;
    plan->batch.places_version++;
    placement->located =
        pool_spread_in_turns(tiering->pool, &placement->progress, plan->range_count,
                             (uint64_t)plan->batch.row_count * ROW_WORK, find_range,
                             &(struct row_search){&tiering->tiers[TIER_DEVICE], plan});
    if (!placement->located)
        return false;
    add_up(plan);
    placement->newest_fill = tiering->fills.last_number;
    placement->host_evictions = tiering->host_evictions;
    placement->last_write = model->rows.last_write;
    placement->demoted = tiering->demoted;
    return true;
}

/* ---- Releasing ---- */

static void unpin_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct row_search *search = context;
    struct row_range *range = &search->plan->ranges[index];
    const uint32_t *numbers = search->plan->placement.slots;
    struct slot *slots = search->cache->slots;
    for (uint32_t i = range->begin, end = range->pinned ? range->end : 0; i < end; i++) {
        uint32_t later = numbers[min_u64(i + 2 * AHEAD, end - 1)];
        prefetch_to_write(&slots[later == NO_SLOT ? 0 : later]);
        if (numbers[i] != NO_SLOT)
            slots[numbers[i]].pins--;
    }
    range->pinned = false;
}

void pins_begin_release(struct plan *plan) {
    plan->placement.located = false;
    plan->placement.progress = 0;
}

void pins_end_release(struct tiering *tiering, struct plan *plan) {
    TAILQ_REMOVE(&tiering->pinning, plan, placement.link);
    plan->placement.listed = false;
    note_release(tiering);
}

bool tiering_release_in_turns(struct tiering *tiering, struct plan *plan, uint32_t *progress) {
    if (!plan->placement.listed)
        return true;
    pins_begin_release(plan);
    if (!pool_spread_in_turns(tiering->pool, progress, plan->range_count, plan->batch.row_count / 2,
                              unpin_range,
                              &(struct row_search){&tiering->tiers[TIER_DEVICE], plan}))
        return false;
    pins_end_release(tiering, plan);
    return true;
}

void tiering_release(struct tiering *tiering, struct plan *plan) {
    for (uint32_t progress = 0; !tiering_release_in_turns(tiering, plan, &progress);) {
    }
}

embc_status tiering_pass_pins(struct tiering *tiering, struct plan *const *parts, uint32_t count,
                              struct plan *joined, embc_error *error) {
    struct placement *placement = &joined->placement;
    TRY(plan_make_placement(joined, error));
    for (uint32_t i = 0; i < count; i++) {
        const struct placement *part = &parts[i]->placement;
        if (!part->located || part->missing || part->fills ||
            part->losses != parts[0]->placement.losses)
            return EMBC_OK;
    }
    for (uint32_t i = 0, first = 0; i < count; first += parts[i++]->batch.row_count) {
        struct plan *part = parts[i];
        size_t rows = part->batch.row_count;
        memcpy(placement->slots + first, part->placement.slots, rows * sizeof *placement->slots);
        memcpy(placement->places + first, part->placement.places, rows * sizeof *placement->places);
        pins_begin_release(part);
        for (uint32_t range = 0; range < part->range_count; range++)
            part->ranges[range].pinned = false;
        pins_end_release(tiering, part);
    }
    for (uint32_t range = 0; range < joined->range_count; range++)
        joined->ranges[range].pinned = true;
    TAILQ_INSERT_TAIL(&tiering->pinning, joined, placement.link);
    placement->listed = placement->located = true;
    placement->losses = parts[0]->placement.losses;
    joined->batch.places_version++;
    return EMBC_OK;
}

bool pins_revoke(struct tiering *tiering, uint32_t count) {
    uint32_t revoked = 0;
    for (struct plan *plan = TAILQ_FIRST(&tiering->pinning), *next; plan && revoked < count;
         plan = next) {
        next = TAILQ_NEXT(plan, placement.link);
        if (!plan->placement.firm) {
            tiering_release(tiering, plan);
            revoked++;
        }
    }
    return revoked > 0;
}

bool pins_held_by_others(const struct tiering *tiering, const struct plan *plan) {
    const struct plan *first = TAILQ_FIRST(&tiering->pinning);
    return first && (first != plan || TAILQ_NEXT(first, placement.link));
}
