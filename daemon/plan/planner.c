/* A plan is made in passes, each spread over the pool:
 *   copy       features are divided into pieces, which are copied out of the client's reach
 *   split      a large table's keys are radix-partitioned by hash; a small table is one part
 *   dedup      each part finds its distinct keys
 *   transpose  each part lists its rows' uses, by a counting sort
 *   join       the row numbers of a split table go back into the order of its keys
 * Memory traffic sets the pace, so a table that is one feature and one part is "direct": its keys
 * are copied as dedup reads them, and its uses are described just before they are transposed. */
#include "daemon/plan/plan.h"

#include "daemon/plan/dedup.h"
#include "protocol/base/util.h"
#include "protocol/validate.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

enum {
    PIECE_KEYS = 32768,
    PART_KEYS = 32768, /* parts of a split table average half of this or less */
    /* A larger table is left whole too, up to WHOLE_KEYS, if this many like it would fit in the
     * plan: threads then have enough to share. */
    WHOLE_TABLES = 8,
    WHOLE_KEYS = 4 * PART_KEYS,
    MAX_PART_BITS = 10,
    RANGE_ROWS = 2048,
    SPLIT_AHEAD = 16,
};

struct piece {
    uint32_t feature;
    uint32_t begin; /* within the feature */
    uint32_t end;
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

struct build {
    struct planner *planner;
    const struct plan_source *sources;
    unsigned flags;
    struct plan *plan;
    bool weighted, scaled, shared, split; /* whether any feature or table is */
    atomic_bool bad_offsets;

    struct block numbering;
    uint32_t
        *feature_tables; /* [feature_count], in `numbering`: each one's index among the tables */

    struct block scratch;
    struct piece *pieces;
    uint32_t piece_count;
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

static void *carve(uintptr_t *at, uint64_t count, size_t size) {
    uintptr_t start = round_up(*at, 64);
    *at = start + count * size;
    return (void *)start;
}

static embc_status allocate(struct build *build, void (*layout)(struct build *, uintptr_t *),
                            struct account *account, struct block *block, embc_error *error) {
    uintptr_t at = 0;
    layout(build, &at);
    TRY(block_take(account, at + 64, build->flags & PLAN_OPTIONAL, block, error));
    at = (uintptr_t)block->bytes;
    layout(build, &at);
    return EMBC_OK;
}

static struct use_arrays carve_uses(const struct build *build, uintptr_t *at) {
    uint32_t keys = build->plan->batch.key_count;
    if (!(build->flags & PLAN_TRANSPOSE))
        return (struct use_arrays){0};
    struct use_arrays uses = {.bags = carve(at, keys, sizeof(uint32_t))};
    uses.features = build->shared ? carve(at, keys, sizeof(uint32_t)) : NULL;
    uses.scales = build->scaled ? carve(at, keys, sizeof(float)) : NULL;
    return uses;
}

static void lay_out_keys(struct build *build, uintptr_t *at) {
    struct plan *plan = build->plan;
    struct batch *batch = &plan->batch;
    *at += sizeof *plan;
    plan->tables = carve(at, batch->table_count, sizeof *plan->tables);
    batch->tables = carve(at, batch->table_count, sizeof *batch->tables);
    batch->features = carve(at, batch->feature_count, sizeof *batch->features);
    batch->offsets = carve(at, batch->offset_count, sizeof *batch->offsets);
    plan->keys = carve(at, batch->key_count, sizeof *plan->keys);
    batch->key_rows = carve(at, batch->key_count, sizeof *batch->key_rows);
    batch->key_weights = build->weighted ? carve(at, batch->key_count, sizeof(float)) : NULL;
    struct use_arrays uses = carve_uses(build, at);
    batch->use_bags = uses.bags;
    batch->use_features = uses.features;
    batch->use_scales = uses.scales;
}

static void lay_out_scratch(struct build *build, uintptr_t *at) {
    struct plan *plan = build->plan;
    uint32_t keys = plan->batch.key_count;
    build->pieces = carve(at, build->piece_count, sizeof *build->pieces);
    build->parts = carve(at, build->part_count, sizeof *build->parts);
    build->cursors = carve(at, build->cursor_count, sizeof *build->cursors);
    build->distinct = carve(at, keys, sizeof *build->distinct);
    build->given = (struct key_arrays){plan->keys, plan->batch.key_rows, carve_uses(build, at)};
    if (build->split) {
        build->sorted.keys = carve(at, keys, sizeof(uint64_t));
        build->sorted.rows = carve(at, keys, sizeof(uint32_t));
        build->sorted.uses = carve_uses(build, at);
    }
}

static void lay_out_rows(struct build *build, uintptr_t *at) {
    struct plan *plan = build->plan;
    uint32_t rows = plan->batch.row_count;
    plan->ranges = carve(at, plan->range_count, sizeof *plan->ranges);
    plan->batch.row_keys = carve(at, rows, sizeof(uint64_t));
    plan->uses = carve(at, rows + 1, sizeof *plan->uses);
    plan->placement.slots = carve(at, rows, sizeof *plan->placement.slots);
    plan->placement.places = carve(at, rows, sizeof *plan->placement.places);
}

/* ---- The shape: tables, features, pieces and parts ---- */

/* Numbers the features' tables in order of first use. That is the same work as for keys. */
static uint32_t number_tables(struct build *build, uint32_t count) {
    uint64_t *addresses = (uint64_t *)build->numbering.bytes;
    build->feature_tables = (uint32_t *)(addresses + 2 * (size_t)count);
    for (uint32_t i = 0; i < count; i++)
        addresses[i] = (uintptr_t)build->sources[i].table;
    return dedup_keys(&(struct dedup){.count = count,
                                      .source = addresses,
                                      .keys = addresses,
                                      .rows = build->feature_tables,
                                      .distinct = addresses + count,
                                      .table = build->feature_tables + count});
}

static size_t numbering_bytes(uint32_t count) {
    return 2 * sizeof(uint64_t) * count + sizeof(uint32_t) * (count + dedup_table_size(count));
}

static embc_status create_plan(struct build *build, struct account *account, uint32_t count,
                               embc_error *error) {
    struct plan draft = {.batch.feature_count = count, .references = 1, .account = account};
    draft.batch.table_count = number_tables(build, count);
    build->shared = draft.batch.table_count < count;
    for (const struct plan_source *source = build->sources; count--; source++) {
        build->weighted |= source->weights != NULL;
        build->scaled |= source->weights || source->pooling == EMBC_MEAN;
        draft.batch.key_count += source->key_count;
        draft.batch.offset_count += source->pooling == EMBC_NONE ? 0 : source->bag_count + 1;
    }
    build->plan = &draft;
    embc_status status = allocate(build, lay_out_keys, account, &draft.key_block, error);
    build->plan = (struct plan *)draft.key_block.bytes;
    if (status == EMBC_OK)
        *build->plan = draft;
    return status;
}

static bool is_direct(const struct plan *plan, uint32_t table) {
    return plan->batch.tables[table].feature_count == 1 && !plan->tables[table].part_bits;
}

static void describe_tables(struct build *build) {
    struct plan *plan = build->plan;
    struct batch *batch = &plan->batch;
    uint32_t offsets = 0;
    for (uint32_t i = 0, seen = 0; i < batch->feature_count; i++) {
        const struct plan_source *source = &build->sources[i];
        uint32_t at = build->feature_tables[i];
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
                MAX_PART_BITS, log2_up(divide_up(table->key_count, PART_KEYS)) + 1);
        table->first_part = build->part_count;
        build->part_count += 1U << table->part_bits;
        build->split |= table->part_bits > 0;
    }
    for (uint32_t i = 0; i < batch->feature_count; i++) {
        struct batch_feature *feature = &batch->features[i];
        const struct plan_table *table = &plan->tables[feature->table];
        uint64_t pieces = divide_up(feature->key_count, PIECE_KEYS);
        feature->first_key += table->first_key;
        build->piece_count += (uint32_t)pieces;
        build->cursor_count += table->part_bits ? pieces * round_up(1U << table->part_bits, 16) : 0;
    }
}

static void list_pieces(struct build *build) {
    const struct batch *batch = &build->plan->batch;
    struct piece *piece = build->pieces;
    uint32_t *cursors = build->cursors;
    for (uint32_t i = 0; i < batch->feature_count; i++) {
        uint64_t keys = batch->features[i].key_count;
        uint32_t bits = build->plan->tables[batch->features[i].table].part_bits;
        uint64_t pieces = divide_up(keys, PIECE_KEYS);
        for (uint64_t n = 0; n < pieces; n++) {
            *piece++ =
                (struct piece){i, (uint32_t)(n * keys / pieces),
                               (uint32_t)((n + 1) * keys / pieces), 1, bits ? cursors : NULL};
            cursors += bits ? round_up(1U << bits, 16) : 0;
        }
    }
}

static const struct plan_table *table_of_piece(const struct build *build,
                                               const struct piece *piece) {
    return &build->plan->tables[build->plan->batch.features[piece->feature].table];
}

/* Gives each part its range, and each piece its position in each part. Returns the longest. */
static uint32_t place_parts(struct build *build) {
    struct plan *plan = build->plan;
    for (uint32_t i = 0; i < plan->batch.table_count; i++) {
        const struct plan_table *table = &plan->tables[i];
        for (uint32_t n = 0; n < 1U << table->part_bits; n++)
            build->parts[table->first_part + n] =
                (struct part){.table = i, .end = table->part_bits ? 0 : table->key_count};
    }
    for (struct piece *piece = build->pieces; piece < build->pieces + build->piece_count; piece++) {
        struct plan_table *table = &plan->tables[plan->batch.features[piece->feature].table];
        table->largest_weight = fmaxf(table->largest_weight, piece->largest_weight);
        for (uint32_t n = 0; piece->cursors && n < 1U << table->part_bits; n++) {
            uint32_t count = piece->cursors[n];
            piece->cursors[n] = build->parts[table->first_part + n].end;
            build->parts[table->first_part + n].end += count;
        }
    }
    uint32_t longest = 0;
    for (uint32_t i = 0, keys = 0; i < build->part_count; i++) {
        struct part *part = &build->parts[i];
        longest = (uint32_t)max_u64(longest, part->end);
        part->begin = keys;
        keys = part->end += keys;
    }
    return longest;
}

static void number_rows(struct build *build) {
    struct plan *plan = build->plan;
    struct batch *batch = &plan->batch;
    for (struct part *part = build->parts; part < build->parts + build->part_count; part++) {
        part->first_row = batch->row_count;
        batch->row_count += part->row_count;
        batch->tables[part->table].row_count += part->row_count;
    }
    for (uint32_t i = 0; i < batch->table_count; i++) {
        batch->tables[i].first_row = build->parts[plan->tables[i].first_part].first_row;
        plan->range_count += (uint32_t)divide_up(batch->tables[i].row_count, RANGE_ROWS);
    }
}

static void list_ranges(struct build *build) {
    struct plan *plan = build->plan;
    struct row_range *range = plan->ranges;
    for (uint32_t i = 0; i < plan->batch.table_count; i++) {
        uint64_t first = plan->batch.tables[i].first_row;
        uint64_t rows = plan->batch.tables[i].row_count;
        for (uint64_t n = 0, ranges = divide_up(rows, RANGE_ROWS); n < ranges; n++)
            *range++ = (struct row_range){.table = i,
                                          .begin = (uint32_t)(first + n * rows / ranges),
                                          .end = (uint32_t)(first + (n + 1) * rows / ranges)};
    }
    for (const struct part *part = build->parts; part < build->parts + build->part_count; part++) {
        struct plan_table *table = &plan->tables[part->table];
        table->most_uses = (uint32_t)max_u64(table->most_uses, part->most_uses);
    }
    plan->uses[plan->batch.row_count] = plan->batch.key_count;
    plan->batch.row_uses = build->flags & PLAN_TRANSPOSE ? plan->uses : NULL;
}

/* ---- The passes ---- */

static embc_status copy_offsets(const struct build *build, uint32_t index, embc_error *error) {
    const struct plan_source *source = &build->sources[index];
    const struct batch *batch = &build->plan->batch;
    uint32_t *copy = batch->offsets + batch->features[index].first_offset;
    if (source->pooling == EMBC_NONE)
        return EMBC_OK;
    if (source->offsets)
        return validate_offsets(index, source->offsets, source->bag_count, source->key_count, copy,
                                error);
    memcpy(copy, source->checked_offsets, (source->bag_count + 1) * sizeof *copy);
    return EMBC_OK;
}

static void offsets_pass(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct build *build = context;
    embc_error ignored;
    if (copy_offsets(build, index, &ignored) != EMBC_OK)
        build->bad_offsets = true;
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
static struct use_arrays uses_for(const struct build *build, uint32_t table,
                                  struct use_arrays uses) {
    const struct batch_table *shape = &build->plan->batch.tables[table];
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
    struct build *build = context;
    struct piece *piece = &build->pieces[index];
    const struct plan_source *source = &build->sources[piece->feature];
    const struct batch_feature *feature = &build->plan->batch.features[piece->feature];
    uint32_t first = feature->first_key + piece->begin;
    uint32_t count = piece->end - piece->begin;
    uint64_t *keys = build->plan->keys + first;
    if (source->weights) {
        float *weights = build->plan->batch.key_weights + first;
        memcpy(weights, source->weights + piece->begin, count * sizeof *weights);
        piece->largest_weight = largest_magnitude(weights, count);
    }
    if (is_direct(build->plan, feature->table))
        return;
    memcpy(keys, source->keys + piece->begin, count * sizeof *keys);
    struct use_arrays uses = uses_for(build, feature->table, build->given.uses);
    if (uses.bags)
        describe_uses(&build->plan->batch, piece->feature, piece->begin, piece->end,
                      uses_from(uses, feature->first_key));
    if (piece->cursors) {
        uint32_t bits = table_of_piece(build, piece)->part_bits;
        uint32_t *counts = memset(piece->cursors, 0, sizeof *counts << bits);
        for (uint32_t i = 0; i < count; i++)
            counts[part_of(keys[i], bits)]++;
    }
}

/* Until the join pass, a split table's `given.rows` hold each key's position in `sorted`. */
static void split_pass(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct build *build = context;
    const struct piece *piece = &build->pieces[index];
    const struct batch_feature *feature = &build->plan->batch.features[piece->feature];
    const struct plan_table *table = table_of_piece(build, piece);
    uint32_t bits = table->part_bits;
    if (!bits)
        return;
    uint32_t cursors[1 << MAX_PART_BITS] = {0};
    for (uint32_t n = 0; n < 1U << bits; n++)
        cursors[n] = piece->cursors[n] + build->parts[table->first_part + n].begin;
    struct key_arrays from = build->given;
    struct key_arrays to = build->sorted;
    to.uses = uses_for(build, feature->table, to.uses);
    for (uint32_t i = feature->first_key + piece->begin, end = feature->first_key + piece->end;
         i < end; i++) {
        uint32_t at = from.rows[i] = cursors[part_of(from.keys[i], bits)]++;
        __builtin_prefetch(&to.keys[at] + SPLIT_AHEAD, 1);
        to.keys[at] = from.keys[i];
        if (to.uses.bags) {
            __builtin_prefetch(&to.uses.bags[at] + SPLIT_AHEAD, 1);
            to.uses.bags[at] = from.uses.bags[i];
        }
        if (to.uses.features)
            to.uses.features[at] = from.uses.features[i];
        if (to.uses.scales)
            to.uses.scales[at] = from.uses.scales[i];
    }
}

static const struct key_arrays *arrays_of(const struct build *build, const struct part *part) {
    return build->plan->tables[part->table].part_bits ? &build->sorted : &build->given;
}

static uint32_t *workspace_of(const struct build *build, uint32_t thread) {
    return (uint32_t *)build->workspaces.bytes + thread * build->workspace_size;
}

static void dedup_pass(void *context, uint32_t index, uint32_t thread) {
    struct build *build = context;
    struct part *part = &build->parts[index];
    const struct key_arrays *arrays = arrays_of(build, part);
    uint64_t *keys = arrays->keys + part->begin;
    uint32_t feature = build->plan->batch.tables[part->table].first_feature;
    part->row_count = dedup_keys(&(struct dedup){
        .count = part->end - part->begin,
        .source = is_direct(build->plan, part->table) ? build->sources[feature].keys : keys,
        .keys = keys,
        .rows = arrays->rows + part->begin,
        .distinct = build->distinct + part->begin,
        .table = workspace_of(build, thread),
        .seed = build->planner->seed,
    });
}

static void transpose_pass(void *context, uint32_t index, uint32_t thread) {
    struct build *build = context;
    struct part *part = &build->parts[index];
    const struct batch *batch = &build->plan->batch;
    const struct key_arrays *arrays = arrays_of(build, part);
    struct use_arrays out = {batch->use_bags, batch->use_features, batch->use_scales};
    struct transpose job = {.count = part->end - part->begin,
                            .row_count = part->row_count,
                            .first_use = part->begin,
                            .first_row = part->first_row,
                            .rows = arrays->rows + part->begin,
                            .starts = build->plan->uses + part->first_row,
                            .in = uses_from(arrays->uses, part->begin),
                            .out = uses_for(build, part->table, out)};
    memcpy(batch->row_keys + part->first_row, build->distinct + part->begin,
           part->row_count * sizeof *batch->row_keys);
    if (out.bags && is_direct(build->plan, part->table)) {
        uint32_t *bags = workspace_of(build, thread);
        job.in = (struct use_arrays){bags,
                                     .scales = job.out.scales ? (float *)(bags + job.count) : NULL};
        describe_uses(batch, batch->tables[part->table].first_feature, 0, job.count, job.in);
    }
    part->most_uses = dedup_transpose(&job);
}

static void join_pass(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct build *build = context;
    const struct piece *piece = &build->pieces[index];
    uint32_t *rows = build->given.rows + build->plan->batch.features[piece->feature].first_key;
    const uint32_t *sorted_rows = build->sorted.rows;
    for (uint32_t i = piece->begin, end = piece->cursors ? piece->end : 0; i < end; i++)
        rows[i] = sorted_rows[rows[i]];
}

static embc_status run_passes(struct build *build, embc_error *error) {
    struct plan *plan = build->plan;
    struct pool *pool = build->planner->pool;
    uint32_t keys = plan->batch.key_count;
    TRY(allocate(build, lay_out_scratch, plan->account, &build->scratch, error));
    spread(pool, plan->batch.feature_count, plan->batch.offset_count / 4, offsets_pass, build);
    for (uint32_t i = 0; build->bad_offsets && i < plan->batch.feature_count; i++)
        TRY(copy_offsets(build, i, error));

    list_pieces(build);
    spread(pool, build->piece_count, keys, copy_pass, build);
    build->workspace_size = dedup_table_size(place_parts(build));
    TRY(block_take(plan->account, pool_threads(pool) * build->workspace_size * sizeof(uint32_t),
                   build->flags & PLAN_OPTIONAL, &build->workspaces, error));
    if (build->split)
        spread(pool, build->piece_count, keys, split_pass, build);
    spread(pool, build->part_count, keys, dedup_pass, build);

    number_rows(build);
    TRY(allocate(build, lay_out_rows, plan->account, &plan->row_block, error));
    spread(pool, build->part_count, keys, transpose_pass, build);
    if (build->split)
        spread(pool, build->piece_count, keys, join_pass, build);
    list_ranges(build);
    return EMBC_OK;
}

embc_status plan_make(struct planner *planner, struct account *account,
                      const struct plan_source *sources, uint32_t count, unsigned flags,
                      struct plan **made, embc_error *error) {
    struct build build = {.planner = planner, .sources = sources, .flags = flags};
    TRY(block_take(account, numbering_bytes(count), flags & PLAN_OPTIONAL, &build.numbering,
                   error));
    embc_status status = create_plan(&build, account, count, error);
    if (status == EMBC_OK)
        describe_tables(&build);
    block_give(account, &build.numbering);
    TRY(status);
    status = run_passes(&build, error);
    block_give(account, &build.workspaces);
    block_give(account, &build.scratch);
    if (status == EMBC_OK)
        *made = build.plan;
    else
        plan_free(build.plan);
    return status;
}
