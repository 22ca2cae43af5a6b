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
#include "daemon/plan/plan.h"

#include "daemon/plan/dedup.h"
#include "protocol/base/util.h"
#include "protocol/validate.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

enum {
    PIECE_KEYS = 8192,
    MOST_PIECES = 1024, /* of one feature */
    PART_KEYS = 32768,  /* parts of a split table average a quarter of this or less */
    /* A larger table is left whole too, up to WHOLE_KEYS, if this many like it would fit in the
     * plan: threads then have enough to share. */
    WHOLE_TABLES = 64,
    WHOLE_KEYS = 4 * PART_KEYS,
    MAX_PART_BITS = 10,
    SPLIT_AHEAD = 16,
};

/* What the copy pass finds in a piece. */
struct piece_summary {
    float largest_weight;
    uint32_t *cursors; /* in a split table: its count of keys in each part, later where they go */
};

struct part {
    uint32_t table;
    uint32_t begin;
    uint32_t end;
    uint32_t first_row;
    uint32_t row_count;
    uint32_t most_uses;
};

/* The keys, their rows and their uses: in the order of the request, or grouped by part. */
struct key_arrays {
    uint64_t *keys;
    uint32_t *rows;
    struct use_arrays uses;
};

struct planning {
    struct planner *planner;
    const struct plan_source *sources;
    unsigned flags;
    struct plan *plan;
    bool weighted, scaled, shared, split; /* whether any feature or table is */
    atomic_bool bad_offsets;
    uint32_t pass; /* the one in hand, in `passes` */
    bool pass_begun;
    uint32_t progress;

    struct account *account;
    struct block own;         /* has this struct, and then what number_tables() needs */
    uint32_t *feature_tables; /* [feature_count]: each one's index among the tables */

    struct block scratch;
    struct piece_summary *summaries; /* by piece */
    struct part *parts;
    uint32_t part_count;
    uint32_t *cursors;
    uint64_t cursor_count;
    struct key_arrays given;
    struct key_arrays sorted; /* for split tables */
    uint64_t *distinct;

    /* Each thread's: a hash table, and later the bags and scales of a direct table. */
    struct block workspaces;
    uint64_t workspace_size;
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

static bool is_direct(const struct plan *plan, uint32_t table) {
    return plan->batch.tables[table].feature_count == 1 && !plan->tables[table].part_bits;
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

static struct plan_table *table_of_piece(const struct plan *plan, uint32_t piece) {
    return &plan->tables[plan->batch.features[plan->pieces[piece].feature].table];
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

/* ---- The passes ---- */

/* A piece copies the offsets at which its bags end. check_offsets() then sees to the joints. */
static void offsets_pass(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct planning *planning = context;
    const struct batch *batch = &planning->plan->batch;
    const struct key_piece *piece = &planning->plan->pieces[index];
    const struct plan_source *source = &planning->sources[piece->feature];
    if (source->pooling == EMBC_NONE)
        return;
    uint32_t *copy = batch->offsets + batch->features[piece->feature].first_offset;
    bool leads = index == 0 || piece[-1].feature != piece->feature;
    size_t begin = leads ? 0 : piece->first_bag + 1;
    size_t end = piece->end_bag + 1;
    if (!source->offsets) {
        memcpy(copy + begin, source->checked_offsets + begin, (end - begin) * sizeof *copy);
        return;
    }
    const volatile int64_t *shared = source->offsets;
    bool bad = false;
    for (uint64_t i = begin, previous = 0, keys = source->key_count; i < end; i++) {
        uint64_t offset = (uint64_t)shared[i];
        bad |= (offset < previous) | (offset > keys);
        copy[i] = (uint32_t)(previous = offset);
    }
    if (bad)
        planning->bad_offsets = true;
}

/* Offsets that are bad are copied again on this thread, which finds the message. */
static embc_status check_offsets(struct planning *planning, embc_error *error) {
    const struct plan *plan = planning->plan;
    const struct batch *batch = &plan->batch;
    bool bad = planning->bad_offsets;
    for (const struct key_piece *piece = plan->pieces; piece < plan->pieces + plan->piece_count;
         piece++) {
        const struct batch_feature *feature = &batch->features[piece->feature];
        const uint32_t *copy = batch->offsets + feature->first_offset;
        if (feature->pooling != EMBC_NONE)
            bad |= copy[0] != 0 || copy[feature->bag_count] != feature->key_count ||
                   copy[piece->first_bag] > copy[min_u64(piece->first_bag + 1, piece->end_bag)];
    }
    for (uint32_t i = 0; bad && i < batch->feature_count; i++) {
        const struct plan_source *source = &planning->sources[i];
        if (source->pooling != EMBC_NONE && source->offsets)
            TRY(validate_offsets(i, source->offsets, source->bag_count, source->key_count,
                                 batch->offsets + batch->features[i].first_offset, error));
    }
    return EMBC_OK;
}

static float largest_magnitude(const float *values, uint32_t count) {
    uint32_t largest = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits &= INT32_MAX;
        largest = bits > largest ? bits : largest;
    }
    float value;
    memcpy(&value, &largest, sizeof value);
    return isfinite(value) ? value : INFINITY;
}

static void list_bags(const uint32_t *offsets, uint32_t bag_count, uint32_t begin, uint32_t end,
                      uint32_t *bags) {
    uint32_t bag = 0;
    for (uint32_t above = bag_count; above - bag > 1;) {
        uint32_t middle = bag + (above - bag) / 2;
        *(offsets[middle] <= begin ? &bag : &above) = middle;
    }
    /* Most bags are short, and of lengths that cannot be predicted: write a fixed number of entries
     * even past the bag's end, and let the next bag overwrite them. */
    enum { STRIDE = 16 };
    for (uint32_t at = begin; at < end; bag++) {
        uint32_t stop = (uint32_t)min_u64(offsets[bag + 1], end);
        if (end - at >= STRIDE) {
            for (uint32_t i = 0; i < STRIDE; i++)
                (bags + at)[i] = bag;
            at += STRIDE;
        }
        for (; at < stop; at++)
            bags[at] = bag;
        at = stop;
    }
}

/* A table's own share of the use arrays: it may not need all that the plan has. */
static struct use_arrays uses_for(const struct planning *planning, uint32_t table,
                                  struct use_arrays uses) {
    const struct batch_table *shape = &planning->plan->batch.tables[table];
    uses.features = shape->feature_count > 1 ? uses.features : NULL;
    uses.scales = shape->scaled ? uses.scales : NULL;
    return uses;
}

/* `uses` is for the feature's keys from its first. */
static void describe_uses(const struct batch *batch, uint32_t index, size_t begin, size_t end,
                          struct use_arrays uses) {
    const struct batch_feature *feature = &batch->features[index];
    const uint32_t *offsets = batch->offsets + feature->first_offset;
    if (feature->pooling == EMBC_NONE) {
        for (size_t i = begin; i < end; i++)
            uses.bags[i] = i;
    } else {
        list_bags(offsets, feature->bag_count, begin, end, uses.bags);
    }
    for (size_t i = begin; uses.features && i < end; i++)
        uses.features[i] = index;
    for (size_t i = begin; uses.scales && i < end; i++) {
        float scale = feature->weighted ? batch->key_weights[feature->first_key + i] : 1;
        uint32_t bag = uses.bags[i];
        uses.scales[i] = feature->pooling == EMBC_MEAN
                             ? scale / (float)(offsets[bag + 1] - offsets[bag])
                             : scale;
    }
}

static struct use_arrays uses_from(struct use_arrays uses, uint32_t first) {
    return (struct use_arrays){uses.bags ? uses.bags + first : NULL,
                               uses.features ? uses.features + first : NULL,
                               uses.scales ? uses.scales + first : NULL};
}

/* This hash has no random seed, because it decides the order of a plan's rows. The gradient norm is
 * summed in that order, and must have the same bits in every run. */
static uint32_t part_of(uint64_t key, uint32_t bits) {
    return (uint32_t)(key * UINT64_C(0xc2b2ae3d27d4eb4f) >> (64 - bits));
}

static void copy_pass(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct planning *planning = context;
    const struct key_piece *piece = &planning->plan->pieces[index];
    struct piece_summary *summary = &planning->summaries[index];
    const struct plan_source *source = &planning->sources[piece->feature];
    const struct batch_feature *feature = &planning->plan->batch.features[piece->feature];
    uint32_t first = feature->first_key + piece->begin;
    uint32_t count = piece->end - piece->begin;
    uint64_t *keys = planning->plan->keys + first;
    uint32_t bits = table_of_piece(planning->plan, index)->part_bits;
    if (bits)
        memset(summary->cursors, 0, sizeof *summary->cursors << bits);
    if (!count)
        return;
    if (source->weights) {
        float *weights = planning->plan->batch.key_weights + first;
        memcpy(weights, source->weights + piece->begin, count * sizeof *weights);
        summary->largest_weight = largest_magnitude(weights, count);
    }
    if (is_direct(planning->plan, feature->table))
        return;
    memcpy(keys, source->keys + piece->begin, count * sizeof *keys);
    struct use_arrays uses = uses_for(planning, feature->table, planning->given.uses);
    if (uses.bags)
        describe_uses(&planning->plan->batch, piece->feature, piece->begin, piece->end,
                      uses_from(uses, feature->first_key));
    uint32_t *counts = summary->cursors;
    for (uint32_t i = 0; bits && i < count; i++)
        counts[part_of(keys[i], bits)]++;
}

/* Until the join pass, a split table's `given.rows` hold each key's position in `sorted`. */
static void split_pass(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct planning *planning = context;
    const struct key_piece *piece = &planning->plan->pieces[index];
    const struct batch_feature *feature = &planning->plan->batch.features[piece->feature];
    const struct plan_table *table = table_of_piece(planning->plan, index);
    uint32_t bits = table->part_bits;
    if (!bits)
        return;
    uint32_t cursors[1 << MAX_PART_BITS] = {0};
    for (uint32_t n = 0; n < 1U << bits; n++)
        cursors[n] =
            planning->summaries[index].cursors[n] + planning->parts[table->first_part + n].begin;
    struct key_arrays from = planning->given;
    struct key_arrays to = planning->sorted;
    to.uses = uses_for(planning, feature->table, to.uses);
    for (uint32_t i = feature->first_key + piece->begin, end = feature->first_key + piece->end;
         i < end; i++) {
        uint32_t at = from.rows[i] = cursors[part_of(from.keys[i], bits)]++;
        prefetch_to_write(&to.keys[at] + SPLIT_AHEAD);
        to.keys[at] = from.keys[i];
        if (to.uses.bags) {
            prefetch_to_write(&to.uses.bags[at] + SPLIT_AHEAD);
            to.uses.bags[at] = from.uses.bags[i];
        }
        if (to.uses.features)
            to.uses.features[at] = from.uses.features[i];
        if (to.uses.scales)
            to.uses.scales[at] = from.uses.scales[i];
    }
}

static const struct key_arrays *arrays_of(const struct planning *planning,
                                          const struct part *part) {
    return planning->plan->tables[part->table].part_bits ? &planning->sorted : &planning->given;
}

static uint32_t *workspace_of(const struct planning *planning, uint32_t thread) {
    return (uint32_t *)planning->workspaces.bytes + thread * planning->workspace_size;
}

static void dedup_pass(void *context, uint32_t index, uint32_t thread) {
    struct planning *planning = context;
    struct part *part = &planning->parts[index];
    const struct key_arrays *arrays = arrays_of(planning, part);
    uint64_t *keys = arrays->keys + part->begin;
    uint32_t feature = planning->plan->batch.tables[part->table].first_feature;
    part->row_count = dedup_keys(&(struct dedup){
        .count = part->end - part->begin,
        .source = is_direct(planning->plan, part->table) ? planning->sources[feature].keys : keys,
        .keys = keys,
        .rows = arrays->rows + part->begin,
        .distinct = planning->distinct + part->begin,
        .table = workspace_of(planning, thread),
        .seed = planning->planner->seed,
    });
}

static void transpose_pass(void *context, uint32_t index, uint32_t thread) {
    struct planning *planning = context;
    struct part *part = &planning->parts[index];
    const struct batch *batch = &planning->plan->batch;
    const struct key_arrays *arrays = arrays_of(planning, part);
    struct use_arrays out = {batch->use_bags, batch->use_features, batch->use_scales};
    struct transpose job = {.count = part->end - part->begin,
                            .row_count = part->row_count,
                            .first_use = part->begin,
                            .first_row = part->first_row,
                            .rows = arrays->rows + part->begin,
                            .starts = planning->plan->uses + part->first_row,
                            .in = uses_from(arrays->uses, part->begin),
                            .out = uses_for(planning, part->table, out)};
    memcpy(batch->row_keys + part->first_row, planning->distinct + part->begin,
           part->row_count * sizeof *batch->row_keys);
    if (out.bags && is_direct(planning->plan, part->table)) {
        uint32_t *bags = workspace_of(planning, thread);
        job.in = (struct use_arrays){bags,
                                     .scales = job.out.scales ? (float *)(bags + job.count) : NULL};
        describe_uses(batch, batch->tables[part->table].first_feature, 0, job.count, job.in);
    }
    part->most_uses = dedup_transpose(&job);
}

static void join_pass(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct planning *planning = context;
    const struct key_piece *piece = &planning->plan->pieces[index];
    if (!planning->summaries[index].cursors)
        return;
    uint32_t *rows =
        planning->given.rows + planning->plan->batch.features[piece->feature].first_key;
    const uint32_t *sorted_rows = planning->sorted.rows;
    for (uint32_t i = piece->begin, end = piece->end; i < end; i++)
        rows[i] = sorted_rows[rows[i]];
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
