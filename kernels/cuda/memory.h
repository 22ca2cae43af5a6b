/* Long-lived memory: the rows, and the buffers. Both use the virtual memory API on the device, the
 * rows so that they can grow in place, and buffers so that a descriptor shares just the one. */
#ifndef EMBC_CUDA_MEMORY_H
#define EMBC_CUDA_MEMORY_H

#include "kernels/backend.h"
#include "kernels/cuda/gpu.h"

/* A reservation as large as the GPU, mapped from its start in extents. Zeroed, it is empty. */
struct row_memory {
    CUdeviceptr start;
    uint64_t reserved_bytes;
    uint64_t mapped_bytes;
    uint64_t *extent_bytes;
    uint32_t extent_count;
};

/* No work may be using what a smaller size takes away. On failure the old size stays. */
embc_status row_memory_resize(const struct gpu *, struct row_memory *, uint64_t bytes,
                              embc_error *);
void row_memory_destroy(const struct gpu *, struct row_memory *);

/* The RAM tier, which is pinned and mapped for the GPU. Zeroed, it is empty. No work may be using
 * it, since it may move. On failure the old size stays. */
embc_status host_rows_resize(struct buffer *, uint64_t bytes, embc_error *);

/* What a device buffer of that size takes. */
uint64_t gpu_buffer_bytes(const struct gpu *, size_t bytes);

/* A device buffer is not zeroed yet, and a host buffer not pinned. A staging buffer is pinned. */
embc_status gpu_buffer_create(const struct gpu *, enum buffer_kind, size_t bytes, struct buffer *,
                              embc_error *);

/* Gives a host buffer an address on the device. Where the driver will not pin shared memory, that
 * is the address of a mirror: pinned memory of the driver's own, which the host copies to and from.
 */
embc_status gpu_buffer_pin(struct buffer *, embc_error *);

static inline char *gpu_buffer_mirror(const struct buffer *buffer) {
    return (char *)buffer->handle;
}

/* It may wait for the GPU, if the buffer has an address there. */
void gpu_buffer_destroy(const struct gpu *, struct buffer *);

#endif
