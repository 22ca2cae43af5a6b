/* fp16 and bf16: widening, and narrowing to nearest or stochastically. A 16-bit value is the low
 * half of a lane_bits. Narrowing saturates, so no row ever holds an infinity or a NaN. */
#ifndef EMBC_ROUNDING_H
#define EMBC_ROUNDING_H

#include "kernels/lanes.h"
#include "protocol/base/types.h"

#define FP32_MAX 3.40282347e+38F
#define BF16_MAX 3.38953139e+38F
#define FP16_MAX 65504.0F

/* As fp32 bits: fp16's smallest normal number, and the difference between the exponents' biases. */
#define FP16_NORMAL_BITS 0x38800000U
#define FP16_REBIAS_BITS 0x38000000U

SHARED uint32_t dtype_bytes(embc_dtype dtype) {
    return dtype == EMBC_FP32 ? 4 : 2;
}

/* Always finite, if `limit` is. */
SHARED lanes lanes_clamp(lanes value, float limit) {
    return lanes_max(lanes_min(value, lanes_of(limit)), lanes_of(-limit));
}

/* All ones where `magnitude` is below `bound`. Both are below 2^31. */
SHARED lane_bits mask_below(lane_bits magnitude, uint32_t bound) {
    return 0U - ((magnitude - bound) >> 31);
}

SHARED lanes widen(embc_dtype dtype, lane_bits half) {
    if (dtype == EMBC_BF16)
        return lanes_from_bits(half << 16);
    /* A subnormal is read with a leading 1, which is then taken away. */
    lane_bits magnitude = (half & 0x7FFFU) << 13;
    lane_bits subnormal = mask_below(magnitude, 1U << 23);
    lanes value = lanes_from_bits(magnitude + FP16_REBIAS_BITS + (subnormal & (1U << 23))) -
                  lanes_from_bits(subnormal & FP16_NORMAL_BITS);
    return lanes_from_bits(lanes_to_bits(value) | ((half & 0x8000U) << 16));
}

/* Ties go to even. */
SHARED lane_bits narrow_nearest(embc_dtype dtype, lanes value) {
    lane_bits bits = lanes_to_bits(lanes_clamp(value, dtype == EMBC_BF16 ? BF16_MAX : FP16_MAX));
    if (dtype == EMBC_BF16)
        return (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
    lane_bits magnitude = bits & 0x7FFFFFFFU;
    lane_bits subnormal = mask_below(magnitude, FP16_NORMAL_BITS);
    lane_bits large = (magnitude - FP16_REBIAS_BITS + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    /* Beside 0.5, fp32 has the spacing of fp16's subnormals, so the addition rounds. */
    lane_bits small = lanes_to_bits(lanes_from_bits(magnitude) + 0.5F) - 0x3F000000U;
    return (small & subnormal) | (large & ~subnormal) | ((bits >> 16) & 0x8000U);
}

/* Rounds away from zero with a chance equal to the fraction that is lost. */
SHARED lane_bits narrow_stochastic(embc_dtype dtype, lanes value, lane_bits noise) {
    lane_bits bits = lanes_to_bits(lanes_clamp(value, dtype == EMBC_BF16 ? BF16_MAX : FP16_MAX));
    if (dtype == EMBC_BF16)
        return (bits + (noise >> 16)) >> 16;
    /* A subnormal is rounded in the lowest normal binade, which has the same spacing. */
    lane_bits magnitude = bits & 0x7FFFFFFFU;
    lane_bits subnormal = mask_below(magnitude, FP16_NORMAL_BITS);
    lanes lifted = lanes_from_bits(magnitude) + lanes_from_bits(subnormal & FP16_NORMAL_BITS);
    lane_bits half = (lanes_to_bits(lifted) - FP16_REBIAS_BITS + (noise >> 19)) >> 13;
    return (half - (subnormal & 0x400U)) | ((bits >> 16) & 0x8000U);
}

SHARED uint64_t scramble(uint64_t value) {
    value = (value ^ (value >> 30)) * UINT64_C(0xBF58476D1CE4E5B9);
    value = (value ^ (value >> 27)) * UINT64_C(0x94D049BB133111EB);
    return value ^ (value >> 31);
}

/* The noise is a function of (seed, table name, t, key, array, element), made in three stages:
 * once a step, once a row, and then with 32-bit operations alone, which vectorise. */
SHARED uint64_t step_noise(uint64_t random_key, uint64_t step) {
    return scramble(random_key + step * UINT64_C(0x9E3779B97F4A7C15));
}

SHARED uint64_t row_noise(uint64_t of_step, uint64_t key) {
    return scramble(of_step ^ key);
}

/* `array` is 0 for the weights, and 1 + its index for a state array. */
SHARED lane_bits element_noise(uint64_t of_row, uint32_t array, lane_bits element) {
    lane_bits noise = (element + (array * EMBC_MAX_DIM + (uint32_t)of_row)) * 0x9E3779B1U;
    noise = (noise ^ (noise >> 16) ^ (uint32_t)(of_row >> 32)) * 0x7FEB352DU;
    return (noise ^ (noise >> 15)) * 0x846CA68BU;
}

#endif
