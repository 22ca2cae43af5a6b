#include "daemon/engine/cut.h"

#include "daemon/engine/state.h"
#include "protocol/base/fault.h"

#include <stdlib.h>

bool cut_copy_row(struct engine *engine, uint32_t slot) {
    if (!outflow_add(engine, slot, false))
        return false;
    engine->tiers[TIER_DEVICE].slots[slot].dirty = 0;
    return true;
}

/* ---- Giving up ---- */

static void renew_mark(void *context, struct slot *row) {
    struct model *model = context;
    if (in_cut(&model->cut, row) && table_of(model->engine, row)->model == model)
        row->dirty = model->cut.mark;
}

static bool renew_slot(void *context, enum tier tier, uint32_t slot) {
    struct model *model = context;
    renew_mark(model, &model->engine->tiers[tier].slots[slot]);
    return true;
}

static embc_status abandon_in_store(struct job *job) {
    store_abandon_checkpoint(job->model->store);
    return job->error.status;
}

/* The rows that it did not get stay dirty, for the next cut. A key may now be both in the outflow
 * and in a slot with one mark, so that cut has to let the outflow drain first. */
static embc_status abandon(struct job *job) {
    struct model *model = job->model;
    struct cut *cut = &model->cut;
    struct sweep sweep = {0};
    while (sweep_slice(job->engine, &sweep, renew_slot, model) != SWEEP_DONE) {
    }
    outflow_visit(job->engine, renew_mark, model);
    cut->dirty_rows[cut->mark] += cut->dirty_rows[MARKS_TOGETHER - cut->mark];
    cut->dirty_rows[MARKS_TOGETHER - cut->mark] = 0;
    cut->barrier = job->engine->outflow.added;
    return job_offload(job, abandon_in_store, job_conclude);
}

/* ---- The sweep ---- */

static bool save_slot(void *context, enum tier tier, uint32_t slot) {
    struct model *model = context;
    struct engine *engine = model->engine;
    struct slot *row = &engine->tiers[tier].slots[slot];
    if (!in_cut(&model->cut, row))
        return true;
    const struct table *table = table_of(engine, row);
    if (table->model != model)
        return true;
    if (!model->cut.spare_bytes)
        return false;
    model->cut.spare_bytes -= min_u64(model->cut.spare_bytes, table->layout.slot_bytes);
    return tier == TIER_DEVICE ? cut_copy_row(engine, slot)
                               : save_row(engine, row, host_row(engine, slot, table));
}

/* The RAM tier comes first: a row of the cut can leave it for the first tier, but never enter it.
 */
static embc_status sweep_rows(struct job *job) {
    struct engine *engine = job->engine;
    struct cut *cut = &job->model->cut;
    if (!cut_has_rows(cut)) {
        fault_point("cut_rows_put");
        return job_next(job, job->model->then);
    }
    uint64_t spare_bytes = storage_headroom_bytes(engine->storage);
    cut->spare_bytes = spare_bytes - min_u64(spare_bytes, engine->outflow.bytes);
    struct sweep before = cut->sweep;
    enum sweep_end end = sweep_slice(engine, &cut->sweep, save_slot, job->model);
    outflow_flush(engine);
    if (end == SWEEP_PAUSED || before.slot != cut->sweep.slot ||
        before.tiers_done != cut->sweep.tiers_done) {
        fault_point("cut_sweeping");
        return job_yield(job, sweep_rows);
    }
    return storage_health(engine->storage, &job->error) == EMBC_OK ? EMBC_OK : abandon(job);
}

static embc_status begin(struct job *job) {
    struct model *model = job->model;
    struct cut *cut = &model->cut;
    if (job->engine->outflow.delivered < cut->barrier)
        return outflow_health(job->engine, &job->error);
    free(cut->catalog.bytes);
    cut->catalog = (struct catalog){0};
    TRY(model_encode(model, &cut->catalog, &job->error));
    store_begin_checkpoint(model->store);
    cut->mark = MARKS_TOGETHER - cut->mark;
    cut->changes = model->changes;
    cut->sweep = (struct sweep){0};
    fault_point("cut_begun");
    connection_step_aside(job);
    return job_next(job, sweep_rows);
}

embc_status cut_take(struct job *job, job_phase *then) {
    /* A fault that has just been cleared must not fail it. */
    storage_retry(job->engine->storage);
    job->model->then = then;
    return job_next(job, begin);
}
