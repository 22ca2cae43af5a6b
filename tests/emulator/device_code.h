/* What nvcc gives a .cu file, for a host compiler: included ahead of it. Grids are flat. */
#ifndef EMBC_EMULATOR_DEVICE_CODE_H
#define EMBC_EMULATOR_DEVICE_CODE_H

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <vector>

/* One block runs at a time. */
#undef __shared__         // NOLINT(bugprone-reserved-identifier)
#define __shared__ static // NOLINT(bugprone-reserved-identifier)
#undef __launch_bounds__
#define __launch_bounds__(...) // NOLINT(bugprone-reserved-identifier)

extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum class Exchange { nothing, shuffle, maximum };

/* Waits for the lanes in `mask`. A shuffle gives the value of lane `source`. */
uint64_t meet_warp(Exchange exchange, unsigned mask, uint64_t value, unsigned source);
void meet_block();

cudaError_t launch(const cudaLaunchConfig_t &config, const std::vector<const void *> &pointers,
                   std::function<void()> kernel);
cudaError_t load_kernel();

/* Arguments are scalars, pointers, or structs of nothing but pointers, so all can be checked. */
template <class T>
void collect_pointers(std::vector<const void *> &pointers, const T &argument) {
    if constexpr (std::is_pointer_v<T> || std::is_class_v<T>) {
        static_assert(sizeof(T) % sizeof(void *) == 0);
        const void *words[sizeof(T) / sizeof(void *)];
        memcpy(words, &argument, sizeof words);
        for (const void *word : words)
            pointers.push_back(word);
    }
}

} // namespace emulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
    static_assert((sizeof(Parameters) + ... + 0) <= 4096, "more than a launch can carry");
    std::vector<const void *> pointers;
    (emulator::collect_pointers(pointers, arguments), ...);
    return emulator::launch(*config, pointers, [=] { kernel(arguments...); });
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, Kernel *) {
    *attributes = {};
    return emulator::load_kernel();
}

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned lane_mask) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::meet_warp(emulator::Exchange::shuffle, mask, bits,
                               (threadIdx.x ^ lane_mask) % 32);
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
    return (unsigned)emulator::meet_warp(emulator::Exchange::maximum, mask, value, 0);
}

inline void __syncwarp(unsigned mask) {
    emulator::meet_warp(emulator::Exchange::nothing, mask, 0, 0);
}

inline void __syncthreads() {
    emulator::meet_block();
}

inline unsigned __float_as_uint(float value) {
    return __builtin_bit_cast(unsigned, value);
}

inline float __uint_as_float(unsigned bits) {
    return __builtin_bit_cast(float, bits);
}

// NOLINTEND(bugprone-reserved-identifier)

inline unsigned min(unsigned a, unsigned b) {
    return a < b ? a : b;
}

inline unsigned max(unsigned a, unsigned b) {
    return a > b ? a : b;
}

inline unsigned atomicMax(unsigned *address, unsigned value) {
    unsigned old = *address;
    *address = max(old, value);
    return old;
}

#endif
