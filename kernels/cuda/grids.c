#include "kernels/cuda/grids.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>

struct builder {
    struct grids *grids;
    struct sum_chunk *chunks;
    uint32_t chunk_count;
    uint32_t *long_sums; /* of the owners in turn, each one's ended by NO_SUM */
};

#define NO_SUM UINT32_MAX

/* The bags of a feature, or the rows of a table. Sum i has the terms from bounds[i] on. */
struct sums {
    const uint32_t *bounds;
    uint32_t count;
    uint32_t quads;
    int64_t *partials;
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

static void add_chunks(struct builder *builder, uint32_t level, uint32_t begin, uint32_t end) {
    uint32_t partial = first_partial(begin);
    if (level > 0) {
        end = partial + divide_up(end - begin, SUM_CHUNK_USES);
        begin = partial;
    }
    if (end - begin <= SUM_CHUNK_USES)
        return;
    for (; begin < end; begin += SUM_CHUNK_USES)
        builder->chunks[builder->chunk_count++] = (struct sum_chunk){
            begin, min_u64(begin + SUM_CHUNK_USES, end), level > 0 ? begin : partial++};
}

/* Lists the long sums, and gives room to the partials from the first of them to the last. */
static uint32_t *find_long_sums(const struct sums *sums, uint32_t *list, uint64_t *partial_quads) {
    uint32_t *first = list;
    for (uint32_t i = 0; i < sums->count; i++)
        if (sums->bounds[i + 1] - sums->bounds[i] > SUM_CHUNK_USES)
            *list++ = i;
    if (list > first) {
        int64_t lowest = first_partial(sums->bounds[*first]);
        *sums->partials = (int64_t)*partial_quads - lowest * sums->quads;
        *partial_quads += (first_partial(sums->bounds[list[-1] + 1]) - lowest) * sums->quads;
    }
    *list++ = NO_SUM;
    return list;
}

static void add_long_sums(struct builder *builder, enum grid_name name, const struct sums *owners,
                          uint32_t count) {
    /* A lookup and a step never run at once, so their partials share the scratch. */
    uint64_t partial_quads = 0;
    uint32_t *sum = builder->long_sums;
    for (uint32_t owner = 0; owner < count; owner++)
        sum = find_long_sums(&owners[owner], sum, &partial_quads);
    builder->grids->partial_quads = max_u64(builder->grids->partial_quads, partial_quads);

    for (uint32_t level = 0; level < CHUNK_LEVELS; level++) {
        sum = builder->long_sums;
        for (uint32_t owner = 0; owner < count; owner++, sum++) {
            uint32_t first = builder->chunk_count;
            for (const uint32_t *bounds = owners[owner].bounds; *sum != NO_SUM; sum++)
                add_chunks(builder, level, bounds[*sum], bounds[*sum + 1]);
            add_job(builder->grids, name + level, owner, first, builder->chunk_count - first,
                    groups_per_block(owners[owner].quads));
        }
    }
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

bool grids_make(struct grids *grids, const struct batch *batch, struct device_feature *features,
                struct device_table *tables) {
    uint64_t owner_count = max_u64(batch->feature_count, batch->table_count);
    uint64_t most_jobs = GRID_COUNT * owner_count;
    /* Neither level, of bags or of rows, has more chunks than there are partials. */
    uint64_t most_chunks = 2 * CHUNK_LEVELS * (uint64_t)first_partial(batch->key_count);
    uint64_t most_bytes =
        most_jobs * sizeof(struct grid_job) + most_chunks * sizeof(struct sum_chunk);
    *grids = (struct grids){.jobs = memory_resize(NULL, most_bytes + 1, 1)};
    struct sums *owners = memory_new(owner_count, sizeof *owners);
    uint32_t *long_sums =
        memory_new(owner_count + batch->key_count / SUM_CHUNK_USES, sizeof *long_sums);
    bool made = grids->jobs && owners && long_sums;
    if (made) {
        struct builder builder = {grids, (struct sum_chunk *)(grids->jobs + most_jobs), 0,
                                  long_sums};
        add_lookup(&builder, batch, features, owners);
        add_step(&builder, batch, features, tables, owners);
        uint64_t chunk_bytes = builder.chunk_count * sizeof(struct sum_chunk);
        memmove(grids->jobs + grids->job_count, builder.chunks, chunk_bytes);
        grids->bytes = grids->job_count * sizeof(struct grid_job) + chunk_bytes;
    }
    free(long_sums);
    free(owners);
    return made;
}
