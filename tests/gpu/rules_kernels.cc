/* The rules for launches and for device code. */
#include "tests/emulator/device_code.h"
#include "tests/gpu/rules.h"

#include <cstdlib>

namespace {

using Kernel = void (*)(char *);

cudaError_t launch(Kernel kernel, unsigned blocks, unsigned threads, char *memory = nullptr,
                   cudaStream_t stream = nullptr) {
    cudaLaunchConfig_t config = {};
    config.gridDim = blocks;
    config.blockDim = threads;
    config.stream = stream;
    return cudaLaunchKernelEx(&config, kernel, memory);
}

void run(Kernel kernel, unsigned blocks, unsigned threads, char *memory = nullptr) {
    WORKS(launch(kernel, blocks, threads, memory));
    WORKS(cudaStreamSynchronize(nullptr));
}

void nothing(char *) {}

void a_grid_has_blocks_of_1_to_1024_threads() {
    CHECK(launch(nothing, 0, 32) == cudaErrorInvalidConfiguration);
    CHECK(launch(nothing, 1U << 31, 32) == cudaErrorInvalidConfiguration);
    CHECK(launch(nothing, 1, 0) == cudaErrorInvalidConfiguration);
    CHECK(launch(nothing, 1, 1025) == cudaErrorInvalidConfiguration);
    run(nothing, 1, 1024);
}

void a_kernel_needs_code_for_the_gpu() {
    cudaFuncAttributes attributes;
    setenv("EMBCACHE_EMULATE_GPU_CAPABILITY", "75", 1);
    CHECK(cudaFuncGetAttributes(&attributes, nothing) == cudaErrorNoKernelImageForDevice);
}

void a_kernel_goes_on_a_stream_of_the_current_device() {
    cudaStream_t stream = new_stream();
    WORKS(cudaSetDevice(1));
    CHECK(launch(nothing, 1, 1, nullptr, stream) == cudaErrorInvalidResourceHandle);
}

void a_kernel_gets_no_pageable_pointer() {
    static char pageable;
    run(nothing, 1, 1, &pageable);
}

void a_kernels_fault_shows_late_and_stays() {
    setenv("EMBCACHE_EMULATE_GPU_FAULT", "1", 1);
    void *memory;
    WORKS(launch(nothing, 1, 1));
    CHECK(cudaStreamSynchronize(nullptr) == cudaErrorIllegalAddress);
    CHECK(cudaMalloc(&memory, 1) == cudaErrorIllegalAddress);
}

void blocks_run_in_no_promised_order() {
    char *last = pinned_memory(1);
    run([](char *to) { *to = (char)blockIdx.x; }, 3, 1, last);
    CHECK(*last != 2);
}

void lanes_see_each_others_writes_only_after_they_meet() {
    char *seen = pinned_memory(4);
    Kernel kernel = [](char *memory) {
        if (threadIdx.x == 0)
            memory[1] = memory[0];
        else
            memory[0] = 7;
        __syncwarp(3);
        if (threadIdx.x == 0)
            memory[2] = memory[0];
        memory[3] = (char)__shfl_xor_sync(3, threadIdx.x + 10, 1) - (char)(threadIdx.x ^ 1);
    };
    run(kernel, 1, 2, seen);
    CHECK(seen[1] == 0 && seen[2] == 7 && seen[3] == 10);
}

void a_lane_is_in_its_own_mask() {
    run([](char *) { __syncwarp(1); }, 1, 2);
}

void a_shuffle_reads_a_lane_in_the_mask() {
    run([](char *) { __shfl_xor_sync(1, 0, 1); }, 1, 1);
}

void lanes_meet_with_the_same_mask() {
    run([](char *) { __syncwarp(threadIdx.x ? 3 : 7); }, 1, 3);
}

void every_lane_in_a_mask_comes() {
    run([](char *) { __reduce_max_sync(~0U, 0); }, 1, 31);
}

void every_thread_comes_to_a_barrier() {
    run([](char *) { threadIdx.x ? __syncthreads() : (void)0; }, 1, 64);
}

void a_kernel_stays_inside_its_pages() {
    run([](char *memory) { *(volatile char *)(memory + 4096) = 0; }, 1, 1, device_memory(4096));
}

#ifdef __SANITIZE_ADDRESS__
void a_kernel_stays_inside_its_bytes() {
    run([](char *memory) { memory[threadIdx.x] = 0; }, 1, 101, device_memory(100));
}

void a_vector_access_is_aligned_to_its_size() {
    run([](char *memory) { *(uint4 *)(memory + 8) = {}; }, 1, 1, device_memory(100));
}
#endif

} // namespace

std::vector<Rule> kernel_rules() {
    return {
        RULE(a_grid_has_blocks_of_1_to_1024_threads),
        RULE(a_kernel_needs_code_for_the_gpu),
        RULE(a_kernel_goes_on_a_stream_of_the_current_device),
        FATAL(a_kernel_gets_no_pageable_pointer, "cannot reach"),
        RULE(a_kernels_fault_shows_late_and_stays),
        RULE(blocks_run_in_no_promised_order),
        RULE(lanes_see_each_others_writes_only_after_they_meet),
        FATAL(a_lane_is_in_its_own_mask, "not in its mask"),
        FATAL(a_shuffle_reads_a_lane_in_the_mask, "not in its mask"),
        FATAL(lanes_meet_with_the_same_mask, "different masks"),
        FATAL(every_lane_in_a_mask_comes, "one that never comes"),
        FATAL(every_thread_comes_to_a_barrier, "one that never comes"),
        FATAL(a_kernel_stays_inside_its_pages, SEGFAULT),
#ifdef __SANITIZE_ADDRESS__
        FATAL(a_kernel_stays_inside_its_bytes, "AddressSanitizer"),
        FATAL(a_vector_access_is_aligned_to_its_size, "misaligned address"),
#endif
    };
}
