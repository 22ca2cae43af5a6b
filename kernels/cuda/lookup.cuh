/* Gather and pool. */
#ifndef EMBC_CUDA_LOOKUP_CUH
#define EMBC_CUDA_LOOKUP_CUH

#include "kernels/cuda/sums.cuh"

/* The weights of the rows that a feature's keys name. */
template <bool PLAIN>
struct KeyTerms {
    const device_batch &batch;
    const device_feature &feature;
    row_array weight;
    uint32_t first_key;
    bool weighted;

    DEVICE KeyTerms(const device_batch &of, uint32_t index)
        : batch(of), feature(of.features[index]), weight(feature.weight),
          first_key(feature.shape.first_key), weighted(feature.shape.weighted) {}

    DEVICE Partials partials() const {
        return {batch.partials, feature.partials, quads_of(weight.width)};
    }

    DEVICE Term find(uint32_t key) const {
        return {batch.rows + batch.places[batch.key_rows[first_key + key]],
                weighted ? batch.key_weights[first_key + key] : 1.0F};
    }

    DEVICE Array array(const Term &term) const {
        return Array::of_row<PLAIN>(term.start, weight);
    }

    DEVICE Quad value(const Term &term, const uint4 &bits) const {
        Quad quad = widened(dtype_of<PLAIN>(weight), bits);
        UNROLL
        for (int i = 0; i < 4; i++)
            quad.at[i] *= term.scale;
        return quad;
    }
};

/* A group's bags. It sums them side by side, so that it has several loads in flight even where a
 * bag has one key. */
struct Bags {
    uint32_t begin[ITEMS_PER_GROUP];
    uint32_t length[ITEMS_PER_GROUP];

    DEVICE bool is_long(uint32_t bag) const {
        return length[bag] > SUM_CHUNK_USES;
    }

    DEVICE bool has_key(uint32_t bag, uint32_t nth) const {
        return nth < length[bag] && !is_long(bag);
    }

    template <class Terms>
    DEVICE void sum_short(const Terms &terms, uint32_t quad, Quad sums[ITEMS_PER_GROUP]) const {
        uint32_t longest = 0;
        uint32_t any_key = 0; /* loaded where a bag has no more keys, which saves a branch */
        UNROLL
        for (uint32_t b = 0; b < ITEMS_PER_GROUP; b++)
            if (has_key(b, 0)) {
                longest = max(longest, length[b]);
                any_key = begin[b];
            }
        for (uint32_t nth = 0; nth < longest; nth++) {
            Term found[ITEMS_PER_GROUP];
            uint4 bits[ITEMS_PER_GROUP] = {};
            UNROLL
            for (uint32_t b = 0; b < ITEMS_PER_GROUP; b++)
                found[b] = terms.find(has_key(b, nth) ? begin[b] + nth : any_key);
            UNROLL
            for (uint32_t b = 0; b < ITEMS_PER_GROUP; b++)
                if (has_key(b, nth))
                    bits[b] = terms.array(found[b]).load(quad);
            UNROLL
            for (uint32_t b = 0; b < ITEMS_PER_GROUP; b++)
                if (has_key(b, nth))
                    add(sums[b], terms.value(found[b], bits[b]));
        }
    }
};

template <class Terms>
static DEVICE Bags bags_of(const Terms &terms, const Group &group, const grid_job &work) {
    const batch_feature &shape = terms.feature.shape;
    Bags bags = {};
    UNROLL
    for (uint32_t b = 0; b < ITEMS_PER_GROUP; b++) {
        uint32_t bag = group.item(work, b, ITEMS_PER_GROUP);
        if (has_item(work, bag) && shape.pooling == EMBC_NONE) {
            bags.begin[b] = bag;
            bags.length[b] = 1;
        } else if (has_item(work, bag)) {
            bags.begin[b] = terms.batch.offsets[shape.first_offset + bag];
            bags.length[b] = terms.batch.offsets[shape.first_offset + bag + 1] - bags.begin[b];
        }
    }
    return bags;
}

template <bool PLAIN>
static __global__ void __launch_bounds__(BLOCK_THREADS, PLAIN ? 7 : 5)
    gather_and_pool(device_batch batch, const grid_job *jobs, uint32_t job_count) {
    grid_job work = job_of_block(jobs, job_count);
    KeyTerms<PLAIN> terms(batch, work.owner);
    uint32_t dim = terms.weight.width;
    embc_pooling pooling = terms.feature.shape.pooling;
    Group group(quads_of(dim));
    Bags bags = bags_of(terms, group, work);
    /* Adding to -0 changes no bit, so an unpooled row comes out as it is. */
    float zero = pooling == EMBC_NONE ? -0.0F : 0.0F;

    for (uint32_t quad = group.lane(); quad < quads_of(dim); quad += group.lanes()) {
        Quad sums[ITEMS_PER_GROUP];
        UNROLL
        for (uint32_t b = 0; b < ITEMS_PER_GROUP; b++)
            sums[b] = {{zero, zero, zero, zero}};
        bags.sum_short(terms, quad, sums);
        UNROLL
        for (uint32_t b = 0; b < ITEMS_PER_GROUP; b++) {
            uint32_t bag = group.item(work, b, ITEMS_PER_GROUP);
            if (bags.is_long(b))
                sums[b] =
                    terms.partials().finish(bags.begin[b], bags.begin[b] + bags.length[b], quad);
            if (pooling == EMBC_MEAN && bags.length[b] > 1) {
                UNROLL
                for (int i = 0; i < 4; i++)
                    sums[b].at[i] /= (float)bags.length[b];
            }
            if (has_item(work, bag))
                Array::of_floats<PLAIN>(terms.feature.values + (size_t)bag * dim, dim)
                    .store_nearest(quad, sums[b]);
        }
    }
}

#endif
