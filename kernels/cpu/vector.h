/* lanes.h's primitives as the widest vectors that this file is compiled for, with loads and stores.
 * Include it before any of the shared maths.
 *
 * `count` is how many lanes to move, from 1 to LANES. A load leaves the others 0. */
#ifndef EMBC_VECTOR_H
#define EMBC_VECTOR_H

#include "kernels/lanes.h"

#include <stdbool.h>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#if defined(__AVX512BW__)
#define LANES 16U
#elif defined(__AVX2__)
#define LANES 8U
#else
#define LANES 4U
#endif

typedef float lanes __attribute__((vector_size(4 * LANES)));
typedef uint32_t lane_bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t lane_halves __attribute__((vector_size(2 * LANES)));

SHARED lanes lanes_of(float value) {
    return value - (lanes){0};
}

SHARED lane_bits lanes_to_bits(lanes value) {
    return (lane_bits)value;
}

SHARED lanes lanes_from_bits(lane_bits bits) {
    return (lanes)bits;
}

/* 0, 1, 2, ... */
SHARED lane_bits lane_numbers(void) {
    static const uint32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    lane_bits bits;
    memcpy(&bits, numbers, sizeof bits);
    return bits;
}

#if LANES == 16

#define lanes_min _mm512_min_ps
#define lanes_max _mm512_max_ps
#define lanes_sqrt _mm512_sqrt_ps
#define lanes_sum _mm512_reduce_add_ps

SHARED lane_bits bits_max(lane_bits a, lane_bits b) {
    return (lane_bits)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

/* Lanes that are masked off still wait for their cache line, so few lanes take a narrow vector. */
SHARED lanes load_some_floats(const void *from, uint32_t count) {
    if (count <= 4)
        return _mm512_zextps128_ps512(_mm_maskz_loadu_ps((1U << count) - 1, from));
    if (count <= 8)
        return _mm512_zextps256_ps512(_mm256_maskz_loadu_ps((1U << count) - 1, from));
    return _mm512_maskz_loadu_ps((1U << count) - 1, from);
}

/* The empty asm keeps GCC from fusing the cast and the store into vextractf32x4, which faults even
 * on lanes that are masked off. */
SHARED void store_some_floats(void *to, uint32_t count, lanes value) {
    __m256 half = _mm512_castps512_ps256(value);
    __m128 quarter = _mm512_castps512_ps128(value);
    if (count <= 4) {
        __asm__("" : "+v"(quarter));
        _mm_mask_storeu_ps(to, (1U << count) - 1, quarter);
    } else if (count <= 8) {
        __asm__("" : "+v"(half));
        _mm256_mask_storeu_ps(to, (1U << count) - 1, half);
    } else {
        _mm512_mask_storeu_ps(to, (1U << count) - 1, value);
    }
}

SHARED lane_bits spread_halves(lane_halves halves) {
    return (lane_bits)_mm512_cvtepu16_epi32((__m256i)halves);
}

#define widen_fp16(halves) (lanes) _mm512_cvtph_ps((__m256i)(halves))

#elif LANES == 8

#define lanes_min _mm256_min_ps
#define lanes_max _mm256_max_ps
#define lanes_sqrt _mm256_sqrt_ps

SHARED float lanes_sum(lanes value) {
    __m128 half = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

SHARED lane_bits bits_max(lane_bits a, lane_bits b) {
    return (lane_bits)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

SHARED lanes load_some_floats(const void *from, uint32_t count) {
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() - count));
}

SHARED void store_some_floats(void *to, uint32_t count, lanes value) {
    _mm256_maskstore_ps(to, (__m256i)(lane_numbers() - count), value);
}

SHARED lane_bits spread_halves(lane_halves halves) {
    return (lane_bits)_mm256_cvtepu16_epi32((__m128i)halves);
}

#define widen_fp16(halves) (lanes) _mm256_cvtph_ps((__m128i)(halves))

#else

SHARED lane_bits bits_select(lane_bits mask, lane_bits if_set, lane_bits if_clear) {
    return (if_set & mask) | (if_clear & ~mask);
}

SHARED lanes lanes_min(lanes value, lanes bound) {
    return (lanes)bits_select((lane_bits)(value < bound), (lane_bits)value, (lane_bits)bound);
}

SHARED lanes lanes_max(lanes value, lanes bound) {
    return (lanes)bits_select((lane_bits)(value > bound), (lane_bits)value, (lane_bits)bound);
}

SHARED lanes lanes_sqrt(lanes value) {
    return (lanes){sqrtf(value[0]), sqrtf(value[1]), sqrtf(value[2]), sqrtf(value[3])};
}

SHARED float lanes_sum(lanes value) {
    return (value[0] + value[2]) + (value[1] + value[3]);
}

SHARED lane_bits bits_max(lane_bits a, lane_bits b) {
    return bits_select((lane_bits)(a > b), a, b);
}

SHARED lanes load_some_floats(const void *from, uint32_t count) {
    const float *values = from;
    return (lanes){values[0], count > 1 ? values[1] : 0, count > 2 ? values[2] : 0, 0};
}

SHARED void store_some_floats(void *to, uint32_t count, lanes value) {
    for (uint32_t i = 0; i < count; i++)
        ((float *)to)[i] = value[i];
}

SHARED lane_bits spread_halves(lane_halves halves) {
    return __builtin_convertvector(halves, lane_bits);
}

#define widen_fp16(halves) widen(EMBC_FP16, spread_halves(halves))

#endif

SHARED lanes load_floats(const void *from, uint32_t count) {
    if (count < LANES)
        return load_some_floats(from, count);
    lanes value;
    memcpy(&value, from, sizeof value);
    return value;
}

SHARED void store_floats(void *to, uint32_t count, lanes value) {
    if (count < LANES)
        store_some_floats(to, count, value);
    else
        memcpy(to, &value, sizeof value);
}

SHARED lane_halves load_halves(const void *from, uint32_t count) {
#if LANES == 16
    return (lane_halves)_mm256_maskz_loadu_epi16((1U << count) - 1, from);
#else
    lane_halves halves = {0};
    if (count < LANES)
        memcpy(&halves, from, count * sizeof halves[0]);
    else
        memcpy(&halves, from, sizeof halves);
    return halves;
#endif
}

SHARED void store_halves(void *to, uint32_t count, lane_bits bits) {
    lane_halves halves = __builtin_convertvector(bits, lane_halves);
#if LANES == 16
    _mm256_mask_storeu_epi16(to, (1U << count) - 1, (__m256i)halves);
#else
    if (count < LANES)
        memcpy(to, &halves, count * sizeof halves[0]);
    else
        memcpy(to, &halves, sizeof halves);
#endif
}

#endif
