#include "daemon/plan/plan.h"

#include "protocol/base/util.h"

#include <stdatomic.h>
#include <string.h>

enum { TASK_WORK = 2048, GLANCE_KEYS = 64 };

struct spreading {
    pool_task *visit;
    void *context;
    uint32_t count;
    uint32_t tasks;
};

static void visit_share(void *context, uint32_t task, uint32_t thread) {
    const struct spreading *all = context;
    uint32_t end = (uint32_t)((uint64_t)(task + 1) * all->count / all->tasks);
    for (uint32_t i = (uint32_t)((uint64_t)task * all->count / all->tasks); i < end; i++)
        all->visit(all->context, i, thread);
}

void spread(struct pool *pool, uint32_t count, uint64_t work, pool_task *visit, void *context) {
    struct spreading all = {visit, context, count, (uint32_t)min_u64(count, work / TASK_WORK + 1)};
    pool_run(pool, all.tasks, visit_share, &all);
}

void plan_free(struct plan *plan) {
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        table_release(plan->tables[i].table);
    struct block own = plan->key_block;
    block_give(plan->account, &plan->row_block);
    block_give(plan->account, &own);
}

embc_status plan_check_tables(const struct plan *plan, embc_error *error) {
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        TRY(table_check_alive(plan->tables[i].table, error));
    return EMBC_OK;
}

struct plan_source plan_feature(const struct plan *plan, uint32_t index) {
    const struct batch *batch = &plan->batch;
    const struct batch_feature *feature = &batch->features[index];
    return (struct plan_source){
        .table = plan->tables[feature->table].table,
        .pooling = feature->pooling,
        .key_count = feature->key_count,
        .bag_count = feature->bag_count,
        .keys = plan->keys + feature->first_key,
        .checked_offsets = batch->offsets + feature->first_offset,
        .weights = feature->weighted ? batch->key_weights + feature->first_key : NULL,
    };
}

struct comparison {
    const struct plan *plan;
    const struct plan_source *sources;
    atomic_bool differs;
};

static bool same_bytes(const void *a, const void *b, size_t size) {
    return size == 0 || memcmp(a, b, size) == 0;
}

static void compare_feature(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct comparison *comparison = context;
    struct plan_source ours = plan_feature(comparison->plan, index);
    const struct plan_source *theirs = &comparison->sources[index];
    int64_t differing = 0;
    for (uint32_t i = 0; ours.pooling != EMBC_NONE && i <= ours.bag_count; i++)
        differing |= theirs->offsets[i] ^ ours.checked_offsets[i];
    if (differing || !same_bytes(ours.keys, theirs->keys, ours.key_count * sizeof *ours.keys) ||
        (ours.weights &&
         !same_bytes(ours.weights, theirs->weights, ours.key_count * sizeof(float))))
        comparison->differs = true;
}

bool plan_matches(struct pool *pool, const struct plan *plan, const struct plan_source *sources,
                  uint32_t count) {
    if (count != plan->batch.feature_count)
        return false;
    for (uint32_t i = 0; i < count; i++) {
        struct plan_source ours = plan_feature(plan, i);
        const struct plan_source *theirs = &sources[i];
        if (ours.table != theirs->table || ours.pooling != theirs->pooling ||
            ours.key_count != theirs->key_count || ours.bag_count != theirs->bag_count ||
            !ours.weights != !theirs->weights ||
            !same_bytes(ours.keys, theirs->keys,
                        min_u64(ours.key_count, GLANCE_KEYS) * sizeof *ours.keys))
            return false;
    }
    struct comparison comparison = {.plan = plan, .sources = sources};
    spread(pool, count, plan->batch.key_count / 8, compare_feature, &comparison);
    return !comparison.differs;
}
