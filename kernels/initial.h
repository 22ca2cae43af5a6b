/* A row's initial value. Rows that were never updated are not stored, so these bits are part of
 * the store format: docs/optimizers.md defines them, and golden vectors pin them.
 *
 * Every operation is an integer one or a correctly rounded fp32 one, with subnormals kept. */
#ifndef EMBC_INITIAL_H
#define EMBC_INITIAL_H

#include "kernels/layout.h"
#include "kernels/philox.h"
#include "kernels/rounding.h"

enum { INITIAL_BLOCK = 4 };

/* A product that is never fused with a sum. Host code is built with -ffp-contract=off. */
SHARED float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(a, b);
#else
    return a * b;
#endif
}

/* An odd multiple of 2^-24 in (-1, 1), from the word's top 24 bits. */
SHARED float unit_uniform(uint32_t word) {
    return rounded_product((float)((int32_t)((word >> 7) | 1U) - (1 << 24)), 1.0F / (1 << 24));
}

/* 1 + x (a + x (b + x c)) */
SHARED float cubic(float x, float a, float b, float c) {
    return 1.0F + rounded_product(x, a + rounded_product(x, b + rounded_product(x, c)));
}

/* sqrt(-2 ln u) for u = 2^-halvings * m in (0, 1], with m near 1, and ln m by its atanh series. */
SHARED float normal_radius(uint32_t word) {
    uint32_t bits = float_bits((float)(int32_t)((word >> 1) | 1U));
    uint32_t exponent = (bits - 0x3F3504F3U) >> 23;
    float m = bits_float(bits - (exponent << 23));
    float s = (m - 1.0F) / (m + 1.0F);
    float series = cubic(rounded_product(s, s), 1.0F / 3, 1.0F / 5, 1.0F / 7);
    float halvings = (float)(31 - (int32_t)exponent);
    return sqrtf(rounded_product(halvings, 1.38629436F) -
                 rounded_product(rounded_product(4.0F, s), series));
}

/* Box and Muller's transform. The angle is within 45 degrees of an axis that two bits choose. */
SHARED void unit_normals(uint32_t radius_word, uint32_t angle_word, float *first, float *second) {
    float angle = rounded_product(unit_uniform(angle_word), 0.785398163F);
    float square = rounded_product(angle, angle);
    float sine = rounded_product(angle, cubic(square, -1.0F / 6, 1.0F / 120, -1.0F / 5040));
    float cosine = sqrtf(1.0F - rounded_product(sine, sine));
    float radius = normal_radius(radius_word);
    radius = angle_word & 2U ? -radius : radius;
    *first = rounded_product(radius, angle_word & 1U ? sine : cosine);
    *second = rounded_product(radius, angle_word & 1U ? cosine : sine);
}

SHARED float finite_product(float a, float b) {
    float product = rounded_product(a, b);
    product = product < FP32_MAX ? product : FP32_MAX;
    return product > -FP32_MAX ? product : -FP32_MAX;
}

/* The weights from INITIAL_BLOCK * block on, finite, before narrow_nearest(). It has no loop, so
 * that a loop over blocks can be vectorised. */
SHARED void initial_weights(const struct row_layout *layout, uint64_t key, uint32_t block,
                            float weights[INITIAL_BLOCK]) {
    if (layout->init == EMBC_ZEROS) {
        weights[0] = weights[1] = weights[2] = weights[3] = 0;
        return;
    }
    struct philox_block counter = {{(uint32_t)key, (uint32_t)(key >> 32), block, 0}};
    struct philox_block drawn = philox(counter, layout->random_key);
    if (layout->init == EMBC_NORMAL) {
        unit_normals(drawn.words[0], drawn.words[1], &weights[0], &weights[1]);
        unit_normals(drawn.words[2], drawn.words[3], &weights[2], &weights[3]);
    } else {
        weights[0] = unit_uniform(drawn.words[0]);
        weights[1] = unit_uniform(drawn.words[1]);
        weights[2] = unit_uniform(drawn.words[2]);
        weights[3] = unit_uniform(drawn.words[3]);
    }
    weights[0] = finite_product(weights[0], layout->init_scale);
    weights[1] = finite_product(weights[1], layout->init_scale);
    weights[2] = finite_product(weights[2], layout->init_scale);
    weights[3] = finite_product(weights[3], layout->init_scale);
}

#endif
