#include "kernels/cuda/scratch.h"

#include "protocol/base/fault.h"
#include "protocol/base/util.h"

/* Rows go both ways at once only as far as the rings hold them, so a large card spares more. */
enum { MAX_SCRATCH_BYTES = 384 << 20, CARD_SHARE = 200, SCRATCH_ALIGNMENT = 256 };

static embc_status create_events(struct scratch_ring *ring, embc_error *error) {
    for (int i = 0; i < RING_SEGMENTS; i++)
        TRY(gpu_try(cudaEventCreateWithFlags(&ring->emptied[i], cudaEventDisableTiming),
                    "create a CUDA event", error));
    return EMBC_OK;
}

embc_status scratch_create(const struct gpu *gpu, struct scratch *scratch, embc_error *error) {
    uint64_t share = gpu->properties.totalGlobalMem / CARD_SHARE / MIN_SCRATCH_BYTES;
    scratch->bytes = min_u64(max_u64(share, 1) * MIN_SCRATCH_BYTES, MAX_SCRATCH_BYTES);
    if (cudaMalloc((void **)&scratch->memory, scratch->bytes) != cudaSuccess)
        return gpu_out_of_memory(gpu, scratch->bytes, "a transfer buffer", error);
    uint64_t segment = (scratch->bytes - INIT_SCRATCH_BYTES) / 2 / RING_SEGMENTS;
    segment -= segment % SCRATCH_ALIGNMENT;
    char *rings = scratch->memory + INIT_SCRATCH_BYTES;
    scratch->inward = (struct scratch_ring){UP, COMPUTE, rings, .segment_bytes = segment};
    scratch->outward = (struct scratch_ring){COMPUTE, DOWN, rings + RING_SEGMENTS * segment,
                                             .segment_bytes = segment};
    TRY(create_events(&scratch->inward, error));
    return create_events(&scratch->outward, error);
}

void scratch_destroy(struct scratch *scratch) {
    for (int i = 0; i < RING_SEGMENTS && scratch->inward.emptied[i]; i++)
        cudaEventDestroy(scratch->inward.emptied[i]);
    for (int i = 0; i < RING_SEGMENTS && scratch->outward.emptied[i]; i++)
        cudaEventDestroy(scratch->outward.emptied[i]);
    if (scratch->memory)
        cudaFree(scratch->memory);
}

uint64_t scratch_room(struct scratch_ring *ring, struct streams *streams, uint64_t least) {
    if (ring->segment_bytes - ring->open_bytes < least) {
        ring->open = (ring->open + 1) % RING_SEGMENTS;
        ring->open_bytes = 0;
        if (!fault_sabotaged(ring->fills == UP ? "cuda_wait_for_inward_ring"
                                               : "cuda_wait_for_outward_ring"))
            MUST(cudaStreamWaitEvent(streams_use(streams, ring->fills), ring->emptied[ring->open],
                                     cudaEventWaitDefault));
    }
    return ring->segment_bytes - ring->open_bytes;
}

char *scratch_take(struct scratch_ring *ring, uint64_t bytes) {
    char *start = ring->memory + ring->open * ring->segment_bytes + ring->open_bytes;
    ring->open_bytes += round_up(bytes, SCRATCH_ALIGNMENT);
    return start;
}

void scratch_release(struct scratch_ring *ring, struct streams *streams) {
    MUST(cudaEventRecord(ring->emptied[ring->open], streams_use(streams, ring->empties)));
}
