#include "daemon/engine/census.h"

static uint64_t group_of(const embc_table_info *table, uint64_t stamp) {
    return stamp / ((table->spec.ttl_steps - 1) / CENSUS_GROUPS + 1);
}

uint64_t oldest_live_stamp(const embc_table_info *table) {
    return has_expired(table, 0) ? table->step - table->spec.ttl_steps + 1 : 0;
}

static void count_row(embc_table_info *table, uint64_t *ring, uint64_t stamp, int64_t change) {
    if (has_expired(table, stamp))
        return;
    table->rows += (uint64_t)change;
    if (ring)
        ring[group_of(table, stamp) % CENSUS_RING] += (uint64_t)change;
}

void census_add(embc_table_info *table, uint64_t *ring, uint64_t stamp, uint32_t rows) {
    count_row(table, ring, stamp, rows);
}

void census_remove(embc_table_info *table, uint64_t *ring, uint64_t stamp) {
    count_row(table, ring, stamp, -1);
}

bool census_advance(embc_table_info *table, uint64_t *ring, uint64_t step) {
    uint64_t oldest = oldest_live_stamp(table);
    table->step = step;
    if (!ring)
        return false;
    uint64_t first = group_of(table, oldest);
    uint64_t end = group_of(table, oldest_live_stamp(table));
    for (uint64_t group = first; group < end && group - first < CENSUS_RING; group++) {
        table->rows -= ring[group % CENSUS_RING];
        ring[group % CENSUS_RING] = 0;
    }
    return end > first;
}
