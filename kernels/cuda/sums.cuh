/* Sums in a fixed order, of a bag's rows and of a row's gradients; launch.h describes the tree.
 *
 * A `Terms` says what is summed. find() gives where a term lies, and value() what it adds. */
#ifndef EMBC_CUDA_SUMS_CUH
#define EMBC_CUDA_SUMS_CUH

#include "kernels/cuda/quads.cuh"

struct Term {
    char *start;
    float scale;
};

template <class Terms>
static DEVICE Quad sum_terms(const Terms &terms, uint32_t begin, uint32_t end, uint32_t quad) {
    Quad sum = {};
    for (; begin < end; begin += IN_FLIGHT) {
        Term found[IN_FLIGHT] = {};
        uint4 bits[IN_FLIGHT] = {};
        UNROLL
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            found[i] = terms.find(min(begin + i, end - 1));
        UNROLL
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            if (begin + i < end)
                bits[i] = terms.array(found[i]).load(quad);
        UNROLL
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            if (begin + i < end)
                add(sum, terms.value(found[i], bits[i]));
    }
    return sum;
}

/* The partial sums of one feature or table. */
struct Partials {
    float4 *all;
    int64_t first;
    uint32_t quads;

    DEVICE float4 &at(uint32_t partial, uint32_t quad) const {
        return all[first + (int64_t)partial * quads + quad];
    }

    DEVICE Quad sum(uint32_t begin, uint32_t end, uint32_t stride, uint32_t quad) const {
        Quad total = {};
        for (; begin < end; begin += IN_FLIGHT * stride) {
            float4 parts[IN_FLIGHT] = {};
            UNROLL
            for (uint32_t i = 0; i < IN_FLIGHT; i++)
                if (begin + i * stride < end)
                    parts[i] = at(begin + i * stride, quad);
            UNROLL
            for (uint32_t i = 0; i < IN_FLIGHT; i++)
                add(total, {{parts[i].x, parts[i].y, parts[i].z, parts[i].w}});
        }
        return total;
    }

    /* What the two launches have left of the long sum of these terms. */
    DEVICE Quad finish(uint32_t begin, uint32_t end, uint32_t quad) const {
        uint32_t count = (end - begin + SUM_CHUNK_USES - 1) / SUM_CHUNK_USES;
        return sum(first_partial(begin), first_partial(begin) + count,
                   count > SUM_CHUNK_USES ? SUM_CHUNK_USES : 1, quad);
    }
};

template <class Terms>
static __global__ void __launch_bounds__(BLOCK_THREADS)
    sum_chunks(device_batch batch, const grid_job *jobs, uint32_t job_count,
               const sum_chunk *chunks, uint32_t level) {
    grid_job work = job_of_block(jobs, job_count);
    Terms terms(batch, work.owner);
    Partials partials = terms.partials();
    Group group(partials.quads);
    if (!has_item(work, group.item(work)))
        return;
    sum_chunk part = chunks[work.first_item + group.item(work)];
    for (uint32_t quad = group.lane(); quad < partials.quads; quad += group.lanes()) {
        Quad sum = level == 0 ? sum_terms(terms, part.begin, part.end, quad)
                              : partials.sum(part.begin, part.end, 1, quad);
        partials.at(part.partial, quad) = {sum.at[0], sum.at[1], sum.at[2], sum.at[3]};
    }
}

#endif
