/* The narrow floats that files hold. These have no branches, so loops over them vectorise. Halves
 * never go through a subnormal float, which the caller's process may flush to zero. */
#ifndef EMBC_FLOATS_H
#define EMBC_FLOATS_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* As bits of a float: the smallest normal half, and the difference of the exponents' biases. */
enum { HALF_NORMAL = 0x38800000, HALF_REBIAS = 0x38000000, FLOAT_INFINITY = 0x7f800000 };

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline uint32_t ones_if(bool condition) {
    return 0U - condition;
}

static inline float float_from_half(uint32_t half) {
    int32_t magnitude = (int32_t)(half & 0x7fff) << 13;
    /* A subnormal is read with a leading 1, which is then taken away. */
    uint32_t subnormal = ones_if(magnitude < 1 << 23), special = ones_if(magnitude >= 31 << 23);
    uint32_t bits = magnitude + HALF_REBIAS + (subnormal & 1 << 23) + (special & HALF_REBIAS);
    float value = float_from_bits(bits) - float_from_bits(subnormal & HALF_NORMAL);
    return float_from_bits(bits_from_float(value) | (half & 0x8000) << 16);
}

/* Ties go to even, and what is too large becomes an infinity. */
static inline uint32_t half_from_float(float value) {
    uint32_t bits = bits_from_float(value);
    int32_t magnitude = (int32_t)(bits & 0x7fffffff);
    int32_t normal = (magnitude - HALF_REBIAS + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Beside 0.5, a float has the spacing of the subnormal halves, so the addition rounds. */
    uint32_t small = bits_from_float(float_from_bits(magnitude) + 0.5F) - 0x3f000000;
    uint32_t subnormal = ones_if(magnitude < HALF_NORMAL);
    normal = normal < 0x7c00 ? normal : 0x7c00;
    return (small & subnormal) | (normal & ~subnormal) | (bits >> 16 & 0x8000);
}

static inline float float_from_bf16(uint32_t half) {
    return float_from_bits(half << 16);
}

/* As half_from_float(), of a value that is finite. */
static inline uint32_t bf16_from_float(float value) {
    uint32_t bits = bits_from_float(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* torch's float8_e4m3fn, which has no infinity, and one NaN of each sign. */
static inline float float_from_e4m3(uint32_t byte) {
    uint32_t nan = ones_if((byte & 0x7f) == 0x7f) & 0x7c00;
    return float_from_half((byte & 0x80) << 8 | (byte & 0x7f) << 7 | nan) * 256;
}

static inline float float_from_e5m2(uint32_t byte) {
    return float_from_half(byte << 8);
}

/* 2 to the power of `byte` - 127, and NaN for 255. */
static inline float float_from_e8m0(uint32_t byte) {
    return float_from_bits(byte << 23 | (ones_if(byte == 0 || byte == 255) & 1 << 22));
}

#endif
