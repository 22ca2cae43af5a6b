#include "daemon/engine/purge.h"

#include "daemon/engine/state.h"

void purge_mark(struct table *table) {
    struct model *model = table->model;
    table->dead = true;
    model->purge = (struct sweep){0};
    model->engine->claims.drops++;
    model->engine->moved = true;
}

static bool is_doomed(const struct model *model, const struct slot *row) {
    const struct table *table = table_of(model->engine, row);
    return table->dead && table->model == model;
}

static bool drop_slot(void *context, enum tier tier, uint32_t slot) {
    struct model *model = context;
    struct cache *cache = &model->engine->tiers[tier];
    if (is_doomed(model, &cache->slots[slot])) {
        discard_row(model->engine, &cache->slots[slot]);
        cache_drop(cache, slot);
    }
    return true;
}

static void cancel_departure(void *context, struct slot *row) {
    struct model *model = context;
    if (is_doomed(model, row)) {
        discard_row(model->engine, row);
        row->table = 0;
    }
}

/* A dead table's rows no longer move between the tiers, so one sweep finds them all. */
bool purge_advance(struct job *job) {
    struct model *model = job->model;
    struct engine *engine = job->engine;
    if (!model->table_count)
        return true;
    for (uint32_t i = 0; i < model->table_count; i++)
        if (model->tables[i]->dead && model->tables[i]->loading)
            return false;
    if (sweep_slice(engine, &model->purge, drop_slot, model) != SWEEP_DONE) {
        job_yield(job, job->phase);
        return false;
    }
    outflow_visit(engine, cancel_departure, model);
    outflow_unblock(engine);
    engine->claims.releases++;
    engine->moved = true;
    model_remove_dead_tables(model);
    return true;
}
