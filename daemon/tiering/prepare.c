/* What a claim does to its rows just before they are used. It queues copies of those that an open
 * checkpoint needs and that are about to change. Then it gives expired rows their initial values.
 * The kernels know nothing of admission, so waiting keys get theirs back likewise after a step. */
#include "daemon/model/row_count.h"
#include "daemon/tiering/internal.h"

/* A round of ranges. */
struct preparation {
    struct tiering *tiering;
    const struct claim *claim;
    const struct row_range *ranges;
    uint32_t range_count;
    uint32_t row_count;
    _Atomic uint32_t listed;
};

static void begin_round(struct preparation *round, struct tiering *tiering,
                        const struct claim *claim, uint32_t first_range) {
    const struct plan *plan = claim->plan;
    *round = (struct preparation){tiering, claim, .ranges = plan->ranges + first_range};
    uint32_t most = (uint32_t)max_u64(batch_rows(tiering, UINT32_MAX), RANGE_ROWS);
    for (const struct row_range *range = round->ranges;
         range < plan->ranges + plan->range_count && round->range_count < BATCH_LISTS &&
         range->end - round->ranges->begin <= most;
         range++) {
        round->range_count++;
        round->row_count = range->end - round->ranges->begin;
    }
}

static bool is_expired(const struct table *table, const struct slot *row) {
    return (row->flags & SLOT_EXISTS) && has_expired(&table->record.info, row->key, row->stamp);
}

static bool can_expire(const struct plan *plan) {
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        if (has_expired_rows(&plan->tables[i].table->record.info))
            return true;
    return false;
}

static void list_unsaved(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct preparation *round = context;
    const struct row_range *range = &round->ranges[index];
    const struct plan *plan = round->claim->plan;
    const struct table *table = plan->tables[range->table].table;
    const struct slot *slots = round->tiering->tiers[TIER_DEVICE].slots;
    const uint32_t *numbers = plan->placement.slots;
    bool changes = round->claim->purpose == CLAIM_CHANGE;
    uint8_t mark = checkpoint_mark(round->claim->model);
    uint32_t list[RANGE_ROWS];
    uint32_t count = 0;
    for (uint32_t i = range->begin; i < range->end; i++) {
        prefetch_line(&slots[numbers[min_u64(i + 2 * AHEAD, range->end - 1)]]);
        const struct slot *row = &slots[list[count] = numbers[i]];
        count += row->dirty == mark && (changes || is_expired(table, row));
    }
    memcpy(round->tiering->scratch->listed[TIER_DEVICE] + atomic_fetch_add(&round->listed, count),
           list, count * sizeof *list);
}

/* The claim leaves the gate while it waits for the store. What it has saved stays saved, unless
 * another checkpoint begins meanwhile, or a step makes more rows expire. */
static enum obstacle save_for_checkpoint(struct tiering *tiering, struct claim *claim) {
    const struct model *model = claim->model;
    uint64_t as_of =
        model->rows.checkpoints + (claim->purpose == CLAIM_CHANGE ? 0 : model->changes);
    claim->saved = claim->saved_as_of == as_of ? claim->saved : 0;
    claim->saved_as_of = as_of;
    while (claim->saved < claim->plan->range_count && checkpoint_has_rows(model)) {
        struct preparation round;
        begin_round(&round, tiering, claim, claim->saved);
        pool_spread(tiering->pool, round.range_count, round.row_count, list_unsaved, &round);
        struct slot_list list = {TIER_DEVICE, tiering->scratch->listed[TIER_DEVICE], round.listed};
        enum obstacle obstacle = eviction_queue_save(tiering, list, false);
        if (obstacle != OBSTACLE_NONE)
            return obstacle;
        claim->saved += round.range_count;
        if (pool_turn_is_over(tiering->pool))
            return OBSTACLE_TURN;
    }
    return OBSTACLE_NONE;
}

/* Such a row keeps its stamp and its dirty mark: it must still reach the store, or an older version
 * there could be taken for the newest. */
static void blank_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct preparation *round = context;
    const struct row_range *range = &round->ranges[index];
    const struct plan *plan = round->claim->plan;
    const struct table *table = plan->tables[range->table].table;
    struct slot *slots = round->tiering->tiers[TIER_DEVICE].slots;
    const uint32_t *numbers = plan->placement.slots;
    struct row_init *inits = round->tiering->scratch->inits + (range->begin - round->ranges->begin);
    uint32_t count = 0;
    for (uint32_t i = range->begin; has_expired_rows(&table->record.info) && i < range->end; i++) {
        prefetch_line(&slots[numbers[min_u64(i + 2 * AHEAD, range->end - 1)]]);
        struct slot *row = &slots[numbers[i]];
        if (is_expired(table, row)) {
            row->flags &= (uint8_t)~SLOT_EXISTS;
            inits[count++] = (struct row_init){plan->placement.places[i], row->key};
        }
    }
    round->tiering->scratch->init_lists[index] = (struct init_list){&table->layout, inits, count};
    round->listed += count;
}

static void list_waiting(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct preparation *round = context;
    const struct row_range *range = &round->ranges[index];
    const struct plan *plan = round->claim->plan;
    const struct table *table = plan->tables[range->table].table;
    const struct cache *cache = &round->tiering->tiers[TIER_DEVICE];
    const uint32_t *numbers = plan->placement.slots;
    struct row_init *inits = round->tiering->scratch->inits + (range->begin - round->ranges->begin);
    uint32_t count = 0;
    for (uint32_t i = range->begin; table->record.info.spec.admit_after && i < range->end; i++) {
        prefetch_line(&cache->slots[numbers[min_u64(i + 2 * AHEAD, range->end - 1)]]);
        if (goes_on_waiting(cache, table, numbers[i]))
            inits[count++] = (struct row_init){plan->placement.places[i], plan->batch.row_keys[i]};
    }
    round->tiering->scratch->init_lists[index] = (struct init_list){&table->layout, inits, count};
    round->listed += count;
}

/* Gives initial values to the rows that `list` chooses, in the ranges from `done` on. False if the
 * pool's turn ends first. */
static bool initialize_listed(struct tiering *tiering, struct claim *claim, pool_task *list,
                              uint32_t *done) {
    struct backend *backend = tiering->backend;
    while (*done < claim->plan->range_count) {
        struct preparation round;
        begin_round(&round, tiering, claim, *done);
        pool_spread(tiering->pool, round.range_count, round.row_count, list, &round);
        if (round.listed)
            backend->ops->initialize(backend, tiering->scratch->init_lists, round.range_count);
        *done += round.range_count;
        if (*done < claim->plan->range_count && pool_turn_is_over(tiering->pool))
            return false;
    }
    return true;
}

bool reset_waiting(struct tiering *tiering, struct claim *claim) {
    const struct plan *plan = claim->plan;
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        if (plan->tables[i].table->record.info.spec.admit_after)
            return initialize_listed(tiering, claim, list_waiting, &claim->reset);
    return true;
}

enum obstacle prepare_rows(struct tiering *tiering, struct claim *claim) {
    bool expires = can_expire(claim->plan);
    bool saves = !claim->blanked && (expires || claim->purpose == CLAIM_CHANGE);
    enum obstacle obstacle = saves ? save_for_checkpoint(tiering, claim) : OBSTACLE_NONE;
    if (obstacle != OBSTACLE_NONE || !expires)
        return obstacle;
    return initialize_listed(tiering, claim, blank_range, &claim->blanked) ? OBSTACLE_NONE
                                                                           : OBSTACLE_TURN;
}
