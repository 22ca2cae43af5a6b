/* What the host notes when rows change: stamps, dirty marks and row counts. */
#include "daemon/model/row_count.h"
#include "daemon/tiering/internal.h"
#include "protocol/base/fault.h"

enum { AHEAD = 32 };

struct stamping {
    struct slot *slots;
    const struct plan *plan;
    uint8_t mark;
};

static void stamp_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct stamping stamping = *(struct stamping *)context;
    struct row_range *range = &stamping.plan->ranges[index];
    const uint32_t *numbers = stamping.plan->placement.slots;
    uint64_t stamp = stamping.plan->tables[range->table].table->record.info.step;
    uint32_t existed = 0;
    uint32_t dirtied = 0;
    for (uint32_t i = range->begin, end = range->end; i < end; i++) {
        __builtin_prefetch(&stamping.slots[numbers[min_u64(i + AHEAD, end - 1)]], 1);
        struct slot *row = &stamping.slots[numbers[i]];
        existed += (row->flags & SLOT_EXISTS) != 0;
        dirtied += !row->dirty;
        row->stamp = stamp;
        row->dirty = stamping.mark;
        row->flags |= SLOT_EXISTS;
    }
    range->counts[0] = existed;
    range->counts[1] = dirtied;
}

/* With expiry, rows are counted by stamp, so each leaves the count and comes back as new. */
static void uncount(struct slot *slots, const struct plan *plan, uint32_t index) {
    struct table_record *record = &plan->tables[index].table->record;
    const struct batch_table *table = &plan->batch.tables[index];
    for (uint32_t i = table->first_row; i < table->first_row + table->row_count; i++) {
        struct slot *row = &slots[plan->placement.slots[i]];
        if (row->flags & SLOT_EXISTS)
            row_count_remove(&record->info, record->rows_by_stamp, row->stamp);
        row->flags &= (uint8_t)~SLOT_EXISTS;
    }
}

void claim_note_step(struct tiering *tiering, const struct claim *claim) {
    struct model *model = claim->model;
    const struct plan *plan = claim->plan;
    struct stamping stamping = {tiering->tiers[TIER_DEVICE].slots, plan, model->dirty.mark};
    for (uint32_t i = 0; i < plan->batch.table_count; i++) {
        struct table *table = plan->tables[i].table;
        if (table->record.rows_by_stamp)
            uncount(stamping.slots, plan, i);
        model_advance_table(table, table->record.info.step + 1);
    }
    spread(tiering->pool, plan->range_count, plan->batch.row_count, stamp_range, &stamping);
    for (const struct row_range *range = plan->ranges; range < plan->ranges + plan->range_count;
         range++) {
        struct table_record *record = &plan->tables[range->table].table->record;
        row_count_add(&record->info, record->rows_by_stamp, record->info.step,
                      range->end - range->begin - range->counts[0]);
        model->dirty.counts[stamping.mark] += range->counts[1];
    }
    if (fault_sabotaged("dirty-count"))
        model->dirty.counts[stamping.mark]++;
}

static struct slot *slot_of(const struct tiering *tiering, const struct claim *claim,
                            uint32_t row) {
    return &tiering->tiers[TIER_DEVICE].slots[claim->plan->placement.slots[row]];
}

bool claim_stamp_of(const struct tiering *tiering, const struct claim *claim, uint32_t row,
                    uint64_t *stamp) {
    const struct slot *slot = slot_of(tiering, claim, row);
    *stamp = slot->stamp;
    return slot->flags & SLOT_EXISTS;
}

void claim_note_write(struct tiering *tiering, const struct claim *claim, uint32_t index,
                      uint64_t stamp) {
    struct model *model = claim->model;
    struct slot *row = slot_of(tiering, claim, index);
    struct table_record *record = &table_of(tiering, row)->record;
    if (row->flags & SLOT_EXISTS)
        row_count_remove(&record->info, record->rows_by_stamp, row->stamp);
    row_count_add(&record->info, record->rows_by_stamp, stamp, 1);
    model->dirty.counts[model->dirty.mark] += !row->dirty;
    row->stamp = stamp;
    row->dirty = model->dirty.mark;
    row->flags |= SLOT_EXISTS;
}
