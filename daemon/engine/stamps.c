#include "daemon/engine/stamps.h"

#include "daemon/engine/census.h"
#include "daemon/engine/state.h"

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
    const uint32_t *numbers = stamping.plan->slots;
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
        struct slot *row = &slots[plan->slots[i]];
        if (row->flags & SLOT_EXISTS)
            census_remove(&record->info, record->census, row->stamp);
        row->flags &= (uint8_t)~SLOT_EXISTS;
    }
}

void stamp_step(struct model *model, struct plan *plan) {
    struct stamping stamping = {model->engine->tiers[TIER_DEVICE].slots, plan, model->cut.mark};
    for (uint32_t i = 0; i < plan->batch.table_count; i++) {
        struct table *table = plan->tables[i].table;
        if (table->record.census)
            uncount(stamping.slots, plan, i);
        model_advance_table(table, table->record.info.step + 1);
    }
    spread(model->engine->pool, plan->range_count, plan->batch.row_count, stamp_range, &stamping);
    for (const struct row_range *range = plan->ranges; range < plan->ranges + plan->range_count;
         range++) {
        struct table_record *record = &plan->tables[range->table].table->record;
        census_add(&record->info, record->census, record->info.step,
                   range->end - range->begin - range->counts[0]);
        model->cut.dirty_rows[stamping.mark] += range->counts[1];
    }
}

void stamp_written(struct table *table, uint32_t slot, uint64_t stamp) {
    struct model *model = table->model;
    struct table_record *record = &table->record;
    struct slot *row = &model->engine->tiers[TIER_DEVICE].slots[slot];
    if (row->flags & SLOT_EXISTS)
        census_remove(&record->info, record->census, row->stamp);
    census_add(&record->info, record->census, stamp, 1);
    model->cut.dirty_rows[model->cut.mark] += !row->dirty;
    row->stamp = stamp;
    row->dirty = model->cut.mark;
    row->flags |= SLOT_EXISTS;
}
