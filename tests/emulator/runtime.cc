/* The runtime API, in place of libcudart: each call checks its arguments as cuda_runtime_api.h
 * describes them. */
#include "tests/emulator/device_code.h"
#include "tests/emulator/machine.h"

#include <cstdio>
#include <map>
#include <string>

using namespace emulator;

namespace {

cudaError_t readiness() {
    if (driver_version() / 1000 < CUDART_VERSION / 1000)
        return cudaErrorInsufficientDriver;
    return device_count() ? sticky_error : cudaErrorNoDevice;
}

/* Runs a call's body with the machine locked, if the machine is ready and the arguments valid. */
template <class Body>
cudaError_t call(bool valid, Body body) {
    Lock lock = lock_machine();
    note_start();
    if (cudaError_t error = readiness())
        return error;
    if (!valid)
        return cudaErrorInvalidValue;
    if constexpr (std::is_invocable_v<Body, Lock &>) {
        return body(lock);
    } else if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
        body();
        return cudaSuccess;
    } else {
        return body();
    }
}

bool only(unsigned flags, unsigned known) {
    return !(flags & ~known);
}

bool on_device(const void *address) {
    return memory_at(address) == Memory::device || memory_at(address) == Memory::mapped;
}

/* Freeing may wait for the GPU, and so does while that is held. It may not be relied on to. */
cudaError_t free_memory(Memory kind, void *address) {
    return call(true, [&](Lock &lock) {
        wait_while_held(lock);
        return address ? release(kind, address) : cudaSuccess;
    });
}

int capability() {
    return (int)setting("EMBCACHE_EMULATE_GPU_CAPABILITY", 90);
}

} // namespace

cudaError_t emulator::load_kernel() {
    return call(true,
                [] { return capability() < 80 ? cudaErrorNoKernelImageForDevice : cudaSuccess; });
}

cudaError_t emulator::launch(const cudaLaunchConfig_t &config,
                             const std::vector<const void *> &pointers,
                             std::function<void()> kernel) {
    dim3 grid = config.gridDim, block = config.blockDim;
    if (!grid.x || grid.x > INT32_MAX || !block.x || block.x > MAX_BLOCK_THREADS)
        return cudaErrorInvalidConfiguration;
    if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1 || config.dynamicSmemBytes ||
        config.numAttrs)
        return cudaErrorNotSupported;
    Work work;
    work.kernel = true;
    work.run = [grid, block, kernel = std::move(kernel)] { run_grid(grid.x, block.x, kernel); };
    for (const void *pointer : pointers)
        if (pointer)
            work.touches.push_back({pointer, 1});
    return call(true, [&] {
        counters.launches++;
        return enqueue(config.stream, std::move(work));
    });
}

const char *cudaGetErrorString(cudaError_t error) {
    return error_text(error);
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = driver_version();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    return call(count, [&] { *count = device_count(); });
}

cudaError_t cudaSetDevice(int device) {
    return call(true, [&] {
        if (!is_device(device))
            return cudaErrorInvalidDevice;
        context_stack().assign(1, device);
        return cudaSuccess;
    });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    return call(properties, [&] {
        if (!is_device(device))
            return cudaErrorInvalidDevice;
        *properties = {};
        snprintf(properties->name, sizeof properties->name, "emulated");
        properties->uuid = device_uuid(device);
        properties->totalGlobalMem = device_total_bytes();
        properties->major = capability() / 10;
        properties->minor = capability() % 10;
        return cudaSuccess;
    });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    return call(value && attribute == cudaDevAttrMpsEnabled, [&] {
        *value = (int)setting("EMBCACHE_EMULATE_GPU_MPS", 0);
        return is_device(device) ? cudaSuccess : cudaErrorInvalidDevice;
    });
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    return call(free && total, [&] {
        *total = device_total_bytes();
        *free = *total - counters.device_bytes;
    });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult *result) {
    const std::map<std::string, void *> known = {
        {"cuDeviceGet", (void *)cuDeviceGet},
        {"cuDeviceGetAttribute", (void *)cuDeviceGetAttribute},
        {"cuDeviceGetUuid", (void *)cuDeviceGetUuid},
        {"cuGetErrorString", (void *)cuGetErrorString},
        {"cuMemAddressFree", (void *)cuMemAddressFree},
        {"cuMemAddressReserve", (void *)cuMemAddressReserve},
        {"cuMemCreate", (void *)cuMemCreate},
        {"cuMemExportToShareableHandle", (void *)cuMemExportToShareableHandle},
        {"cuMemGetAllocationGranularity", (void *)cuMemGetAllocationGranularity},
        {"cuMemMap", (void *)cuMemMap},
        {"cuMemRelease", (void *)cuMemRelease},
        {"cuMemSetAccess", (void *)cuMemSetAccess},
        {"cuMemUnmap", (void *)cuMemUnmap},
    };
    bool valid = (int)version <= driver_version() && flags <= cudaEnablePerThreadDefaultStream;
    return call(valid, [&] {
        cuInit(0);
        *function = known.count(symbol) ? known.at(symbol) : nullptr;
        if (result)
            *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    });
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
    return call(address, [&] { return allocate(Memory::device, bytes, address); });
}

cudaError_t cudaFree(void *address) {
    return free_memory(Memory::device, address);
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
    return call(
        only(flags, cudaHostAllocPortable | cudaHostAllocMapped | cudaHostAllocWriteCombined),
        [&] { return allocate(Memory::pinned, bytes, address); });
}

cudaError_t cudaFreeHost(void *address) {
    return free_memory(Memory::pinned, address);
}

cudaError_t cudaHostRegister(void *address, size_t bytes, unsigned flags) {
    return call(address && bytes && only(flags, cudaHostRegisterPortable | cudaHostRegisterMapped),
                [&] { return register_host(address, bytes); });
}

cudaError_t cudaHostUnregister(void *address) {
    return address ? free_memory(Memory::registered, address) : cudaErrorInvalidValue;
}

cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned flags) {
    return call(!flags, [&] {
        if (memory_at(host) != Memory::pinned && memory_at(host) != Memory::registered)
            return cudaErrorInvalidValue;
        *device = host;
        return cudaSuccess;
    });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return call(true, [&](Lock &lock) {
        int actual = 2 * on_device(from) + on_device(to); /* as cudaMemcpyKind numbers them */
        if (bytes && kind != cudaMemcpyDefault && kind != actual)
            violation("the direction of a copy does not match its pointers");
        return enqueue_copy(lock, stream, to, from, bytes);
    });
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t stream) {
    return call(true, [&] {
        if (!device_reaches(address, bytes))
            return cudaErrorInvalidValue;
        return enqueue(stream, {{{address, bytes}}, [=] { memset(address, value, bytes); }});
    });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return call(only(flags, cudaStreamNonBlocking), [&] { *stream = create_stream(); });
}

/* A priority is a hint, and one out of range is clamped. */
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return call(true, [&] { destroy_stream(stream); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return call(!flags, [&] { wait_for_event(stream, event); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return call(true, [&](Lock &lock) { return synchronize_stream(lock, stream); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return call(only(flags, cudaEventBlockingSync | cudaEventDisableTiming),
                [&] { *event = create_event(); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return call(true, [&] { destroy_event(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return call(true, [&] { return record_event(event, stream); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return call(true, [&](Lock &lock) { return synchronize_event(lock, event); });
}
