/* The inner loops of the CPU back end: one set for each instruction set, all from the headers
 * beside this one. Each works on a range of one feature or one table, on the calling thread. */
#ifndef EMBC_CPU_ROUTINES_H
#define EMBC_CPU_ROUTINES_H

#include "kernels/optimizers.h"

/* Bags `begin` to `end` of one feature. */
struct bag_range {
    const char *memory;
    const uint64_t *places;
    const struct batch *batch;
    const struct batch_feature *feature;
    float *output; /* of the feature's bag 0 */
    uint32_t begin;
    uint32_t end;
};

/* The batch's rows `begin` to `end`, all of one table. */
struct update_range {
    char *memory;
    const uint64_t *places;
    const struct batch *batch;
    const struct batch_table *table;
    const struct span *gradients;
    struct coefficients coefficients;
    uint32_t begin;
    uint32_t end;
};

struct cpu_routines {
    void (*gather)(const struct bag_range *);
    /* The bits of the largest magnitude. NaN counts as larger than infinity. */
    uint32_t (*largest_bits)(const float *values, size_t count);
    double (*measure)(const struct update_range *);
    void (*update)(const struct update_range *);
    /* As row_initialize(). */
    void (*initialize)(const struct row_layout *, uint64_t key, void *row);
};

extern const struct cpu_routines avx512_routines, avx2_routines, portable_routines;

static inline float *span_values(struct span span) {
    return span.buffer ? (float *)(span.buffer->host + span.offset) : NULL;
}

#endif
