/* The CUDA back end: its life, its memory and its table of operations. */
#include "kernels/cuda/state.h"

#include "kernels/cuda/moves.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct cuda *cuda_of(struct backend *backend) {
    struct cuda *cuda = CONTAINER_OF(backend, struct cuda, backend);
    MUST(cudaSetDevice(cuda->gpu.ordinal));
    return cuda;
}

static struct streams *streams_of(struct backend *backend) {
    return CONTAINER_OF(backend, struct cuda, backend)->streams;
}

static uint64_t cuda_fence(struct backend *backend) {
    return streams_fence(cuda_of(backend)->streams);
}

static bool cuda_reached(struct backend *backend, uint64_t fence) {
    return streams_reached(streams_of(backend), fence);
}

static void cuda_wait(struct backend *backend, uint64_t fence) {
    streams_wait(streams_of(backend), fence);
}

static void free_cuda(struct cuda *cuda) {
    blocks_retire_idle(&cuda->blocks);
    streams_destroy(cuda->streams);
    row_memory_destroy(&cuda->gpu, &cuda->rows);
    host_rows_resize(&cuda->host_rows, 0, NULL);
    scratch_destroy(&cuda->scratch);
    free(cuda->groups);
    free(cuda);
}

static void cuda_destroy(struct backend *backend) {
    free_cuda(cuda_of(backend));
}

static embc_status cuda_resize(struct backend *backend, uint64_t bytes, embc_error *error) {
    struct cuda *cuda = cuda_of(backend);
    streams_wait(cuda->streams, streams_fence(cuda->streams));
    blocks_free_idle(&cuda->blocks);
    return row_memory_resize(&cuda->gpu, &cuda->rows, bytes, error);
}

static embc_status cuda_resize_host(struct backend *backend, uint64_t bytes, embc_error *error) {
    struct cuda *cuda = cuda_of(backend);
    streams_wait(cuda->streams, streams_fence(cuda->streams));
    return host_rows_resize(&cuda->host_rows, bytes, error);
}

static embc_status create_device_buffer(struct cuda *cuda, size_t bytes, struct buffer *buffer,
                                        embc_error *error) {
    bytes = gpu_buffer_bytes(&cuda->gpu, bytes);
    if (!blocks_make_room(&cuda->blocks, bytes))
        return blocks_refuse(&cuda->blocks, &cuda->gpu, bytes, "a device buffer", error);
    embc_status status = gpu_buffer_create(&cuda->gpu, BUFFER_DEVICE, bytes, buffer, error);
    if (status == EMBC_NO_MEMORY) {
        blocks_free_idle(&cuda->blocks);
        status = gpu_buffer_create(&cuda->gpu, BUFFER_DEVICE, bytes, buffer, error);
    }
    TRY(status);
    cuda->blocks.used_bytes += buffer->bytes;
    /* It may have held another user's rows. */
    MUST(cudaMemsetAsync((void *)buffer->device, 0, buffer->bytes,
                         streams_use(cuda->streams, COMPUTE)));
    return EMBC_OK;
}

static embc_status cuda_create_buffer(struct backend *backend, enum buffer_kind kind, size_t bytes,
                                      struct buffer *buffer, embc_error *error) {
    struct cuda *cuda = cuda_of(backend);
    embc_status status = kind == BUFFER_DEVICE
                             ? create_device_buffer(cuda, bytes, buffer, error)
                             : gpu_buffer_create(&cuda->gpu, kind, bytes, buffer, error);
    cuda->client_buffers += status == EMBC_OK && kind != BUFFER_STAGING;
    return status;
}

static embc_status cuda_pin_buffer(struct backend *backend, struct buffer *buffer,
                                   embc_error *error) {
    if (buffer->device)
        return EMBC_OK;
    cuda_of(backend);
    return gpu_buffer_pin(buffer, error);
}

struct retired_buffer {
    struct deferred work;
    struct cuda *cuda;
    struct buffer buffer;
};

static void free_retired_buffer(struct deferred *work) {
    struct retired_buffer *retired = CONTAINER_OF(work, struct retired_buffer, work);
    uint64_t device_bytes = retired->buffer.kind == BUFFER_DEVICE ? retired->buffer.bytes : 0;
    gpu_buffer_destroy(&retired->cuda->gpu, &retired->buffer);
    retired->cuda->blocks.freeing_bytes -= device_bytes;
    free(retired);
}

/* Freeing what the GPU can reach may wait for it, so the thread that watches the fences does it. */
static void retire_buffer(struct cuda *cuda, struct buffer *buffer) {
    uint64_t device_bytes = buffer->kind == BUFFER_DEVICE ? buffer->bytes : 0;
    cuda->blocks.used_bytes -= device_bytes;
    struct retired_buffer *retired = memory_new(1, sizeof *retired);
    if (!retired) {
        streams_wait(cuda->streams, streams_fence(cuda->streams));
        gpu_buffer_destroy(&cuda->gpu, buffer);
        return;
    }
    *retired = (struct retired_buffer){{.run = free_retired_buffer}, cuda, *buffer};
    *buffer = (struct buffer){.kind = buffer->kind, .descriptor = -1};
    cuda->blocks.freeing_bytes += device_bytes;
    streams_defer(cuda->streams, &retired->work);
}

static void cuda_destroy_buffer(struct backend *backend, struct buffer *buffer) {
    struct cuda *cuda = cuda_of(backend);
    if (!buffer->host && !buffer->device)
        return;
    /* With the last trainer gone, no plan would come to reuse the blocks or to age them. */
    if (buffer->kind != BUFFER_STAGING && --cuda->client_buffers == 0)
        blocks_retire_idle(&cuda->blocks);
    if (buffer->device)
        retire_buffer(cuda, buffer);
    else
        gpu_buffer_destroy(&cuda->gpu, buffer);
    streams_fence(cuda->streams);
}

static const struct backend_ops cuda_ops = {
    .destroy = cuda_destroy,
    .resize = cuda_resize,
    .resize_host = cuda_resize_host,
    .create_buffer = cuda_create_buffer,
    .pin_buffer = cuda_pin_buffer,
    .destroy_buffer = cuda_destroy_buffer,
    .attach = cuda_attach,
    .detach = cuda_detach,
    .lookup = cuda_lookup,
    .inspect = cuda_inspect,
    .measure = cuda_measure,
    .update = cuda_update,
    .initialize = cuda_initialize,
    .upload = cuda_upload,
    .download = cuda_download,
    .download_host = cuda_download_host,
    .demote = cuda_demote,
    .promote = cuda_promote,
    .fence = cuda_fence,
    .reached = cuda_reached,
    .wait = cuda_wait,
};

static embc_status start(struct cuda *cuda, int ordinal, const struct backend_options *options,
                         embc_error *error) {
    TRY(gpu_open(&cuda->gpu, ordinal, error));
    TRY(streams_create(&cuda->gpu, options, &cuda->streams, error));
    cuda->blocks = (struct blocks){cuda->streams, .limit = &cuda->backend.request_limit};
    TRY(scratch_create(&cuda->gpu, &cuda->scratch, error));
    cuda->pool = options->pool;
    cuda->groups = memory_new(WINDOW_GROUPS, sizeof *cuda->groups);
    if (!cuda->groups)
        return FAIL_NO_MEMORY(error, "the CUDA back end");

    const struct cudaDeviceProp *properties = &cuda->gpu.properties;
    cuda->backend.ops = &cuda_ops;
    snprintf(cuda->backend.name, sizeof cuda->backend.name, "cuda:%d (%.100s)", ordinal,
             properties->name);
    cuda->backend.device_bytes = properties->totalGlobalMem;
    cuda->backend.transfer_bytes = cuda->scratch.bytes;
    cuda->backend.request_limit = UINT64_MAX;
    cuda->backend.device_buffers = cuda->gpu.shares_memory;
    memcpy(cuda->backend.gpu_uuid, cuda->gpu.uuid.bytes, sizeof cuda->backend.gpu_uuid);
    return EMBC_OK;
}

embc_status cuda_backend_create(int ordinal, const struct backend_options *options,
                                struct backend **backend, embc_error *error) {
    struct cuda *cuda = memory_new(1, sizeof *cuda);
    if (!cuda)
        return FAIL_NO_MEMORY(error, "the CUDA back end");
    embc_status status = start(cuda, ordinal, options, error);
    if (status == EMBC_OK)
        *backend = &cuda->backend;
    else
        free_cuda(cuda);
    return status;
}
