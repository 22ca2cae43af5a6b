/* Joining the plans of tickets that have no table in common, for one step over all of them. Their
 * rows and uses are known, so they are only copied, a range of rows at a time. */
#include "daemon/plan/plan.h"

#include "protocol/base/util.h"

#include <string.h>

/* Where one of the joined plan's ranges is from, and what is added to the indexes in it. */
struct range_origin {
    const struct plan *plan;
    uint32_t first_row;
    uint32_t first_use;
    uint32_t first_feature;
};

struct joining {
    struct plan *plan;
    struct range_origin *origins; /* by range */
    bool shared, scaled;          /* whether any table is */
};

static void lay_out(struct joining *joining, uintptr_t *at) {
    struct plan *plan = joining->plan;
    struct batch *batch = &plan->batch;
    *at += sizeof *plan;
    plan->tables = block_carve(at, batch->table_count, sizeof *plan->tables);
    batch->tables = block_carve(at, batch->table_count, sizeof *batch->tables);
    batch->features = block_carve(at, batch->feature_count, sizeof *batch->features);
    plan->ranges = block_carve(at, plan->range_count, sizeof *plan->ranges);
    joining->origins = block_carve(at, plan->range_count, sizeof *joining->origins);
    batch->row_keys = block_carve(at, batch->row_count, sizeof *batch->row_keys);
    batch->row_uses = plan->uses = block_carve(at, batch->row_count + 1, sizeof *plan->uses);
    batch->use_bags = block_carve(at, batch->key_count, sizeof *batch->use_bags);
    if (joining->shared)
        batch->use_features = block_carve(at, batch->key_count, sizeof *batch->use_features);
    if (joining->scaled)
        batch->use_scales = block_carve(at, batch->key_count, sizeof *batch->use_scales);
}

static void count_part(struct plan *sum, const struct plan *part) {
    sum->batch.table_count += part->batch.table_count;
    sum->batch.feature_count += part->batch.feature_count;
    sum->batch.key_count += part->batch.key_count;
    sum->batch.row_count += part->batch.row_count;
    sum->range_count += part->range_count;
    sum->row_bytes += part->row_bytes;
}

/* `before` has the counts of the parts before this one. */
static void describe_part(struct joining *joining, const struct plan *before,
                          const struct plan *part) {
    struct plan *plan = joining->plan;
    const struct batch *first = &before->batch;
    for (uint32_t i = 0; i < part->batch.table_count; i++) {
        struct plan_table *table = &plan->tables[first->table_count + i];
        struct batch_table *shape = &plan->batch.tables[first->table_count + i];
        *table = part->tables[i];
        table->table->references++;
        *shape = part->batch.tables[i];
        shape->first_row += first->row_count;
        shape->first_feature += first->feature_count;
    }
    for (uint32_t i = 0; i < part->batch.feature_count; i++) {
        struct batch_feature *feature = &plan->batch.features[first->feature_count + i];
        *feature = part->batch.features[i];
        feature->table += first->table_count;
        feature->first_key += first->key_count;
    }
    for (uint32_t i = 0; i < part->range_count; i++) {
        const struct row_range *range = &part->ranges[i];
        plan->ranges[before->range_count + i] =
            (struct row_range){.table = range->table + first->table_count,
                               .begin = range->begin + first->row_count,
                               .end = range->end + first->row_count};
        joining->origins[before->range_count + i] =
            (struct range_origin){part, first->row_count, first->key_count, first->feature_count};
    }
}

static void copy_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct joining *joining = context;
    const struct range_origin origin = joining->origins[index];
    const struct row_range *range = &joining->plan->ranges[index];
    const struct batch *from = &origin.plan->batch;
    struct batch *to = &joining->plan->batch;
    size_t row = range->begin - origin.first_row;
    size_t rows = range->end - range->begin;
    memcpy(to->row_keys + range->begin, from->row_keys + row, rows * sizeof *to->row_keys);
    for (size_t i = 0; i < rows; i++)
        to->row_uses[range->begin + i] = from->row_uses[row + i] + origin.first_use;

    size_t use = from->row_uses[row];
    size_t uses = from->row_uses[row + rows] - use;
    size_t at = origin.first_use + use;
    memcpy(to->use_bags + at, from->use_bags + use, uses * sizeof *to->use_bags);
    if (to->tables[range->table].scaled)
        memcpy(to->use_scales + at, from->use_scales + use, uses * sizeof *to->use_scales);
    for (size_t i = 0; to->tables[range->table].feature_count > 1 && i < uses; i++)
        to->use_features[at + i] = from->use_features[use + i] + origin.first_feature;
}

embc_status plan_join(struct pool *pool, struct plan *const *parts, uint32_t count,
                      struct plan **joined, embc_error *error) {
    struct plan draft = {.references = 1, .account = parts[0]->account};
    struct joining joining = {.plan = &draft};
    for (uint32_t i = 0; i < count; i++) {
        count_part(&draft, parts[i]);
        joining.shared |= parts[i]->batch.use_features != NULL;
        joining.scaled |= parts[i]->batch.use_scales != NULL;
    }
    uintptr_t at = 0;
    lay_out(&joining, &at);
    TRY(block_take(draft.account, at + BLOCK_ALIGNMENT, false, &draft.head_block, error));
    at = (uintptr_t)draft.head_block.bytes;
    lay_out(&joining, &at);
    struct plan *plan = joining.plan = memcpy(draft.head_block.bytes, &draft, sizeof draft);

    struct plan before = {0};
    for (uint32_t i = 0; i < count; i++) {
        describe_part(&joining, &before, parts[i]);
        count_part(&before, parts[i]);
    }
    plan->uses[plan->batch.row_count] = plan->batch.key_count;
    pool_spread(pool, plan->range_count, plan->batch.key_count / 6, copy_range, &joining);
    *joined = plan;
    return EMBC_OK;
}
