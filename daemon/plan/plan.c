#include "daemon/plan/plan.h"

void plan_free(struct plan *plan) {
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        table_release(plan->tables[i].table);
    struct block own = plan->head_block;
    block_give(plan->account, &plan->placement_block);
    block_give(plan->account, &plan->row_block);
    block_give(plan->account, &plan->key_block);
    block_give(plan->account, &own);
}

embc_status plan_make_placement(struct plan *plan, embc_error *error) {
    struct placement *placement = &plan->placement;
    size_t rows = plan->batch.row_count;
    size_t row_bytes =
        sizeof *placement->places + sizeof *placement->slots + sizeof *placement->next_uses;
    if (placement->places)
        return EMBC_OK;
    TRY(block_take(plan->account, (rows + 1) * row_bytes, false, &plan->placement_block, error));
    placement->places = (uint64_t *)plan->placement_block.bytes;
    placement->slots = (uint32_t *)(placement->places + rows);
    placement->next_uses = (uint16_t *)(placement->slots + rows);
    return EMBC_OK;
}

void plan_thin(struct plan *plan) {
    block_give(plan->account, &plan->key_block);
    plan->keys = NULL;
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
