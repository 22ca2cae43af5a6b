/* Ending tables: their rows leave both tiers and the eviction queue without being saved. */
#include "daemon/tiering/internal.h"

struct purge {
    struct tiering *tiering;
    const struct model *model;
};

void tiering_kill_table(struct tiering *tiering, struct table *table) {
    table->dead = true;
    tiering->claims.purges++;
    tiering->changed = true;
}

static bool is_doomed(const struct purge *purge, const struct slot *row) {
    const struct table *table = table_of(purge->tiering, row);
    return table->dead && table->model == purge->model;
}

static bool drop_slot(void *context, enum tier tier, uint32_t slot) {
    const struct purge *purge = context;
    struct cache *cache = &purge->tiering->tiers[tier];
    if (is_doomed(purge, &cache->slots[slot])) {
        discard_row(purge->tiering, &cache->slots[slot]);
        cache_drop(cache, slot);
    }
    return true;
}

static void cancel_victim(void *context, struct slot *row) {
    const struct purge *purge = context;
    if (is_doomed(purge, row)) {
        discard_row(purge->tiering, row);
        row->table = 0;
    }
}

/* A dead table's rows no longer move between the tiers, so one sweep finds them all. */
enum sweep_end tiering_purge(struct tiering *tiering, struct model *model, struct sweep *sweep) {
    if (!model->table_count)
        return SWEEP_DONE;
    for (uint32_t i = 0; i < model->table_count; i++)
        if (model->tables[i]->dead && model->tables[i]->loading)
            return SWEEP_BLOCKED;
    struct purge purge = {tiering, model};
    if (sweep_slice(tiering, sweep, drop_slot, &purge) != SWEEP_DONE)
        return SWEEP_PAUSED;
    eviction_queue_visit(tiering, cancel_victim, &purge);
    tiering_unblock(tiering);
    tiering->claims.releases++;
    tiering->changed = true;
    model_remove_dead_tables(model);
    return SWEEP_DONE;
}
