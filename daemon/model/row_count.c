#include "daemon/model/row_count.h"

#include "protocol/base/util.h"

static uint64_t group_of(const struct table_info *table, uint64_t stamp) {
    return stamp / ((table->spec.ttl_steps - 1) / STAMP_GROUPS + 1);
}

uint64_t oldest_live_stamp(const struct table_info *table) {
    return has_expired(table, 0) ? table->step - table->spec.ttl_steps + 1 : 0;
}

void row_count_add(struct table_info *table, uint64_t *ring, uint64_t stamp, uint32_t rows) {
    if (!rows || has_expired(table, stamp))
        return;
    shared_add(&table->rows, rows);
    if (ring)
        shared_add(&ring[group_of(table, stamp) % STAMP_RING], rows);
}

void row_count_remove(struct table_info *table, uint64_t *ring, const uint64_t *stamps,
                      uint32_t count) {
    if (!ring) {
        shared_add(&table->rows, -(uint64_t)count);
        return;
    }
    uint32_t removed[STAMP_RING] = {0};
    uint64_t first = group_of(table, oldest_live_stamp(table));
    for (uint32_t i = 0; i < count; i++) {
        uint64_t group = group_of(table, stamps[i]);
        removed[group % STAMP_RING] += group >= first;
    }
    uint64_t total = 0;
    for (uint32_t i = 0; i < STAMP_RING; i++) {
        if (removed[i])
            shared_add(&ring[i], -(uint64_t)removed[i]);
        total += removed[i];
    }
    shared_add(&table->rows, -total);
}

bool row_count_advance(struct table_info *table, uint64_t *ring, uint64_t step) {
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
