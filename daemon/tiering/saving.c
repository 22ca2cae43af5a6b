/* The sweeps that save dirty rows while they stay cached: for a checkpoint (invariant 8), and to
 * write back early. A checkpoint's row can also go to the store just before a claim changes it
 * (prepare.c), or when it is evicted (room.c). */
#include "daemon/tiering/internal.h"

/* Saves a round of the rows that pass, and moves the position on if it saved them all. Rows move
 * between the tiers behind a sweep, so it goes round for as long as the caller finds any left. */
static enum obstacle save_some(struct tiering *tiering, uint64_t *position, uint32_t enough,
                               struct row_test test, bool background) {
    uint64_t reached = *position < slots_sweep_end(tiering) ? *position : 0;
    enum obstacle obstacle =
        eviction_queue_save(tiering, slots_sweep(tiering, &reached, enough, test), background);
    if (obstacle == OBSTACLE_NONE)
        *position = reached;
    return obstacle;
}

/* ---- Checkpoints ---- */

bool tiering_may_checkpoint(struct tiering *tiering, struct model *model) {
    bool was_draining = model->rows.draining;
    model->rows.draining = tiering->evictions.delivered < model->rows.last_write;
    if (was_draining && !model->rows.draining)
        note_wake(tiering);
    return !model->rows.draining;
}

void tiering_begin_checkpoint(struct model *model) {
    store_begin_checkpoint(model->store);
    model->rows.mark = checkpoint_mark(model);
    model->rows.checkpoints++;
}

static bool is_for_checkpoint(const struct tiering *tiering, const void *model, struct slot *row) {
    return row->dirty == checkpoint_mark(model) && table_of(tiering, row)->model == model;
}

enum outcome tiering_save_checkpoint(struct tiering *tiering, struct model *model,
                                     struct sweep *sweep) {
    while (checkpoint_has_rows(model)) {
        if (is_held_up(tiering, &sweep->holdup))
            return OUTCOME_BLOCKED;
        enum obstacle obstacle = save_some(tiering, &sweep->position, TRANSFER_ROWS,
                                           (struct row_test){is_for_checkpoint, model}, true);
        if (obstacle == OBSTACLE_NONE && pool_turn_is_over(tiering->pool))
            obstacle = OBSTACLE_TURN;
        enum outcome outcome = hold_up(tiering, &sweep->holdup, obstacle);
        if (outcome != OUTCOME_DONE)
            return outcome;
    }
    sweep->holdup.obstacle = OBSTACLE_NONE;
    sweep->last_write = sweep->last_write ? sweep->last_write : model->rows.last_write;
    return tiering->evictions.delivered >= sweep->last_write ? OUTCOME_DONE : OUTCOME_BLOCKED;
}

static bool renew_mark(const struct tiering *tiering, const void *model, struct slot *row) {
    if (is_for_checkpoint(tiering, model, row))
        row->dirty = ((const struct model *)model)->rows.mark;
    return false;
}

void tiering_abandon_checkpoint(struct tiering *tiering, struct model *model) {
    for (uint64_t position = 0; position < slots_sweep_end(tiering);)
        slots_sweep(tiering, &position, BATCH_ROWS, (struct row_test){renew_mark, model});
    model->rows.dirty_counts[model->rows.mark] += model->rows.dirty_counts[checkpoint_mark(model)];
    model->rows.dirty_counts[checkpoint_mark(model)] = 0;
    note_wake(tiering);
}

/* ---- Early write-back ---- */

static bool is_dirty(const struct tiering *tiering, const void *model, struct slot *row) {
    return row->dirty && table_of(tiering, row)->model == model && !table_of(tiering, row)->dead;
}

static bool has_dead_table(const struct model *model) {
    for (uint32_t i = 0; i < model->table_count; i++)
        if (model->tables[i]->dead)
            return true;
    return false;
}

/* It goes by a hand over the slots, so a hot row is written once in each turn of that. The rows of
 * a dead table are about to go, and are not waited for. */
enum obstacle tiering_write_back(struct tiering *tiering, struct model *model,
                                 uint64_t more_bytes) {
    uint64_t share = tiering->size_bytes[TIER_HOST] + tiering->size_bytes[TIER_DEVICE] / 8 * 7;
    uint64_t limit = share - min_u64(share, more_bytes);
    struct model_rows *rows = &model->rows;
    while (rows->dirty_bytes > limit && !has_dead_table(model)) {
        uint64_t count = rows->dirty_counts[FIRST_MARK] + rows->dirty_counts[MARK_END - 1];
        uint64_t excess = divide_up(rows->dirty_bytes - limit, rows->dirty_bytes / count);
        enum obstacle obstacle =
            save_some(tiering, &rows->write_back_hand, (uint32_t)min_u64(excess, TRANSFER_ROWS),
                      (struct row_test){is_dirty, model}, false);
        if (obstacle != OBSTACLE_NONE)
            return obstacle;
        if (rows->dirty_bytes > limit && pool_turn_is_over(tiering->pool))
            return OBSTACLE_TURN;
    }
    return OBSTACLE_NONE;
}
