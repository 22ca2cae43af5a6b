/* The launches. All device code is in this one unit, for nvcc and for the emulator alike. */
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/lookup.cuh"
#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/update.cuh"
#include "protocol/base/fault.h"

template <class... Parameters, class... Arguments>
static void launch(cudaStream_t stream, void (*kernel)(Parameters...), uint32_t blocks,
                   uint32_t threads, Arguments... arguments) {
    if (!blocks)
        return;
    cudaLaunchConfig_t config = {};
    config.gridDim = blocks;
    config.blockDim = threads;
    config.stream = stream;
    MUST(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Kernel, class... Arguments>
static void launch_jobs(cudaStream_t stream, Kernel kernel, const device_batch *batch, grid work,
                        Arguments... arguments) {
    launch(stream, kernel, work.block_count, BLOCK_THREADS, *batch, work.jobs, work.job_count,
           arguments...);
}

template <class Terms>
static void launch_chunks(cudaStream_t stream, const device_batch *batch,
                          const chunk_level levels[CHUNK_LEVELS]) {
    for (uint32_t level = 0; level < CHUNK_LEVELS; level++)
        launch_jobs(stream, sum_chunks<Terms>, batch, levels[level].grid, levels[level].chunks,
                    level);
}

template <class... Kernels>
static cudaError_t load(Kernels... kernels) {
    cudaFuncAttributes attributes;
    cudaError_t status = cudaSuccess;
    ((status = status ? status : cudaFuncGetAttributes(&attributes, kernels)), ...);
    return status;
}

cudaError_t load_kernels(void) {
#ifndef __CUDACC__
    bounds_sabotaged = fault_sabotaged("cuda_bounds");
#endif
    return load(sum_chunks<KeyTerms<false>>, sum_chunks<UseTerms<false>>, gather_and_pool<false>,
                gather_and_pool<true>, find_largest, square_rows, square_tables,
                reduce_and_update<false>, reduce_and_update<true>, initialize_rows, move_rows);
}

void launch_lookup(cudaStream_t stream, const device_batch *batch, bool plain, grid bags,
                   const chunk_level long_bags[CHUNK_LEVELS]) {
    launch_chunks<KeyTerms<false>>(stream, batch, long_bags);
    launch_jobs(stream, plain ? gather_and_pool<true> : gather_and_pool<false>, batch, bags);
}

void launch_inspect(cudaStream_t stream, const device_batch *batch, grid values,
                    uint32_t *largest) {
    launch_jobs(stream, find_largest, batch, values, largest);
}

void launch_measure(cudaStream_t stream, const device_batch *batch, grid rows,
                    const chunk_level hot_rows[CHUNK_LEVELS], double *row_squares,
                    uint32_t table_count, double *table_squares) {
    launch_chunks<UseTerms<false>>(stream, batch, hot_rows);
    launch_jobs(stream, square_rows, batch, rows, row_squares);
    launch(stream, square_tables, table_count, TABLE_THREADS, batch->tables, row_squares,
           table_squares);
}

void launch_update(cudaStream_t stream, const device_batch *batch, bool plain, grid rows,
                   const chunk_level hot_rows[CHUNK_LEVELS]) {
    launch_chunks<UseTerms<false>>(stream, batch, hot_rows);
    launch_jobs(stream, plain ? reduce_and_update<true> : reduce_and_update<false>, batch, rows);
}

void launch_initialize(cudaStream_t stream, char *rows, grid work, const row_layout *layouts,
                       const row_init *inits) {
    launch(stream, initialize_rows, work.block_count, BLOCK_THREADS, rows, work.jobs,
           work.job_count, layouts, inits);
}

void launch_move(cudaStream_t stream, move_end to, move_end from, const device_move *moves,
                 uint32_t count, uint32_t mean_bytes, bool crosses_bus) {
    /* These have up to 512 KiB in flight, which is 10 microseconds of PCIe 5. */
    constexpr uint32_t BUS_BLOCKS = 64, MOST_BLOCKS = 4096;
    uint32_t quads = mean_bytes / sizeof(uint4);
    uint32_t blocks = (count + groups_per_block(quads) - 1) / groups_per_block(quads);
    uint32_t most = crosses_bus ? BUS_BLOCKS : MOST_BLOCKS;
    launch(stream, move_rows, blocks < most ? blocks : most, BLOCK_THREADS, to.memory, to.offset,
           from.memory, from.offset, moves, count, quads);
}
