/* The kernels that put whole rows into slots and take them out. */
#ifndef EMBC_CUDA_ROWS_CUH
#define EMBC_CUDA_ROWS_CUH

#include "kernels/cuda/quads.cuh"
#include "kernels/initial.h"

static_assert(INITIAL_BLOCK == 4, "a quad is one block of initial weights");

/* The bytes between a row's arrays are stored too. */
static DEVICE void clear_gaps(const row_layout &layout, char *slot) {
    uint32_t end = layout.weight.width * dtype_bytes(layout.weight.dtype);
    for (const row_array &array : layout.states) {
        for (; end < array.offset; end++)
            slot[end] = 0;
        end += array.width * dtype_bytes(array.dtype);
    }
}

static __global__ void __launch_bounds__(BLOCK_THREADS)
    initialize_rows(char *rows, const grid_job *jobs, uint32_t job_count, const row_layout *layouts,
                    const row_init *inits) {
    grid_job work = job_of_block(jobs, job_count);
    const row_layout &layout = layouts[work.owner];
    Group group(quads_of(layout.weight.width));
    if (!has_item(work, group.item(work)))
        return;
    row_init init = inits[work.first_item + group.item(work)];
    char *slot = rows + init.place;
    for (uint32_t quad = group.lane(); quad < quads_of(layout.weight.width);
         quad += group.lanes()) {
        Quad weights;
        initial_weights(&layout, init.key, quad, weights.at);
        Array::of_row(slot, layout.weight).store_nearest(quad, weights);
        for (uint32_t s = 0; s < MAX_STATES; s++) {
            const row_array &array = layout.states[s];
            float state = layout.initial_states[s];
            if (quad < quads_of(array.width))
                Array::of_row(slot, array).store_nearest(quad, {{state, state, state, state}});
        }
    }
    if (group.lane() == 0)
        clear_gaps(layout, slot);
}

static DEVICE uint64_t offset_of(const device_move &move, move_offset which) {
    return which == BY_PLACE ? move.place : which == BY_HOST ? move.host : move.packed;
}

static __global__ void __launch_bounds__(BLOCK_THREADS)
    move_rows(char *target, move_offset target_offset, char *source, move_offset source_offset,
              const device_move *moves, uint32_t count, uint32_t mean_quads) {
    Group group(mean_quads);
    uint32_t groups = gridDim.x * groups_per_block(mean_quads);
    for (uint32_t row = group.item({0, 0, 0, count}); row < count; row += groups) {
        device_move move = moves[row];
        uint4 *to = (uint4 *)(target + offset_of(move, target_offset));
        const uint4 *from = (const uint4 *)(source + offset_of(move, source_offset));
        uint32_t quads = move.bytes / sizeof(uint4), lanes = group.lanes();
        for (uint32_t quad = group.lane(); quad < quads; quad += IN_FLIGHT * lanes) {
            uint4 bits[IN_FLIGHT] = {};
            UNROLL
            for (uint32_t i = 0; i < IN_FLIGHT; i++)
                if (quad + i * lanes < quads)
                    bits[i] = from[quad + i * lanes];
            UNROLL
            for (uint32_t i = 0; i < IN_FLIGHT; i++)
                if (quad + i * lanes < quads)
                    to[quad + i * lanes] = bits[i];
        }
    }
}

#endif
