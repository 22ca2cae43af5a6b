/* Dropping the cached copies of rows that are about to change in the store, behind the cache. */
#include "daemon/model/key_filter.h"
#include "daemon/tiering/internal.h"

#include <assert.h>

#define FIRST_TIER (UINT64_C(1) << 32) /* its first position in a sweep */

struct outdated {
    const struct model *model;
    const struct key_filter *keys;
};

static bool is_outdated(const struct tiering *tiering, const void *context, struct slot *row) {
    const struct outdated *outdated = context;
    const struct table *table = table_of(tiering, row);
    if (table->model != outdated->model)
        return false;
    assert(!row->dirty && !row->pins);
    return table->replaced || key_filter_may_have(outdated->keys, table->record.store_id, row->key);
}

static bool let_go(struct tiering *tiering, const struct model *model) {
    for (uint32_t i = 0; i < model->table_count; i++)
        if (model->tables[i]->loading)
            return false;
    for (struct plan *plan = TAILQ_FIRST(&tiering->pinning), *next; plan; plan = next) {
        next = TAILQ_NEXT(plan, placement.link);
        if (plan->batch.table_count && plan->tables[0].table->model == model)
            tiering_release(tiering, plan);
    }
    return true;
}

/* The claims of other models may still demote its rows, so the first tier is swept first. */
enum outcome tiering_forget(struct tiering *tiering, struct model *model,
                            const struct key_filter *keys, struct sweep *sweep) {
    model->rows.forgetting = true;
    if (!let_go(tiering, model))
        return OUTCOME_BLOCKED;
    for (uint64_t *swept = &sweep->position;;) {
        /* The position with its two halves swapped. */
        uint64_t position = *swept ^ FIRST_TIER;
        enum tier tier = position & FIRST_TIER ? TIER_DEVICE : TIER_HOST;
        if ((uint32_t)position >= cache_slot_end(&tiering->tiers[tier])) {
            if (tier == TIER_HOST)
                return OUTCOME_DONE;
            *swept = FIRST_TIER;
            continue;
        }
        struct slot_list list =
            slots_sweep(tiering, &position, batch_rows(tiering, UINT32_MAX),
                        (struct row_test){is_outdated, &(struct outdated){model, keys}});
        *swept = position ^ FIRST_TIER;
        while (list.count)
            slots_drop(tiering, slots_take_alike(tiering, &list));
        note_release(tiering);
        if (pool_turn_is_over(tiering->pool))
            return OUTCOME_PAUSED;
    }
}

void tiering_end_forgetting(struct tiering *tiering, struct model *model) {
    model->rows.forgetting = false;
    note_wake(tiering);
}
