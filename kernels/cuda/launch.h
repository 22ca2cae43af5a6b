/* The kernels, as the host launches them. One launch serves any mixture of tables: a grid is a list
 * of jobs, one for each table or feature, and a block finds its job by binary search.
 *
 * A group of 1 to 32 lanes works on a row, each lane on quads of 4 values. Which lane takes which
 * value, and so the order of every sum, depends on the batch and on `dim` alone.
 *
 * Every pointer here is one that the GPU can follow. */
#ifndef EMBC_CUDA_LAUNCH_H
#define EMBC_CUDA_LAUNCH_H

#include "kernels/optimizers.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    BLOCK_THREADS = 128,
    WARP_LANES = 32,
    ITEMS_PER_GROUP = 4, /* bags, or rows to update */
    INSPECT_BLOCK_VALUES = 8192,
};

SHARED uint32_t quads_of(uint32_t dim) {
    return (dim + 3) / 4;
}

/* A group has 2 to the power of this many lanes. */
SHARED uint32_t group_shift(uint32_t quads) {
    return (quads > 1) + (quads > 2) + (quads > 4) + (quads > 8) + (quads > 16);
}

SHARED uint32_t groups_per_block(uint32_t quads) {
    return BLOCK_THREADS >> group_shift(quads);
}

/* A plain table is all fp32, a row of it is whole quads that fit one warp, and it has neither FTRL
 * nor per_row_step. A batch is plain if
 * all its tables are, and its outputs or gradients are aligned to 16 bytes. Its kernels give the
 * same bits with fewer registers, so more rows are in flight at once. */
SHARED bool is_plain(const struct row_layout *layout) {
    return layout->weight.dtype == EMBC_FP32 && layout->states[0].dtype == EMBC_FP32 &&
           layout->optimizer != EMBC_FTRL && !layout->states[STEP_STATE].width &&
           layout->weight.width % 4 == 0 && quads_of(layout->weight.width) <= WARP_LANES;
}

/* A sum of more than SUM_CHUNK_USES terms (a long bag, a hot row) is a tree, so that no group has
 * long to work: a launch sums chunks of terms into partial sums, a second sums chunks of those into
 * the first of each, and the sum's own group adds what is left.
 *
 * This gives the index of a long sum's first partial. There is an index for every half chunk of
 * terms, and a long sum has more than one chunk, so no two sums' partials overlap. */
SHARED uint32_t first_partial(uint32_t first_term) {
    return first_term / (SUM_CHUNK_USES / 2);
}

struct sum_chunk {
    uint32_t begin; /* terms; at the second level, partials */
    uint32_t end;
    uint32_t partial; /* where their sum goes */
};

/* A range of a grid's blocks, and the items that they work on. */
struct grid_job {
    uint32_t first_block;
    uint32_t owner; /* the feature, table or layout */
    uint32_t first_item;
    uint32_t item_count;
};

struct grid {
    const struct grid_job *jobs;
    uint32_t job_count;
    uint32_t block_count; /* with none, nothing is launched */
};

struct chunk_level {
    struct grid grid;
    const struct sum_chunk *chunks;
};

enum { CHUNK_LEVELS = 2 };

struct device_feature {
    struct batch_feature shape;
    struct row_array weight;
    int64_t partials; /* the offset of its partial sums in the scratch, in quads */
    float *values;    /* [bag_count, dim]: its outputs, or its gradients */
    float *copy;      /* where inspecting is to copy `values`, or NULL */
};

struct device_table {
    struct row_layout layout;
    struct coefficients coefficients;
    int64_t partials;
    uint32_t first_row;
    uint32_t row_count;
    uint32_t first_feature;
    bool several_features;
    bool scaled;
};

/* struct batch on the device. Pointers alone, which lets the emulator check them all. */
struct device_batch {
    char *rows;
    const uint64_t *places;
    const struct device_feature *features;
    const struct device_table *tables;
    const uint32_t *offsets;
    const uint32_t *key_rows;
    const float *key_weights;
    const uint64_t *row_keys;
    const uint32_t *row_uses;
    const uint32_t *use_bags;
    const uint32_t *use_features;
    const float *use_scales;
    float4 *partials;
};

/* A row's three offsets on its way between its slot and host memory. */
struct device_move {
    uint64_t place;
    uint64_t host;   /* in a staging buffer, or in the RAM tier */
    uint32_t packed; /* in the device's scratch memory */
    uint32_t bytes;
};

enum move_offset { BY_PLACE, BY_HOST, BY_PACKED };

/* Where one leg of that way starts or ends: the memory, and which offset applies to it. */
struct move_end {
    char *memory;
    enum move_offset offset;
};

/* Loads every kernel now, so that no step has to. Fails where there is no code for this GPU. */
cudaError_t load_kernels(void);

/* Items are a feature's bags. */
void launch_lookup(cudaStream_t, const struct device_batch *, bool plain, struct grid bags,
                   const struct chunk_level long_bags[CHUNK_LEVELS]);

/* Raises each table's entry to the bits of its largest gradient. Items are blocks of values. */
void launch_inspect(cudaStream_t, const struct device_batch *, struct grid values,
                    uint32_t *largest);

/* Items are a table's rows. `row_squares` is scratch for a value a row. */
void launch_measure(cudaStream_t, const struct device_batch *, struct grid rows,
                    const struct chunk_level hot_rows[CHUNK_LEVELS], double *row_squares,
                    uint32_t table_count, double *table_squares);
void launch_update(cudaStream_t, const struct device_batch *, bool plain, struct grid rows,
                   const struct chunk_level hot_rows[CHUNK_LEVELS]);

/* Items are the rows to initialise, one for each group of lanes. */
void launch_initialize(cudaStream_t, char *rows, struct grid, const struct row_layout *,
                       const struct row_init *);

/* A leg that crosses the bus gets few blocks, which leaves the GPU to the other kernels. */
void launch_move(cudaStream_t, struct move_end to, struct move_end from, const struct device_move *,
                 uint32_t count, uint32_t mean_bytes, bool crosses_bus);

#ifdef __cplusplus
}
#endif
#endif
