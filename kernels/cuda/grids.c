#include "kernels/cuda/grids.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>

enum { RANGE_SUMS = 4096 };

/* The bags of a feature, or the rows of a table. Sum i has the terms from bounds[i] on. */
struct sums {
    const uint32_t *bounds;
    uint32_t count;
    uint32_t quads;
    int64_t *partials;
};

/* A task of the pool: some of one owner's sums. Counting narrows it to its first and last long one.
 */
struct sum_range {
    const uint32_t *begin; /* in the owner's bounds */
    const uint32_t *end;
    uint32_t owner;
    uint32_t chunk_count[CHUNK_LEVELS];
    uint32_t first_chunk[CHUNK_LEVELS];
};

struct builder {
    struct pool *pool;
    struct grids *grids;
    struct sum_chunk *chunks;
    uint32_t chunk_count;
    struct sum_range *ranges;
};

/* A grid's jobs are added one after the other. */
static void add_job(struct grids *grids, enum grid_name name, uint32_t owner, uint32_t first_item,
                    uint32_t item_count, uint32_t items_per_block) {
    if (!item_count)
        return;
    if (!grids->of[name].job_count++)
        grids->of[name].first_job = grids->job_count;
    grids->jobs[grids->job_count++] =
        (struct grid_job){grids->of[name].block_count, owner, first_item, item_count};
    grids->of[name].block_count += divide_up(item_count, items_per_block);
}

/* How many chunks a sum of that many terms has at a level. */
static uint32_t chunks_of(uint32_t terms, uint32_t level) {
    uint32_t parts = level > 0 ? divide_up(terms, SUM_CHUNK_USES) : terms;
    return parts > SUM_CHUNK_USES ? divide_up(parts, SUM_CHUNK_USES) : 0;
}

static void count_chunks(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    struct sum_range *range = &((const struct builder *)context)->ranges[task];
    struct sum_range found = {.owner = range->owner};
    for (const uint32_t *sum = range->begin; sum < range->end; sum++) {
        if (sum[1] - sum[0] <= SUM_CHUNK_USES)
            continue;
        found.begin = found.begin ? found.begin : sum;
        found.end = sum + 1;
        for (uint32_t level = 0; level < CHUNK_LEVELS; level++)
            found.chunk_count[level] += chunks_of(sum[1] - sum[0], level);
    }
    *range = found;
}

static struct sum_chunk *add_chunks(struct sum_chunk *chunk, uint32_t level, uint32_t begin,
                                    uint32_t end) {
    uint32_t count = chunks_of(end - begin, level), partial = first_partial(begin);
    if (level > 0) {
        end = partial + divide_up(end - begin, SUM_CHUNK_USES);
        begin = partial;
    }
    for (; count > 0; count--, begin += SUM_CHUNK_USES)
        *chunk++ = (struct sum_chunk){begin, min_u64(begin + SUM_CHUNK_USES, end),
                                      level > 0 ? begin : partial++};
    return chunk;
}

static void write_chunks(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct builder *builder = context;
    const struct sum_range *range = &builder->ranges[task];
    for (uint32_t level = 0; level < CHUNK_LEVELS && range->chunk_count[level]; level++) {
        struct sum_chunk *chunk = builder->chunks + range->first_chunk[level];
        for (const uint32_t *sum = range->begin; sum < range->end; sum++)
            chunk = add_chunks(chunk, level, sum[0], sum[1]);
    }
}

/* Gives how many ranges have a long sum, and keeps only those. */
static uint32_t find_long_sums(struct builder *builder, const struct sums *owners, uint32_t count) {
    uint32_t ranges = 0, kept = 0;
    uint64_t sums = 0;
    for (uint32_t owner = 0; owner < count; sums += owners[owner++].count)
        for (uint32_t at = 0; at < owners[owner].count; at += RANGE_SUMS)
            builder->ranges[ranges++] = (struct sum_range){
                owners[owner].bounds + at,
                owners[owner].bounds + min_u64(at + RANGE_SUMS, owners[owner].count),
                .owner = owner};
    if (sums > RANGE_SUMS)
        pool_run(builder->pool, ranges, count_chunks, builder);
    for (uint32_t i = 0; i < ranges; i++) {
        if (sums <= RANGE_SUMS)
            count_chunks(builder, i, 0);
        if (builder->ranges[i].begin)
            builder->ranges[kept++] = builder->ranges[i];
    }
    return kept;
}

static void add_long_sums(struct builder *builder, enum grid_name name, const struct sums *owners,
                          uint32_t count) {
    uint32_t range_count = find_long_sums(builder, owners, count);
    struct sum_range *end = builder->ranges + range_count;
    uint64_t partial_quads = 0;
    for (uint32_t level = 0; level < CHUNK_LEVELS; level++)
        for (struct sum_range *first = builder->ranges, *next; first < end; first = next) {
            const struct sums *sums = &owners[first->owner];
            for (next = first; next < end && next->owner == first->owner; next++) {
                next->first_chunk[level] = builder->chunk_count;
                builder->chunk_count += next->chunk_count[level];
            }
            add_job(builder->grids, name + level, first->owner, first->first_chunk[level],
                    builder->chunk_count - first->first_chunk[level],
                    groups_per_block(sums->quads));
            if (level > 0)
                continue;
            /* An owner has room for the partials from its first long sum to its last. */
            int64_t lowest = first_partial(*first->begin);
            *sums->partials = (int64_t)partial_quads - lowest * sums->quads;
            partial_quads += (first_partial(*next[-1].end) - lowest) * sums->quads;
        }
    /* A lookup and a step never run at once, so their partials share the scratch. */
    builder->grids->partial_quads = max_u64(builder->grids->partial_quads, partial_quads);
    pool_run(builder->pool, range_count, write_chunks, builder);
}

static void add_lookup(struct builder *builder, const struct batch *batch,
                       struct device_feature *features, struct sums *owners) {
    for (uint32_t f = 0; f < batch->feature_count; f++) {
        const struct batch_feature *shape = &batch->features[f];
        owners[f] = (struct sums){.quads = quads_of(features[f].weight.width),
                                  .partials = &features[f].partials};
        if (shape->pooling != EMBC_NONE && shape->bag_count && batch->offsets) {
            owners[f].bounds = batch->offsets + shape->first_offset;
            owners[f].count = shape->bag_count;
        }
        add_job(builder->grids, GRID_BAGS, f, 0, shape->bag_count,
                ITEMS_PER_GROUP * groups_per_block(owners[f].quads));
    }
    add_long_sums(builder, GRID_LONG_BAGS, owners, batch->feature_count);
}

static void add_step(struct builder *builder, const struct batch *batch,
                     const struct device_feature *features, struct device_table *tables,
                     struct sums *owners) {
    for (uint32_t f = 0; f < batch->feature_count; f++) {
        uint64_t values = (uint64_t)features[f].shape.bag_count * features[f].weight.width;
        add_job(builder->grids, GRID_VALUES, f, 0, divide_up(values, INSPECT_BLOCK_VALUES), 1);
    }
    if (!batch->row_uses)
        return;
    for (uint32_t t = 0; t < batch->table_count; t++) {
        owners[t] = (struct sums){batch->row_uses + tables[t].first_row, tables[t].row_count,
                                  quads_of(tables[t].layout.weight.width), &tables[t].partials};
        add_job(builder->grids, GRID_ROWS, t, tables[t].first_row, tables[t].row_count,
                ITEMS_PER_GROUP * groups_per_block(owners[t].quads));
    }
    add_long_sums(builder, GRID_HOT_ROWS, owners, batch->table_count);
}

bool grids_make(struct grids *grids, struct pool *pool, const struct batch *batch,
                struct device_feature *features, struct device_table *tables) {
    uint64_t owner_count = max_u64(batch->feature_count, batch->table_count);
    uint64_t job_bytes = GRID_COUNT * owner_count * sizeof(struct grid_job);
    /* Neither level, of bags or of rows, has more chunks than there are partials. */
    uint64_t most_chunks = 2 * CHUNK_LEVELS * (uint64_t)first_partial(batch->key_count);
    *grids = (struct grids){
        .jobs = memory_resize(NULL, job_bytes + most_chunks * sizeof(struct sum_chunk) + 1, 1),
        .chunks_at = job_bytes};
    struct sums *owners = memory_new(owner_count, sizeof *owners);
    struct sum_range *ranges = memory_new(
        owner_count + max_u64(batch->row_count, batch->offset_count) / RANGE_SUMS, sizeof *ranges);
    bool made = grids->jobs && owners && ranges;
    if (made) {
        memset(grids->jobs, 0, job_bytes);
        struct builder builder = {pool, grids,
                                  (struct sum_chunk *)((char *)grids->jobs + job_bytes), 0, ranges};
        add_lookup(&builder, batch, features, owners);
        add_step(&builder, batch, features, tables, owners);
        grids->bytes = job_bytes + builder.chunk_count * sizeof(struct sum_chunk);
    }
    free(ranges);
    free(owners);
    return made;
}
