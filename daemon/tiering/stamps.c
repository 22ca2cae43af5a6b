/* What the host notes when rows change: stamps, dirty marks, absences and row counts. */
#include "daemon/model/row_count.h"
#include "daemon/tiering/internal.h"
#include "daemon/tiering/pins.h"
#include "protocol/base/fault.h"

struct stamping {
    struct cache *cache;
    const struct claim *claim;
    const uint64_t *stamps; /* by row; NULL in a step, whose rows get their table's step count */
};

static void count_dirtied(struct table *table, uint64_t rows) {
    struct model_rows *of_model = &table->model->rows;
    if (!rows)
        return;
    shared_add(&of_model->dirty_counts[of_model->mark], rows);
    shared_add(&of_model->dirty_bytes, rows * table->layout.slot_bytes);
}

/* A step's rows in a plain table. Rows are counted by stamp, so each leaves the count and comes
 * back as new. */
static void stamp_plainly(const struct stamping *stamping, const struct row_range *range,
                          struct table *table, struct count_changes *changes) {
    struct slot *slots = stamping->cache->slots;
    const uint32_t *numbers = stamping->claim->plan->placement.slots;
    uint64_t step = table->record.info.step;
    uint8_t mark = table->model->rows.mark;
    uint64_t old_stamps[RANGE_ROWS];
    uint32_t existed = 0;
    uint64_t dirtied = 0;
    for (uint32_t i = range->begin, end = range->end; i < end; i++) {
        prefetch_to_write(&slots[numbers[min_u64(i + 2 * AHEAD, end - 1)]]);
        struct slot *row = &slots[numbers[i]];
        old_stamps[existed] = row->stamp;
        existed += row->flags & SLOT_EXISTS;
        dirtied += !row->dirty;
        row->stamp = step;
        row->dirty = mark;
        row->flags = SLOT_EXISTS;
        row->pins--;
    }
    count_changes_renew(changes, old_stamps, existed, range->end - range->begin);
    count_fate(table, FATE_ADMITTED, range->end - range->begin - existed);
    count_dirtied(table, dirtied);
}

/* A key that goes on waiting keeps the number of its last deletion, which a delta may still need.
 */
static void stamp_with_counts(const struct stamping *stamping, const struct row_range *range,
                              struct table *table, struct count_changes *changes) {
    struct cache *cache = stamping->cache;
    const uint32_t *numbers = stamping->claim->plan->placement.slots;
    uint64_t dirtied = 0, admitted = 0, expired = 0;
    for (uint32_t i = range->begin, end = range->end; i < end; i++) {
        prefetch_to_write(&cache->slots[numbers[min_u64(i + 2 * AHEAD, end - 1)]]);
        uint32_t slot = numbers[i];
        struct slot *row = &cache->slots[slot];
        bool existed = row->flags & SLOT_EXISTS;
        bool waits = !stamping->stamps && goes_on_waiting(cache, table, slot);
        uint32_t count = waiting_count(cache, table, slot);
        if (existed || count)
            count_changes_add(changes, existed ? COUNTED_ROWS : COUNTED_WAITING, row->key,
                              row->stamp, -1);
        if (waits)
            cache->absences[slot] = (struct absence){
                count + 1, row->flags & SLOT_ABSENT ? cache->absences[slot].deletion : 0};
        bool too_old =
            stamping->stamps && has_expired(&table->record.info, row->key, stamping->stamps[i]);
        admitted += !existed && !waits && !too_old;
        expired += existed && too_old;
        dirtied += !row->dirty;
        row->stamp = stamping->stamps ? stamping->stamps[i] : table->record.info.step;
        row->dirty = table->model->rows.mark;
        row->flags = waits ? SLOT_ABSENT : SLOT_EXISTS;
        row->pins--;
        count_changes_add(changes, waits ? COUNTED_WAITING : COUNTED_ROWS, row->key, row->stamp, 1);
    }
    count_fate(table, FATE_ADMITTED, admitted);
    count_fate(table, FATE_EXPIRED, expired);
    count_dirtied(table, dirtied);
}

static void stamp_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct stamping *stamping = context;
    struct row_range *range = &stamping->claim->plan->ranges[index];
    struct table *table = stamping->claim->plan->tables[range->table].table;
    struct count_changes changes;
    count_changes_begin(&changes, &table->record);
    if (!stamping->stamps && is_plain(&table->record.info))
        stamp_plainly(stamping, range, table, &changes);
    else
        stamp_with_counts(stamping, range, table, &changes);
    count_changes_apply(&changes);
    range->pinned = false;
}

uint32_t claim_count_waiting(const struct tiering *tiering, const struct claim *claim,
                             uint32_t table) {
    const struct plan *plan = claim->plan;
    const uint32_t *numbers = plan->placement.slots + plan->batch.tables[table].first_row;
    uint32_t count = 0;
    for (uint32_t i = 0; i < plan->batch.tables[table].row_count; i++)
        count +=
            goes_on_waiting(&tiering->tiers[TIER_DEVICE], plan->tables[table].table, numbers[i]);
    return count;
}

bool claim_note_step(struct tiering *tiering, struct claim *claim) {
    struct plan *plan = claim->plan;
    if (!reset_waiting(tiering, claim))
        return false;
    for (uint32_t i = 0; !claim->noted && i < plan->batch.table_count; i++)
        row_count_open_step(&plan->tables[i].table->record, plan->batch.tables[i].row_count);
    pins_begin_release(plan);
    if (!pool_spread_in_turns(tiering->pool, &claim->noted, plan->range_count,
                              plan->batch.row_count, stamp_range,
                              &(struct stamping){&tiering->tiers[TIER_DEVICE], claim, NULL}))
        return false;
    pins_end_release(tiering, plan);
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        model_close_step(plan->tables[i].table);
    if (fault_sabotaged("dirty-count"))
        claim->model->rows.dirty_counts[claim->model->rows.mark]++;
    return true;
}

void claim_note_writes(struct tiering *tiering, const struct claim *claim, const uint64_t *stamps) {
    struct plan *plan = claim->plan;
    pins_begin_release(plan);
    pool_spread(tiering->pool, plan->range_count, plan->batch.row_count, stamp_range,
                &(struct stamping){&tiering->tiers[TIER_DEVICE], claim, stamps});
    pins_end_release(tiering, plan);
}

/* The slot stays, with the key's initial value, since tickets and prefetches may have pinned it. */
bool claim_delete_rows(struct tiering *tiering, const struct claim *claim) {
    const struct plan *plan = claim->plan;
    struct table *table = plan->tables[0].table;
    struct cache *cache = &tiering->tiers[TIER_DEVICE];
    uint64_t dirtied = 0, earlier_deletions = table->record.info.deletions;
    uint32_t rows = 0;
    for (uint32_t i = 0; i < plan->batch.row_count; i++) {
        uint32_t slot = plan->placement.slots[i];
        struct slot *row = &cache->slots[slot];
        struct stored_row old = {.size = row->flags & SLOT_EXISTS ? table->layout.row_bytes : 0,
                                 .key = row->key,
                                 .stamp = row->stamp,
                                 .absence.count = waiting_count(cache, table, slot)};
        if (!old.size && !old.absence.count)
            continue;
        if (old.size)
            tiering->scratch->inits[rows++] =
                (struct row_init){plan->placement.places[i], row->key};
        row_count_remove(&table->record, &old);
        cache->absences[slot] = (struct absence){.deletion = row_count_delete(&table->record)};
        dirtied += !row->dirty;
        row->stamp = table->record.info.step;
        row->dirty = table->model->rows.mark;
        row->flags = SLOT_ABSENT;
    }
    if (rows)
        tiering->backend->ops->initialize(
            tiering->backend, &(struct init_list){&table->layout, tiering->scratch->inits, rows},
            1);
    count_fate(table, FATE_DELETED, rows);
    count_dirtied(table, dirtied);
    return table->record.info.deletions > earlier_deletions;
}

bool claim_stamp_of(const struct tiering *tiering, const struct claim *claim, uint32_t row,
                    uint64_t *stamp) {
    const struct slot *slot = &tiering->tiers[TIER_DEVICE].slots[claim->plan->placement.slots[row]];
    *stamp = slot->stamp;
    return slot->flags & SLOT_EXISTS;
}
