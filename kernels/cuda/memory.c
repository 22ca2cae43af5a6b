#include "kernels/cuda/memory.h"

#include "kernels/host_buffer.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* Only whole extents can be unmapped, so a cache that shrinks may keep up to this much too much. */
enum { EXTENT_BYTES = 64 << 20 };

static CUmemAllocationProp properties_of(const struct gpu *gpu, bool shared) {
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes =
            shared ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->ordinal},
    };
}

static uint64_t granular(const struct gpu *gpu, bool shared, uint64_t bytes) {
    CUmemAllocationProp properties = properties_of(gpu, shared);
    size_t granularity;
    MUST_DRIVER(gpu,
                gpu->get_granularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    return round_up(bytes, granularity);
}

/* Puts new memory at reserved addresses, and shares it if there is a `descriptor` to fill. The
 * mapping and the descriptor each keep it alive, so the handle is not kept. */
static CUresult map_new(const struct gpu *gpu, CUdeviceptr address, size_t bytes, int *descriptor) {
    CUmemAllocationProp properties = properties_of(gpu, descriptor != NULL);
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    CUresult result = gpu->create(&handle, bytes, &properties, 0);
    if (result != CUDA_SUCCESS)
        return result;
    result = gpu->map(address, bytes, 0, handle, 0);
    if (result == CUDA_SUCCESS) {
        result = gpu->set_access(address, bytes, &access, 1);
        if (result == CUDA_SUCCESS && descriptor)
            result = gpu->export_handle(descriptor, handle, properties.requestedHandleTypes, 0);
        if (result != CUDA_SUCCESS)
            MUST_DRIVER(gpu, gpu->unmap(address, bytes));
    }
    MUST_DRIVER(gpu, gpu->release(handle));
    return result;
}

static void unmap_above(const struct gpu *gpu, struct row_memory *rows, uint64_t bytes) {
    while (rows->extent_count) {
        uint64_t last = rows->extent_bytes[rows->extent_count - 1];
        if (rows->mapped_bytes - last < bytes)
            break;
        rows->mapped_bytes -= last;
        rows->extent_count--;
        MUST_DRIVER(gpu, gpu->unmap(rows->start + rows->mapped_bytes, last));
    }
}

static embc_status reserve_rows(const struct gpu *gpu, struct row_memory *rows, embc_error *error) {
    uint64_t bytes = granular(gpu, false, gpu->properties.totalGlobalMem);
    TRY(gpu_try_driver(gpu, gpu->reserve(&rows->start, bytes, 0, 0, 0),
                       "reserve addresses on the GPU", error));
    rows->reserved_bytes = bytes;
    return EMBC_OK;
}

embc_status row_memory_resize(const struct gpu *gpu, struct row_memory *rows, uint64_t bytes,
                              embc_error *error) {
    if (!rows->reserved_bytes)
        TRY(reserve_rows(gpu, rows, error));
    if (bytes > rows->reserved_bytes)
        return gpu_out_of_memory(gpu, bytes, "a cache.size", error);
    unmap_above(gpu, rows, bytes);
    uint64_t *extents = memory_resize(
        rows->extent_bytes, rows->extent_count + bytes / EXTENT_BYTES + 1, sizeof *extents);
    if (!extents)
        return bytes <= rows->mapped_bytes ? EMBC_OK : FAIL_NO_MEMORY(error, "the cache");
    rows->extent_bytes = extents;

    for (uint64_t before = rows->mapped_bytes; rows->mapped_bytes < bytes;) {
        uint64_t extent = granular(gpu, false, min_u64(EXTENT_BYTES, bytes - rows->mapped_bytes));
        CUresult result = map_new(gpu, rows->start + rows->mapped_bytes, extent, NULL);
        if (result != CUDA_SUCCESS) {
            unmap_above(gpu, rows, before);
            return result == CUDA_ERROR_OUT_OF_MEMORY
                       ? gpu_out_of_memory(gpu, bytes, "a cache.size", error)
                       : gpu_try_driver(gpu, result, "allocate the cache on the GPU", error);
        }
        extents[rows->extent_count++] = extent;
        rows->mapped_bytes += extent;
    }
    return EMBC_OK;
}

void row_memory_destroy(const struct gpu *gpu, struct row_memory *rows) {
    unmap_above(gpu, rows, 0);
    if (rows->reserved_bytes)
        MUST_DRIVER(gpu, gpu->free_reservation(rows->start, rows->reserved_bytes));
    free(rows->extent_bytes);
}

static cudaError_t pin(struct buffer *buffer) {
    cudaError_t result = cudaHostRegister(buffer->host, buffer->bytes, cudaHostRegisterMapped);
    void *address = NULL;
    if (result == cudaSuccess)
        MUST(cudaHostGetDevicePointer(&address, buffer->host, 0));
    buffer->device = (uintptr_t)address;
    return result;
}

/* Its memory is not pinned. With a size of 0 it has none. */
static bool remap_host_rows(struct buffer *rows, uint64_t bytes) {
    char *memory = bytes ? memory_remap(rows->host, rows->bytes, bytes) : NULL;
    if (bytes && !memory)
        return false;
    if (!bytes)
        memory_unmap(rows->host, rows->bytes);
    *rows = (struct buffer){.bytes = bytes, .host = memory, .descriptor = -1};
    return true;
}

embc_status host_rows_resize(struct buffer *rows, uint64_t bytes, embc_error *error) {
    uint64_t before = rows->bytes;
    if (bytes == before)
        return EMBC_OK;
    if (before)
        MUST(cudaHostUnregister(rows->host));
    cudaError_t result = remap_host_rows(rows, bytes) ? cudaSuccess : cudaErrorMemoryAllocation;
    if (result == cudaSuccess && bytes)
        result = pin(rows);
    if (result == cudaSuccess)
        return EMBC_OK;
    /* What was pinned a moment ago can be pinned again, unless the GPU has failed. */
    if (bytes < before)
        MUST(result);
    remap_host_rows(rows, before);
    if (before)
        MUST(pin(rows));
    return FAIL(error, EMBC_NO_MEMORY, "cannot pin a cache.host_size of %s for the GPU: %s",
                size_text(bytes).text, cudaGetErrorString(result));
}

uint64_t gpu_buffer_bytes(const struct gpu *gpu, size_t bytes) {
    bool possible = gpu->shares_memory && bytes <= gpu->properties.totalGlobalMem;
    return possible ? granular(gpu, true, max_u64(bytes, 1)) : bytes;
}

static embc_status create_on_device(const struct gpu *gpu, size_t bytes, struct buffer *buffer,
                                    embc_error *error) {
    *buffer = (struct buffer){.kind = BUFFER_DEVICE, .descriptor = -1};
    if (!gpu->shares_memory)
        return FAIL(error, EMBC_DEVICE, "GPU %d cannot share memory between processes",
                    gpu->ordinal);
    if (bytes > gpu->properties.totalGlobalMem)
        return gpu_out_of_memory(gpu, bytes, "a device buffer", error);
    bytes = gpu_buffer_bytes(gpu, bytes);
    CUdeviceptr address;
    TRY(gpu_try_driver(gpu, gpu->reserve(&address, bytes, 0, 0, 0), "reserve addresses on the GPU",
                       error));
    CUresult result = map_new(gpu, address, bytes, &buffer->descriptor);
    if (result != CUDA_SUCCESS) {
        MUST_DRIVER(gpu, gpu->free_reservation(address, bytes));
        return result == CUDA_ERROR_OUT_OF_MEMORY
                   ? gpu_out_of_memory(gpu, bytes, "a device buffer", error)
                   : gpu_try_driver(gpu, result, "make a device buffer", error);
    }
    fcntl(buffer->descriptor, F_SETFD, FD_CLOEXEC);
    buffer->device = address;
    buffer->bytes = bytes;
    return EMBC_OK;
}

static embc_status refuse_to_pin(size_t bytes, cudaError_t cause, embc_error *error) {
    return FAIL(error, EMBC_NO_MEMORY, "cannot pin a buffer of %s for the GPU: %s",
                size_text(bytes).text, cudaGetErrorString(cause));
}

embc_status gpu_buffer_create(const struct gpu *gpu, enum buffer_kind kind, size_t bytes,
                              struct buffer *buffer, embc_error *error) {
    if (kind == BUFFER_DEVICE)
        return create_on_device(gpu, bytes, buffer, error);
    TRY(host_buffer_create(kind, bytes, buffer, error));
    cudaError_t result = kind == BUFFER_STAGING ? pin(buffer) : cudaSuccess;
    if (result == cudaSuccess)
        return EMBC_OK;
    host_buffer_destroy(buffer);
    return refuse_to_pin(bytes, result, error);
}

embc_status gpu_buffer_pin(struct buffer *buffer, embc_error *error) {
    if (pin(buffer) == cudaSuccess)
        return EMBC_OK;
    void *mirror, *address;
    cudaError_t result = cudaHostAlloc(&mirror, buffer->bytes, cudaHostAllocMapped);
    if (result != cudaSuccess)
        return refuse_to_pin(buffer->bytes, result, error);
    MUST(cudaHostGetDevicePointer(&address, mirror, 0));
    buffer->handle = (uintptr_t)mirror;
    buffer->device = (uintptr_t)address;
    return EMBC_OK;
}

void gpu_buffer_destroy(const struct gpu *gpu, struct buffer *buffer) {
    if (buffer->kind != BUFFER_DEVICE) {
        if (gpu_buffer_mirror(buffer))
            MUST(cudaFreeHost(gpu_buffer_mirror(buffer)));
        else if (buffer->device)
            MUST(cudaHostUnregister(buffer->host));
        host_buffer_destroy(buffer);
        return;
    }
    MUST_DRIVER(gpu, gpu->unmap(buffer->device, buffer->bytes));
    MUST_DRIVER(gpu, gpu->free_reservation(buffer->device, buffer->bytes));
    if (buffer->descriptor >= 0)
        close(buffer->descriptor);
    *buffer = (struct buffer){.kind = BUFFER_DEVICE, .descriptor = -1};
}
