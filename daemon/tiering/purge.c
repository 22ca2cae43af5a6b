/* Ending tables: their rows leave both tiers without being saved. */
#include "daemon/tiering/internal.h"

void tiering_kill_table(struct tiering *tiering, struct table *table) {
    table->dead = true;
    tiering->purges++;
    tiering->changed = true;
}

static bool is_doomed(const struct tiering *tiering, const void *model, struct slot *row) {
    const struct table *table = table_of(tiering, row);
    return table->dead && table->model == model;
}

/* Revokes the pins on dead tables, and says whether any are firm. Their claims are about to fail,
 * or else to finish. */
static bool is_pinned(struct tiering *tiering, const struct model *model) {
    bool firm = false;
    for (struct plan *plan = TAILQ_FIRST(&tiering->pinning), *next; plan; plan = next) {
        next = TAILQ_NEXT(plan, placement.link);
        if (plan_check_tables(plan, NULL) == EMBC_OK || plan->tables[0].table->model != model)
            continue;
        firm |= plan->placement.firm;
        if (!plan->placement.firm)
            tiering_release(tiering, plan);
    }
    return firm;
}

static bool is_in_use(struct tiering *tiering, const struct model *model) {
    for (uint32_t i = 0; i < model->table_count; i++)
        if (model->tables[i]->dead && model->tables[i]->loading)
            return true;
    return is_pinned(tiering, model);
}

static bool has_dead_rows(const struct model *model) {
    for (uint32_t i = 0; i < model->table_count; i++) {
        const struct table *table = model->tables[i];
        if (table->dead && (table->cached_rows[TIER_DEVICE] || table->cached_rows[TIER_HOST]))
            return true;
    }
    return false;
}

/* A dead table's rows no longer move between the tiers, so one sweep finds them all. */
enum outcome tiering_purge(struct tiering *tiering, struct model *model, struct sweep *sweep) {
    if (!sweep->position) {
        sweep->last_write = sweep->last_write ? sweep->last_write : model->rows.last_write;
        if (is_in_use(tiering, model) || tiering->evictions.delivered < sweep->last_write)
            return OUTCOME_BLOCKED;
    }
    while (has_dead_rows(model)) {
        struct slot_list list =
            slots_sweep(tiering, &sweep->position, batch_rows(tiering, UINT32_MAX),
                        (struct row_test){is_doomed, model});
        while (list.count)
            slots_drop(tiering, slots_take_alike(tiering, &list));
        note_release(tiering);
        if (pool_turn_is_over(tiering->pool))
            return OUTCOME_PAUSED;
    }
    note_wake(tiering);
    model_remove_dead_tables(model);
    return OUTCOME_DONE;
}
