#include "daemon/engine/sizing.h"

#include "daemon/engine/state.h"
#include "kernels/machine.h"
#include "protocol/base/log.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Code, libraries, stacks, the advisor and what the allocator keeps; and CUDA's share of RAM. */
#define PROGRAM_BYTES (64 * MIB)
#define CUDA_RUNTIME_BYTES (512 * MIB)

/* The usual footprint assumes such rows, and so much for one trainer's buffers and plans. */
enum { SMALLEST_ROW_BYTES = 16, USUAL_ROW_BYTES = 256 };
#define USUAL_REQUEST_BYTES (64 * MIB)

static bool is_gpu(const struct backend *backend) {
    return strncmp(backend->name, "cuda", 4) == 0;
}

embc_status choose_backend(const struct engine_options *options,
                           const struct backend_options *backend_options, bool announce,
                           struct backend **backend, embc_error *error) {
    if (options->device == DEVICE_CPU)
        return cpu_backend_create(backend_options, backend, error);
    if (options->device == DEVICE_CUDA)
        return cuda_backend_create(options->gpu_ordinal, backend_options, backend, error);
    embc_error why;
    embc_status status = cuda_backend_create(0, backend_options, backend, &why);
    if (status != EMBC_OK)
        TRY(cpu_backend_create(backend_options, backend, error));
    if (announce)
        log_line(LEVEL_INFO, "cache.device is \"auto\": chose %s, because %s", (*backend)->name,
                 status == EMBC_OK ? "it is the first GPU" : why.message);
    return EMBC_OK;
}

uint32_t transfer_bytes_for(uint64_t cache_bytes) {
    return (uint32_t)min_u64(max_u64(cache_bytes / 32, 128 * KIB), 4 * MIB);
}

struct storage_options storage_options_for(const struct engine_options *options,
                                           uint64_t cache_bytes) {
    uint64_t usual_bytes = min_u64(cache_bytes / 2, 128 * MIB);
    return (struct storage_options){
        .path = options->storage_path,
        .write_buffer_bytes =
            options->write_buffer_bytes ? options->write_buffer_bytes : usual_bytes,
        .index_bytes = options->index_bytes,
    };
}

static uint64_t machine_ram_bytes(void) {
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
}

static struct engine_footprint add_up(const struct engine_options *options,
                                      const struct backend *backend, uint64_t cache_bytes) {
    struct storage_options storage = storage_options_for(options, cache_bytes);
    uint32_t transfer_bytes = transfer_bytes_for(cache_bytes);
    struct engine_footprint footprint = {
        .on_gpu = is_gpu(backend),
        .cache_bytes = cache_bytes,
        .host_bytes = options->host_bytes,
        .bookkeeping_bytes = tiering_bookkeeping_bound(cache_bytes, options->host_bytes),
        .staging_bytes = tiering_staging_bound(transfer_bytes) + row_stagings_bound(transfer_bytes),
        .storage_bytes = storage_memory_bound(&storage),
        .request_bytes = options->request_bytes,
        .gpu_transfer_bytes = backend->transfer_bytes,
        .allowed_ram_bytes = min_u64(machine_ram_bytes(), machine_memory_limit()),
    };
    if (footprint.on_gpu)
        footprint.gpu_bytes = cache_bytes + backend->transfer_bytes + options->request_bytes;
    snprintf(footprint.device, sizeof footprint.device, "%s", backend->name);
    uint64_t fixed_bytes = PROGRAM_BYTES + (footprint.on_gpu ? CUDA_RUNTIME_BYTES : cache_bytes) +
                           footprint.host_bytes + footprint.staging_bytes;
    footprint.ram_bytes = fixed_bytes + footprint.bookkeeping_bytes + footprint.storage_bytes +
                          footprint.request_bytes;
    footprint.least_ram_bytes = fixed_bytes + storage.write_buffer_bytes;
    footprint.usual_ram_bytes =
        footprint.least_ram_bytes +
        footprint.bookkeeping_bytes / (USUAL_ROW_BYTES / SMALLEST_ROW_BYTES) +
        min_u64(options->request_bytes, min_u64(cache_bytes / 4, USUAL_REQUEST_BYTES));
    return footprint;
}

static embc_status check_ram(const struct engine_footprint *footprint, embc_error *error) {
    uint64_t allowed = footprint->allowed_ram_bytes;
    const char *limiter =
        allowed < machine_ram_bytes() ? "the cgroup's memory limit is" : "the machine has";
    if (footprint->least_ram_bytes > allowed)
        return FAIL(error, EMBC_NO_MEMORY,
                    "with a cache.size of %s and a cache.host_size of %s, the daemon needs %s of "
                    "RAM or more, but %s %s",
                    size_text(footprint->cache_bytes).text, size_text(footprint->host_bytes).text,
                    size_text(footprint->least_ram_bytes).text, limiter, size_text(allowed).text);
    return EMBC_OK;
}

static embc_status measure(const struct engine_options *options, const struct backend *backend,
                           struct engine_footprint *footprint, embc_error *error) {
    uint64_t cache_bytes = options->cache_bytes;
    if (options->cache_percent > 0) {
        uint64_t whole = is_gpu(backend) ? backend->device_bytes
                                         : min_u64(backend->device_bytes, machine_memory_limit());
        cache_bytes = (uint64_t)((double)whole * options->cache_percent / 100);
        cache_bytes = max_u64(cache_bytes / MIB * MIB, MIB);
    }
    if (cache_bytes > backend->device_bytes)
        return FAIL(error, EMBC_NO_MEMORY, "cache.size is %s, but %s has only %s of memory",
                    size_text(cache_bytes).text, backend->name,
                    size_text(backend->device_bytes).text);
    *footprint = add_up(options, backend, cache_bytes);
    return check_ram(footprint, error);
}

embc_status cache_bytes_for(const struct engine_options *options, const struct backend *backend,
                            uint64_t *bytes, embc_error *error) {
    struct engine_footprint footprint;
    TRY(measure(options, backend, &footprint, error));
    *bytes = footprint.cache_bytes;
    return EMBC_OK;
}

void warn_of_tight_memory(const struct engine_options *options, const struct backend *backend) {
    struct engine_footprint footprint;
    if (!measure(options, backend, &footprint, NULL) &&
        footprint.usual_ram_bytes > footprint.allowed_ram_bytes)
        log_line(LEVEL_WARNING,
                 "these settings usually take %s of RAM, and the daemon may have %s: it may be "
                 "killed once the cache is full",
                 size_text(footprint.usual_ram_bytes).text,
                 size_text(footprint.allowed_ram_bytes).text);
}

static void ignore_wake(void *context) {
    (void)context;
}

embc_status engine_footprint(const struct engine_options *options,
                             struct engine_footprint *footprint, embc_error *error) {
    struct backend_options backend_options = {.wake = ignore_wake};
    TRY(pool_create(1, &backend_options.pool, error));
    struct backend *backend;
    embc_status status = choose_backend(options, &backend_options, false, &backend, error);
    if (status == EMBC_OK) {
        status = measure(options, backend, footprint, error);
        backend->ops->destroy(backend);
    }
    pool_destroy(backend_options.pool);
    return status;
}
