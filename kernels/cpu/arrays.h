/* Moving a row's arrays, of any dtype, to and from vectors. */
#ifndef EMBC_CPU_ARRAYS_H
#define EMBC_CPU_ARRAYS_H

#include "kernels/cpu/vector.h"

#include "kernels/cpu/routines.h"

#define UNROLLED _Pragma("GCC unroll 8")

/* Whether common dims of fp32 get code of their own. It changes speed alone. */
#define SPECIALISED (LANES > 4)

/* Whether `dim` is a compile-time constant here, as it is in that code. Sanitizer builds do not
 * inline, so they take the specialised paths for every dim that those paths can handle. */
#ifdef EMBC_NOT_INLINED
#define IS_FIXED(dim) ((dim) % LANES == 0)
#else
#define IS_FIXED(dim) __builtin_constant_p(dim)
#endif

enum { LINE_BYTES = 64, MAX_BLOCK_VECTORS = 8, MAX_PREFETCH_BYTES = 2048 };

SHARED uint32_t lesser(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

SHARED lanes load_array(const char *array, embc_dtype dtype, uint32_t column, uint32_t count) {
    if (dtype == EMBC_FP32)
        return load_floats(array + column * sizeof(float), count);
    lane_halves halves = load_halves(array + column * sizeof(uint16_t), count);
    return dtype == EMBC_FP16 ? widen_fp16(halves) : widen(EMBC_BF16, spread_halves(halves));
}

/* `noise` and `number` are element_noise()'s first two arguments. */
SHARED void store_array(char *array, embc_dtype dtype, uint32_t column, uint32_t count, lanes value,
                        uint64_t noise, uint32_t number) {
    if (dtype == EMBC_FP32) {
        store_floats(array + column * sizeof(float), count, value);
        return;
    }
    lane_bits dice = element_noise(noise, number, lane_numbers() + column);
    store_halves(array + column * sizeof(uint16_t), count, narrow_stochastic(dtype, value, dice));
}

/* Fetches into the second-level cache, which can have more lines on their way than the first.
 * Stops at MAX_PREFETCH_BYTES, where the hardware prefetcher takes over. Unless `aligned` to a
 * line, the bytes may reach into one line more. */
SHARED void prefetch_bytes(const void *start, uint32_t bytes, bool aligned) {
    bytes = lesser(bytes, MAX_PREFETCH_BYTES);
    UNROLLED
    for (uint32_t at = 0; at < bytes; at += LINE_BYTES)
        __builtin_prefetch((const char *)start + at, 0, 2);
    if (!aligned)
        __builtin_prefetch((const char *)start + bytes - 1, 0, 2);
}

/* How many items of this size to prefetch ahead, so as to keep `bytes_in_flight` on their way. */
SHARED uint32_t prefetch_distance(uint32_t item_bytes, uint32_t bytes_in_flight) {
    return 2 + lesser(bytes_in_flight / item_bytes, 48);
}

#endif
