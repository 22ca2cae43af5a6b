/* A plan is made in passes, each spread over the pool:
 *   offsets    features are divided into pieces, and each piece's offsets are copied and checked
 *   copy       its keys and weights are copied too, out of the client's reach
 *   split      a large table's keys are radix-partitioned by hash; a small table is one part
 *   dedup      each part finds its distinct keys
 *   transpose  each part lists its rows' uses, by a counting sort
 *   join       the row numbers of a split table go back into the order of its keys
 * Memory traffic sets the pace, so a table that is one feature and one part is "direct": its keys
 * are copied as dedup reads them, and its uses are described just before they are transposed.
 * Planning can stop after any slice of any pass, and other plans may be made before it goes on. */
#include "daemon/plan/passes.h"

#include <math.h>

enum {
    PIECE_KEYS = 8192,
    MOST_PIECES = 1024, /* of one feature */
    PART_KEYS = 32768,  /* parts of a split table average a quarter of this or less */
    /* A larger table is left whole too, up to WHOLE_KEYS, if this many like it would fit in the
     * plan: threads then have enough to share. */
    WHOLE_TABLES = 64,
    WHOLE_KEYS = 4 * PART_KEYS,
};

/* ---- Memory ----
 * Each lay_out function runs twice: from address 0, to find the size of a block, and then from the
 * start of that block, to set the pointers. */

static embc_status allocate(struct planning *planning,
                            void (*layout)(struct planning *, uintptr_t *), struct block *block,
                            embc_error *error) {
    uintptr_t at = 0;
    layout(planning, &at);
    TRY(block_take(planning->account, at + BLOCK_ALIGNMENT, planning->flags & PLAN_OPTIONAL, block,
                   error));
    at = (uintptr_t)block->bytes;
    layout(planning, &at);
    return EMBC_OK;
}

static struct use_arrays carve_uses(const struct planning *planning, uintptr_t *at) {
    uint32_t keys = planning->plan->batch.key_count;
    if (!(planning->flags & PLAN_TRANSPOSE))
        return (struct use_arrays){0};
    struct use_arrays uses = {.bags = block_carve(at, keys, sizeof(uint32_t))};
    uses.features = planning->shared ? block_carve(at, keys, sizeof(uint32_t)) : NULL;
    uses.scales = planning->scaled ? block_carve(at, keys, sizeof(float)) : NULL;
    return uses;
}

static void lay_out_head(struct planning *planning, uintptr_t *at) {
    struct plan *plan = planning->plan;
    struct batch *batch = &plan->batch;
    *at += sizeof *plan;
    plan->tables = block_carve(at, batch->table_count, sizeof *plan->tables);
    batch->tables = block_carve(at, batch->table_count, sizeof *batch->tables);
    batch->features = block_carve(at, batch->feature_count, sizeof *batch->features);
}

static void lay_out_keys(struct planning *planning, uintptr_t *at) {
    struct plan *plan = planning->plan;
    struct batch *batch = &plan->batch;
    plan->pieces = block_carve(at, plan->piece_count, sizeof *plan->pieces);
    batch->offsets = block_carve(at, batch->offset_count, sizeof *batch->offsets);
    plan->keys = block_carve(at, batch->key_count, sizeof *plan->keys);
    batch->key_rows = block_carve(at, batch->key_count, sizeof *batch->key_rows);
    batch->key_weights =
        planning->weighted ? block_carve(at, batch->key_count, sizeof(float)) : NULL;
    struct use_arrays uses = carve_uses(planning, at);
    batch->use_bags = uses.bags;
    batch->use_features = uses.features;
    batch->use_scales = uses.scales;
}

static void lay_out_scratch(struct planning *planning, uintptr_t *at) {
    struct plan *plan = planning->plan;
    uint32_t keys = plan->batch.key_count;
    planning->summaries = block_carve(at, plan->piece_count, sizeof *planning->summaries);
    planning->parts = block_carve(at, planning->part_count, sizeof *planning->parts);
    planning->cursors = block_carve(at, planning->cursor_count, sizeof *planning->cursors);
    planning->distinct = block_carve(at, keys, sizeof *planning->distinct);
    planning->given =
        (struct key_arrays){plan->keys, plan->batch.key_rows, carve_uses(planning, at)};
    if (planning->split) {
        planning->sorted.keys = block_carve(at, keys, sizeof(uint64_t));
        planning->sorted.rows = block_carve(at, keys, sizeof(uint32_t));
        planning->sorted.uses = carve_uses(planning, at);
    }
}

static void lay_out_rows(struct planning *planning, uintptr_t *at) {
    struct plan *plan = planning->plan;
    uint32_t rows = plan->batch.row_count;
    plan->ranges = block_carve(at, plan->range_count, sizeof *plan->ranges);
    plan->batch.row_keys = block_carve(at, rows, sizeof(uint64_t));
    plan->uses = block_carve(at, rows + 1, sizeof *plan->uses);
}

/* ---- The shape: tables, features, pieces and parts ---- */

/* Numbers the features' tables in order of first use. That is the same work as for keys. */
static uint32_t number_tables(struct planning *planning, uint32_t count) {
    uint64_t *addresses = (uint64_t *)(planning + 1);
    planning->feature_tables = (uint32_t *)(addresses + 2 * (size_t)count);
    for (uint32_t i = 0; i < count; i++)
        addresses[i] = (uintptr_t)planning->sources[i].table;
    return dedup_keys(&(struct dedup){.count = count,
                                      .source = addresses,
                                      .keys = addresses,
                                      .rows = planning->feature_tables,
                                      .distinct = addresses + count,
                                      .table = planning->feature_tables + count});
}

static size_t numbering_bytes(uint32_t count) {
    return 2 * sizeof(uint64_t) * count + sizeof(uint32_t) * (count + dedup_table_size(count));
}

static embc_status create_plan(struct planning *planning, uint32_t count, embc_error *error) {
    struct plan draft = {
        .batch.feature_count = count, .references = 1, .account = planning->account};
    draft.batch.table_count = number_tables(planning, count);
    planning->shared = draft.batch.table_count < count;
    for (const struct plan_source *source = planning->sources; count--; source++) {
        planning->weighted |= source->weights != NULL;
        planning->scaled |= source->weights || source->pooling == EMBC_MEAN;
        draft.batch.key_count += source->key_count;
        draft.batch.offset_count += source->pooling == EMBC_NONE ? 0 : source->bag_count + 1;
    }
    planning->plan = &draft;
    embc_status status = allocate(planning, lay_out_head, &draft.head_block, error);
    planning->plan = (struct plan *)draft.head_block.bytes;
    if (status == EMBC_OK)
        *planning->plan = draft;
    return status;
}

static uint64_t pieces_of(const struct batch_feature *feature) {
    uint64_t items = max_u64(max_u64(feature->key_count, feature->bag_count), 1);
    return min_u64(divide_up(items, PIECE_KEYS), MOST_PIECES);
}

static void describe_tables(struct planning *planning) {
    struct plan *plan = planning->plan;
    struct batch *batch = &plan->batch;
    uint32_t offsets = 0;
    for (uint32_t i = 0, seen = 0; i < batch->feature_count; i++) {
        const struct plan_source *source = &planning->sources[i];
        uint32_t at = planning->feature_tables[i];
        if (at == seen) {
            source->table->references++;
            plan->tables[at] = (struct plan_table){.table = source->table};
            batch->tables[seen++] =
                (struct batch_table){.layout = &source->table->layout, .first_feature = i};
        }
        batch->features[i] = (struct batch_feature){.table = at,
                                                    .pooling = source->pooling,
                                                    .weighted = source->weights != NULL,
                                                    .first_key = plan->tables[at].key_count,
                                                    .key_count = source->key_count,
                                                    .bag_count = source->bag_count,
                                                    .first_offset = offsets};
        offsets += source->pooling == EMBC_NONE ? 0 : source->bag_count + 1;
        plan->tables[at].key_count += source->key_count;
        batch->tables[at].feature_count++;
        batch->tables[at].scaled |= source->weights || source->pooling == EMBC_MEAN;
    }
    for (uint32_t i = 0, keys = 0; i < batch->table_count; i++) {
        struct plan_table *table = &plan->tables[i];
        table->first_key = keys;
        keys += table->key_count;
        if (table->key_count >
            max_u64(PART_KEYS, min_u64(WHOLE_KEYS, batch->key_count / WHOLE_TABLES)))
            table->part_bits = (uint32_t)min_u64(
                MAX_PART_BITS, log2_up(divide_up(table->key_count, PART_KEYS)) + 2);
        table->first_part = planning->part_count;
        planning->part_count += 1U << table->part_bits;
        planning->split |= table->part_bits > 0;
    }
    for (uint32_t i = 0; i < batch->feature_count; i++) {
        struct batch_feature *feature = &batch->features[i];
        const struct plan_table *table = &plan->tables[feature->table];
        uint64_t pieces = pieces_of(feature);
        feature->first_key += table->first_key;
        plan->piece_count += (uint32_t)pieces;
        planning->cursor_count +=
            table->part_bits ? pieces * round_up(1U << table->part_bits, 16) : 0;
    }
}

static void list_pieces(struct planning *planning) {
    struct plan *plan = planning->plan;
    uint32_t *cursors = planning->cursors;
    for (uint32_t i = 0, at = 0; i < plan->batch.feature_count; i++) {
        const struct batch_feature *feature = &plan->batch.features[i];
        uint32_t bits = plan->tables[feature->table].part_bits;
        for (uint64_t n = 0, pieces = pieces_of(feature); n < pieces; n++, at++) {
            plan->pieces[at] =
                (struct key_piece){i, (uint32_t)(n * feature->key_count / pieces),
                                   (uint32_t)((n + 1) * feature->key_count / pieces),
                                   (uint32_t)(n * feature->bag_count / pieces),
                                   (uint32_t)((n + 1) * feature->bag_count / pieces)};
            planning->summaries[at] = (struct piece_summary){1, bits ? cursors : NULL};
            cursors += bits ? round_up(1U << bits, 16) : 0;
        }
    }
}

/* Gives each part its range, and each piece its position in each part. Returns the longest. */
static uint32_t place_parts(struct planning *planning) {
    struct plan *plan = planning->plan;
    for (uint32_t i = 0; i < plan->batch.table_count; i++) {
        const struct plan_table *table = &plan->tables[i];
        for (uint32_t n = 0; n < 1U << table->part_bits; n++)
            planning->parts[table->first_part + n] =
                (struct part){.table = i, .end = table->part_bits ? 0 : table->key_count};
    }
    for (uint32_t i = 0; i < plan->piece_count; i++) {
        const struct piece_summary *piece = &planning->summaries[i];
        struct plan_table *table = table_of_piece(plan, i);
        table->largest_weight = fmaxf(table->largest_weight, piece->largest_weight);
        for (uint32_t n = 0; piece->cursors && n < 1U << table->part_bits; n++) {
            uint32_t count = piece->cursors[n];
            piece->cursors[n] = planning->parts[table->first_part + n].end;
            planning->parts[table->first_part + n].end += count;
        }
    }
    uint32_t longest = 0;
    for (uint32_t i = 0, keys = 0; i < planning->part_count; i++) {
        struct part *part = &planning->parts[i];
        longest = (uint32_t)max_u64(longest, part->end);
        part->begin = keys;
        keys = part->end += keys;
    }
    return longest;
}

static void number_rows(struct planning *planning) {
    struct plan *plan = planning->plan;
    struct batch *batch = &plan->batch;
    for (struct part *part = planning->parts; part < planning->parts + planning->part_count;
         part++) {
        part->first_row = batch->row_count;
        batch->row_count += part->row_count;
        batch->tables[part->table].row_count += part->row_count;
    }
    for (uint32_t i = 0; i < batch->table_count; i++) {
        batch->tables[i].first_row = planning->parts[plan->tables[i].first_part].first_row;
        plan->range_count += (uint32_t)divide_up(batch->tables[i].row_count, RANGE_ROWS);
        plan->row_bytes +=
            (uint64_t)batch->tables[i].row_count * batch->tables[i].layout->slot_bytes;
    }
}

static void list_ranges(struct planning *planning) {
    struct plan *plan = planning->plan;
    struct row_range *range = plan->ranges;
    for (uint32_t i = 0; i < plan->batch.table_count; i++) {
        uint64_t first = plan->batch.tables[i].first_row;
        uint64_t rows = plan->batch.tables[i].row_count;
        for (uint64_t n = 0, ranges = divide_up(rows, RANGE_ROWS); n < ranges; n++)
            *range++ = (struct row_range){.table = i,
                                          .begin = (uint32_t)(first + n * rows / ranges),
                                          .end = (uint32_t)(first + (n + 1) * rows / ranges)};
    }
    for (const struct part *part = planning->parts; part < planning->parts + planning->part_count;
         part++) {
        struct plan_table *table = &plan->tables[part->table];
        table->most_uses = (uint32_t)max_u64(table->most_uses, part->most_uses);
    }
    plan->uses[plan->batch.row_count] = plan->batch.key_count;
    plan->batch.row_uses = planning->flags & PLAN_TRANSPOSE ? plan->uses : NULL;
}

/* ---- The order of the passes ---- */

static embc_status allocate_keys(struct planning *planning, embc_error *error) {
    TRY(allocate(planning, lay_out_keys, &planning->plan->key_block, error));
    TRY(allocate(planning, lay_out_scratch, &planning->scratch, error));
    list_pieces(planning);
    return EMBC_OK;
}

static embc_status allocate_workspaces(struct planning *planning, embc_error *error) {
    planning->workspace_size = dedup_table_size(place_parts(planning));
    size_t bytes = planning->workspace_size * sizeof(uint32_t);
    return block_take(planning->account, pool_threads(planning->planner->pool) * bytes,
                      planning->flags & PLAN_OPTIONAL, &planning->workspaces, error);
}

static embc_status allocate_rows(struct planning *planning, embc_error *error) {
    number_rows(planning);
    return allocate(planning, lay_out_rows, &planning->plan->row_block, error);
}

enum pass_items { OVER_OFFSETS, OVER_PIECES, OVER_SPLIT_PIECES, OVER_PARTS };

static const struct planner_pass {
    embc_status (*begin)(struct planning *, embc_error *); /* on the caller's thread; may be NULL */
    pool_task *visit;
    enum pass_items items;
} passes[] = {
    {allocate_keys, offsets_pass, OVER_OFFSETS},          {check_offsets, copy_pass, OVER_PIECES},
    {allocate_workspaces, split_pass, OVER_SPLIT_PIECES}, {NULL, dedup_pass, OVER_PARTS},
    {allocate_rows, transpose_pass, OVER_PARTS},          {NULL, join_pass, OVER_SPLIT_PIECES},
};

static bool run_pass(struct planning *planning, const struct planner_pass *pass) {
    const struct plan *plan = planning->plan;
    if (pass->items == OVER_SPLIT_PIECES && !planning->split)
        return true;
    return pool_spread_in_turns(
        planning->planner->pool, &planning->progress,
        pass->items == OVER_PARTS ? planning->part_count : plan->piece_count,
        pass->items == OVER_OFFSETS ? plan->batch.offset_count / 4 : plan->batch.key_count,
        pass->visit, planning);
}

embc_status planning_advance(struct planning *planning, struct plan **made, embc_error *error) {
    *made = NULL;
    do {
        const struct planner_pass *pass = &passes[planning->pass];
        if (!planning->pass_begun && pass->begin)
            TRY(pass->begin(planning, error));
        planning->pass_begun = !run_pass(planning, pass);
        planning->pass += !planning->pass_begun;
    } while (planning->pass < COUNT_OF(passes) && !pool_turn_is_over(planning->planner->pool));
    if (planning->pass < COUNT_OF(passes))
        return EMBC_OK;
    list_ranges(planning);
    *made = planning->plan;
    planning->plan = NULL;
    return EMBC_OK;
}

embc_status planning_begin(struct planner *planner, struct account *account,
                           const struct plan_source *sources, uint32_t count, unsigned flags,
                           struct planning **begun, embc_error *error) {
    struct block own;
    TRY(block_take(account, sizeof(struct planning) + numbering_bytes(count), flags & PLAN_OPTIONAL,
                   &own, error));
    struct planning *planning = (struct planning *)own.bytes;
    *planning = (struct planning){planner, sources, flags, .account = account, .own = own};
    embc_status status = create_plan(planning, count, error);
    if (status != EMBC_OK) {
        block_give(account, &own);
        return status;
    }
    describe_tables(planning);
    *begun = planning;
    return EMBC_OK;
}

void planning_end(struct planning *planning) {
    if (!planning)
        return;
    if (planning->plan)
        plan_free(planning->plan);
    struct block own = planning->own;
    block_give(planning->account, &planning->workspaces);
    block_give(planning->account, &planning->scratch);
    block_give(planning->account, &own);
}

embc_status plan_make(struct planner *planner, struct account *account,
                      const struct plan_source *sources, uint32_t count, unsigned flags,
                      struct plan **made, embc_error *error) {
    struct planning *planning;
    TRY(planning_begin(planner, account, sources, count, flags, &planning, error));
    embc_status status;
    do
        status = planning_advance(planning, made, error);
    while (status == EMBC_OK && !*made);
    planning_end(planning);
    return status;
}
