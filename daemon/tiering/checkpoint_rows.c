/* The rows of a checkpoint: see invariant 8. A row goes to the store just before a claim changes
 * it (claim.c), when it is evicted (eviction_queue.c), or else when the sweep here comes by. */
#include "daemon/tiering/internal.h"

struct checkpoint_sweep {
    struct tiering *tiering;
    struct model *model;
    uint64_t headroom_bytes; /* what it may still put into the write-back buffer */
};

bool copy_for_checkpoint(struct tiering *tiering, uint32_t slot) {
    if (!eviction_queue_add(tiering, slot, false))
        return false;
    tiering->tiers[TIER_DEVICE].slots[slot].dirty = 0;
    return true;
}

embc_status tiering_may_checkpoint(struct tiering *tiering, const struct model *model, bool *ready,
                                   embc_error *error) {
    *ready = tiering->evictions.delivered >= model->dirty.barrier;
    return *ready ? EMBC_OK : eviction_queue_health(tiering, error);
}

void tiering_begin_checkpoint(struct model *model) {
    store_begin_checkpoint(model->store);
    model->dirty.mark = checkpoint_mark(model);
}

static bool is_needed(const struct checkpoint_sweep *sweep, const struct slot *row) {
    return is_for_checkpoint(sweep->model, row) &&
           table_of(sweep->tiering, row)->model == sweep->model;
}

static bool save_slot(void *context, enum tier tier, uint32_t slot) {
    struct checkpoint_sweep *sweep = context;
    struct tiering *tiering = sweep->tiering;
    struct slot *row = &tiering->tiers[tier].slots[slot];
    if (!is_needed(sweep, row))
        return true;
    if (!sweep->headroom_bytes)
        return false;
    const struct table *table = table_of(tiering, row);
    sweep->headroom_bytes -= min_u64(sweep->headroom_bytes, table->layout.slot_bytes);
    return tier == TIER_DEVICE ? copy_for_checkpoint(tiering, slot)
                               : save_row(tiering, row, host_row(tiering, slot, table));
}

/* One pass finds all rows, because it takes the RAM tier first. A row that the checkpoint needs can
 * move from there to the first tier, but one that moves the other way is saved on its way. */
enum sweep_end tiering_save_checkpoint(struct tiering *tiering, struct model *model,
                                       struct sweep *position) {
    if (!checkpoint_has_rows(model))
        return SWEEP_DONE;
    struct store_write probe = {
        .count = 1 << 16, .largest_size = 1024, .for_checkpoint = true, .background = true};
    store_reserve(model->store, &probe);
    uint64_t headroom_bytes = (uint64_t)probe.count * probe.largest_size;
    probe.count = 0;
    store_put(model->store, &probe, NULL);
    struct checkpoint_sweep sweep = {
        tiering, model, headroom_bytes - min_u64(headroom_bytes, tiering->evictions.bytes)};
    struct sweep before = *position;
    enum sweep_end end = sweep_slice(tiering, position, save_slot, &sweep);
    eviction_queue_flush(tiering);
    bool got_on = before.slot != position->slot || before.tiers_done != position->tiers_done;
    return end == SWEEP_PAUSED || got_on ? SWEEP_PAUSED : SWEEP_BLOCKED;
}

static void renew_mark(void *context, struct slot *row) {
    const struct checkpoint_sweep *sweep = context;
    if (is_needed(sweep, row))
        row->dirty = sweep->model->dirty.mark;
}

static bool renew_slot(void *context, enum tier tier, uint32_t slot) {
    const struct checkpoint_sweep *sweep = context;
    renew_mark(context, &sweep->tiering->tiers[tier].slots[slot]);
    return true;
}

/* Afterwards a row's slot and its copy in the queue can have the same mark. The next checkpoint
 * would save both, so the barrier makes it wait until those copies are delivered. */
void tiering_abandon_checkpoint(struct tiering *tiering, struct model *model) {
    struct checkpoint_sweep sweep = {tiering, model, 0};
    struct sweep position = {0};
    while (sweep_slice(tiering, &position, renew_slot, &sweep) != SWEEP_DONE) {
    }
    eviction_queue_visit(tiering, renew_mark, &sweep);
    struct dirty_rows *dirty = &model->dirty;
    dirty->counts[dirty->mark] += dirty->counts[checkpoint_mark(model)];
    dirty->counts[checkpoint_mark(model)] = 0;
    dirty->barrier = tiering->evictions.added;
}
