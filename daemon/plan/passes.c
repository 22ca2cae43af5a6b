#include "daemon/plan/passes.h"

#include "protocol/validate.h"

#include <math.h>
#include <string.h>

enum { SPLIT_AHEAD = 16 };

/* A piece copies the offsets at which its bags end. check_offsets() then sees to the joints. */
void offsets_pass(void *context, uint32_t index, uint32_t thread) {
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
embc_status check_offsets(struct planning *planning, embc_error *error) {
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

void copy_pass(void *context, uint32_t index, uint32_t thread) {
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
void split_pass(void *context, uint32_t index, uint32_t thread) {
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

void dedup_pass(void *context, uint32_t index, uint32_t thread) {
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

void transpose_pass(void *context, uint32_t index, uint32_t thread) {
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

void join_pass(void *context, uint32_t index, uint32_t thread) {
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
