#include "daemon/model/statistics.h"

#include "daemon/model/model.h"
#include "protocol/base/util.h"

const char *const stage_names[STAGE_COUNT] = {
    [STAGE_PLAN] = "plan",     [STAGE_FIND] = "find",     [STAGE_ROOM] = "room",
    [STAGE_FILL] = "fill",     [STAGE_LOOKUP] = "lookup", [STAGE_UPDATE] = "update",
    [STAGE_COMMIT] = "commit",
};

void count_stage(struct model *model, enum stage stage, uint64_t took_ns) {
    struct latency *latency = &model->totals->stages[stage];
    latency->count++;
    latency->total_ns += took_ns;
    latency->buckets[min_u64(log2_up(divide_up(took_ns, 1000)), LATENCY_BUCKETS - 1)]++;
    model->statistics.stage_ns[stage] += took_ns;
}

void count_hits(struct table *table, enum tier tier, uint64_t hits, uint64_t misses) {
    struct row_counters *all[] = {&table->counters, &table->model->statistics.rows,
                                  &table->model->totals->rows};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        all[i]->hits[tier] += hits;
        all[i]->misses[tier] += misses;
    }
}

void count_evictions(struct table *table, enum tier tier, uint64_t rows) {
    shared_add(&table->counters.evictions[tier], rows);
    shared_add(&table->model->statistics.rows.evictions[tier], rows);
    shared_add(&table->model->totals->rows.evictions[tier], rows);
}

void count_fate(struct table *table, enum row_fate fate, uint64_t rows) {
    if (!rows)
        return;
    shared_add(&table->counters.fates[fate], rows);
    shared_add(&table->model->statistics.rows.fates[fate], rows);
    shared_add(&table->model->totals->rows.fates[fate], rows);
}
