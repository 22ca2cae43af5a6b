#include "daemon/model/row_count.h"

static uint64_t group_of(const embc_table_info *table, uint64_t stamp) {
    return stamp / ((table->spec.ttl_steps - 1) / STAMP_GROUPS + 1);
}

uint64_t oldest_live_stamp(const embc_table_info *table) {
    return has_expired(table, 0) ? table->step - table->spec.ttl_steps + 1 : 0;
}

static void count_row(embc_table_info *table, uint64_t *ring, uint64_t stamp, int64_t change) {
    if (has_expired(table, stamp))
        return;
    table->rows += (uint64_t)change;
    if (ring)
        ring[group_of(table, stamp) % STAMP_RING] += (uint64_t)change;
}

void row_count_add(embc_table_info *table, uint64_t *ring, uint64_t stamp, uint32_t rows) {
    count_row(table, ring, stamp, rows);
}

void row_count_remove(embc_table_info *table, uint64_t *ring, uint64_t stamp) {
    count_row(table, ring, stamp, -1);
}

bool row_count_advance(embc_table_info *table, uint64_t *ring, uint64_t step) {
    uint64_t oldest = oldest_live_stamp(table);
    table->step = step;
    if (!ring)
        return false;
    uint64_t first = group_of(table, oldest);
    uint64_t end = group_of(table, oldest_live_stamp(table));
    for (uint64_t group = first; group < end && group - first < STAMP_RING; group++) {
        table->rows -= ring[group % STAMP_RING];
        ring[group % STAMP_RING] = 0;
    }
    return end > first;
}
