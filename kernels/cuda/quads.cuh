/* What all kernels share: finding a thread's work, and moving 4 values at a time. */
#ifndef EMBC_CUDA_QUADS_CUH
#define EMBC_CUDA_QUADS_CUH

#include "kernels/cuda/launch.h"

#define DEVICE __device__ __forceinline__

#ifdef __CUDACC__
#define UNROLL _Pragma("unroll")
constexpr bool bounds_sabotaged = false;
#else
#define UNROLL _Pragma("GCC unroll 4")
static bool bounds_sabotaged;
#endif

constexpr uint32_t IN_FLIGHT = 4; /* loads that a lane starts before it waits for the first */

static DEVICE grid_job job_of_block(const grid_job *jobs, uint32_t count) {
    uint32_t low = 0;
    while (count > 1) {
        uint32_t half = count / 2;
        low += jobs[low + half].first_block <= blockIdx.x ? half : 0;
        count -= half;
    }
    return jobs[low];
}

static DEVICE bool has_item(const grid_job &work, uint32_t item) {
    return item < work.item_count || bounds_sabotaged;
}

/* The lanes that work on one row. Groups in a warp diverge, so each syncs under its own mask. */
struct Group {
    uint32_t shift;

    DEVICE explicit Group(uint32_t quads) : shift(group_shift(quads)) {}

    DEVICE uint32_t lanes() const {
        return 1U << shift;
    }

    DEVICE uint32_t lane() const {
        return threadIdx.x & (lanes() - 1);
    }

    DEVICE uint32_t mask() const {
        return (~0U >> (WARP_LANES - lanes())) << (threadIdx.x % WARP_LANES - lane());
    }

    /* Its `nth` item of `each` in the job. Neighbouring groups take neighbouring items. */
    DEVICE uint32_t item(const grid_job &work, uint32_t nth = 0, uint32_t each = 1) const {
        return ((blockIdx.x - work.first_block) * each + nth) * (BLOCK_THREADS >> shift) +
               (threadIdx.x >> shift);
    }

    /* Every lane gets the same bits. */
    template <class T>
    DEVICE T sum(T value) const {
        for (uint32_t distance = lanes() / 2; distance; distance /= 2)
            value += __shfl_xor_sync(mask(), value, distance);
        return value;
    }
};

struct Quad {
    float at[4];
};

static DEVICE void add(Quad &sum, const Quad &term) {
    UNROLL
    for (int i = 0; i < 4; i++)
        sum.at[i] += term.at[i];
}

template <class T>
static DEVICE T sum_of_squares(const Quad &quad) {
    T sum = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        sum += (T)quad.at[i] * (T)quad.at[i];
    return sum;
}

/* PLAIN, here and in the kernels, is for the plain batches of launch.h. */
template <bool PLAIN>
static DEVICE embc_dtype dtype_of(const row_array &array) {
    return PLAIN ? EMBC_FP32 : array.dtype;
}

/* Values in memory. Loading is apart from widening, so that many loads can be in flight at once. */
struct Array {
    char *start;
    uint32_t width;
    embc_dtype dtype;
    bool aligned; /* it is whole quads, each on its own boundary */

    /* The layout aligns every array that is whole quads. */
    template <bool PLAIN = false>
    static DEVICE Array of_row(char *row, const row_array &array) {
        return {row + array.offset, array.width, dtype_of<PLAIN>(array),
                PLAIN || array.width % 4 == 0};
    }

    template <bool PLAIN = false>
    static DEVICE Array of_floats(float *values, uint32_t width) {
        return {(char *)values, width, EMBC_FP32,
                PLAIN || ((uintptr_t)values / 4 | width) % 4 == 0};
    }

    /* Values past the end are 0. */
    DEVICE uint4 load(uint32_t quad) const {
        if (aligned && dtype == EMBC_FP32)
            return ((const uint4 *)start)[quad];
        if (aligned) {
            uint2 halves = ((const uint2 *)start)[quad];
            return {halves.x, halves.y, 0, 0};
        }
        uint32_t bits[4] = {};
        UNROLL
        for (uint32_t i = 0, at = 4 * quad; i < 4; i++, at++)
            if (at < width)
                bits[i] = dtype == EMBC_FP32 ? ((const uint32_t *)start)[at]
                                             : ((const uint16_t *)start)[at];
        if (dtype == EMBC_FP32)
            return {bits[0], bits[1], bits[2], bits[3]};
        return {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16, 0, 0};
    }

    /* `narrow(value, index)` gives the 16 bits of a value, where the dtype has 16. */
    template <class Narrow>
    DEVICE void store(uint32_t quad, const Quad &values, Narrow narrow) const {
        uint32_t bits[4];
        UNROLL
        for (uint32_t i = 0; i < 4; i++)
            bits[i] = __float_as_uint(values.at[i]);
        if (dtype != EMBC_FP32) {
            UNROLL
            for (uint32_t i = 0; i < 4; i++)
                bits[i] = narrow(values.at[i], 4 * quad + i);
        }
        if (aligned && dtype == EMBC_FP32) {
            ((uint4 *)start)[quad] = {bits[0], bits[1], bits[2], bits[3]};
        } else if (aligned) {
            ((uint2 *)start)[quad] = {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
        } else {
            UNROLL
            for (uint32_t i = 0, at = 4 * quad; i < 4; i++, at++)
                if (at < width && dtype == EMBC_FP32)
                    ((uint32_t *)start)[at] = bits[i];
                else if (at < width)
                    ((uint16_t *)start)[at] = (uint16_t)bits[i];
        }
    }

    DEVICE void store_nearest(uint32_t quad, const Quad &values) const {
        store(quad, values, [&](float value, uint32_t) { return narrow_nearest(dtype, value); });
    }
};

static DEVICE Quad widened(embc_dtype dtype, const uint4 &bits) {
    if (dtype == EMBC_FP32)
        return {{__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                 __uint_as_float(bits.w)}};
    return {{widen(dtype, bits.x & 0xFFFFU), widen(dtype, bits.x >> 16),
             widen(dtype, bits.y & 0xFFFFU), widen(dtype, bits.y >> 16)}};
}

#endif
