/* Row initialisation, compiled once for each instruction set. The loop over Philox blocks is
 * written so that the compiler vectorises it, with one block in each lane. */
#ifndef EMBC_CPU_INITIALIZE_H
#define EMBC_CPU_INITIALIZE_H

#include "kernels/cpu/arrays.h"
#include "kernels/initial.h"

SHARED void draw_blocks(struct row_layout layout, embc_init init, uint64_t key, float *weights) {
    layout.init = init;
    for (uint32_t first = 0; first * INITIAL_BLOCK < layout.weight.width; first += LANES) {
        float *group = weights + (size_t)first * INITIAL_BLOCK;
        for (uint32_t lane = 0; lane < LANES; lane++)
            initial_weights(&layout, key, first + lane, group + (size_t)lane * INITIAL_BLOCK);
    }
}

static __attribute__((flatten)) void initialize(const struct row_layout *layout, uint64_t key,
                                                void *row) {
    if (layout->init == EMBC_ZEROS || layout->weight.width < LANES) {
        row_initialize(layout, key, row);
        return;
    }
    float weights[EMBC_MAX_DIM];
    if (layout->init == EMBC_NORMAL)
        draw_blocks(*layout, EMBC_NORMAL, key, weights);
    else
        draw_blocks(*layout, EMBC_UNIFORM, key, weights);
    row_pack(layout, weights, NULL, row);
}

#endif
