/* The few primitives that the shared maths (rounding.h, optimizers.h) is written in, so that one
 * text serves a CUDA thread, plain host code and the CPU's vectors.
 *
 * Here `lanes` is one float. kernels/cpu/vector.h, if it is included first, makes it a vector. */
#ifndef EMBC_LANES_H
#define EMBC_LANES_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define SHARED static __host__ __device__ __forceinline__
#elif defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
/* Instrumenting every inlined copy would take minutes to compile. */
#define SHARED static inline __attribute__((unused))
#define EMBC_NOT_INLINED
#else
#define SHARED static inline __attribute__((always_inline, unused))
#endif

SHARED uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SHARED float bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#ifndef EMBC_VECTOR_H
typedef float lanes;
typedef uint32_t lane_bits;

SHARED lanes lanes_of(float value) {
    return value;
}

SHARED lane_bits lanes_to_bits(lanes value) {
    return float_bits(value);
}

SHARED lanes lanes_from_bits(lane_bits bits) {
    return bits_float(bits);
}

/* Both give `bound` where `value` is NaN. */
SHARED lanes lanes_min(lanes value, lanes bound) {
    return value < bound ? value : bound;
}

SHARED lanes lanes_max(lanes value, lanes bound) {
    return value > bound ? value : bound;
}

SHARED lanes lanes_sqrt(lanes value) {
    return sqrtf(value);
}
#endif

#endif
