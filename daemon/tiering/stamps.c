/* What the host notes when rows change: stamps, dirty marks and row counts. */
#include "daemon/model/row_count.h"
#include "daemon/tiering/internal.h"
#include "daemon/tiering/pins.h"
#include "protocol/base/fault.h"

struct stamping {
    struct slot *slots;
    const struct claim *claim;
    const uint64_t *stamps; /* by row; NULL in a step, whose rows get their table's step count */
};

/* Rows are counted by stamp, so each leaves the count and comes back as new. */
static void stamp_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct stamping stamping = *(struct stamping *)context;
    const struct plan *plan = stamping.claim->plan;
    struct model_rows *of_model = &stamping.claim->model->rows;
    struct row_range *range = &plan->ranges[index];
    struct table *table = plan->tables[range->table].table;
    struct table_record *record = &table->record;
    const uint32_t *numbers = plan->placement.slots;
    uint64_t step = record->info.step;
    uint8_t mark = of_model->mark;
    uint64_t old_stamps[RANGE_ROWS];
    uint32_t existed = 0;
    uint64_t dirtied = 0;
    for (uint32_t i = range->begin, end = range->end; i < end; i++) {
        prefetch_to_write(&stamping.slots[numbers[min_u64(i + 2 * AHEAD, end - 1)]]);
        struct slot *row = &stamping.slots[numbers[i]];
        old_stamps[existed] = row->stamp;
        existed += row->flags & SLOT_EXISTS;
        dirtied += !row->dirty;
        row->stamp = stamping.stamps ? stamping.stamps[i] : step;
        row->dirty = mark;
        row->flags |= SLOT_EXISTS;
        row->pins--;
    }
    range->pinned = false;
    row_count_remove(&record->info, record->rows_by_stamp, old_stamps, existed);
    for (uint32_t i = range->begin; stamping.stamps && i < range->end; i++)
        row_count_add(&record->info, record->rows_by_stamp, stamping.stamps[i], 1);
    if (!stamping.stamps)
        row_count_add(&record->info, record->rows_by_stamp, step, range->end - range->begin);
    if (dirtied) {
        shared_add(&of_model->dirty_counts[mark], dirtied);
        shared_add(&of_model->dirty_bytes, dirtied * table->layout.slot_bytes);
    }
}

bool claim_note_step(struct tiering *tiering, struct claim *claim) {
    struct plan *plan = claim->plan;
    for (uint32_t i = 0; !claim->noted && i < plan->batch.table_count; i++)
        model_advance_table(plan->tables[i].table, plan->tables[i].table->record.info.step + 1);
    pins_begin_release(plan);
    if (!pool_spread_in_turns(tiering->pool, &claim->noted, plan->range_count,
                              plan->batch.row_count, stamp_range,
                              &(struct stamping){tiering->tiers[TIER_DEVICE].slots, claim, NULL}))
        return false;
    pins_end_release(tiering, plan);
    if (fault_sabotaged("dirty-count"))
        claim->model->rows.dirty_counts[claim->model->rows.mark]++;
    return true;
}

void claim_note_writes(struct tiering *tiering, const struct claim *claim, const uint64_t *stamps) {
    struct plan *plan = claim->plan;
    pins_begin_release(plan);
    pool_spread(tiering->pool, plan->range_count, plan->batch.row_count, stamp_range,
                &(struct stamping){tiering->tiers[TIER_DEVICE].slots, claim, stamps});
    pins_end_release(tiering, plan);
}

bool claim_stamp_of(const struct tiering *tiering, const struct claim *claim, uint32_t row,
                    uint64_t *stamp) {
    const struct slot *slot = &tiering->tiers[TIER_DEVICE].slots[claim->plan->placement.slots[row]];
    *stamp = slot->stamp;
    return slot->flags & SLOT_EXISTS;
}
