/* The driver API, as cuda.h describes it. It is linked beside the runtime, and is also all that
 * the stand-in libcuda.so.1 shows to a client. */
#include "tests/emulator/machine.h"

#include <atomic>

using namespace emulator;

static_assert((int)CUDA_ERROR_INVALID_VALUE == cudaErrorInvalidValue &&
              (int)CUDA_ERROR_OUT_OF_MEMORY == cudaErrorMemoryAllocation &&
              (int)CUDA_ERROR_NOT_INITIALIZED == cudaErrorInitializationError &&
              (int)CUDA_ERROR_INVALID_DEVICE == cudaErrorInvalidDevice &&
              (int)CUDA_ERROR_INVALID_CONTEXT == cudaErrorDeviceUninitialized &&
              (int)CUDA_ERROR_ILLEGAL_ADDRESS == cudaErrorIllegalAddress);

namespace {

std::atomic<bool> initialized;
struct PrimaryContext {
    int references;
} primary_contexts[16];

/* Runs a call's body with the machine locked, if the driver is ready and the arguments valid. */
template <class Body>
CUresult call(bool valid, Body body) {
    Lock lock = lock_machine();
    if (!initialized)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (sticky_error)
        return (CUresult)sticky_error;
    if (!valid)
        return CUDA_ERROR_INVALID_VALUE;
    if constexpr (std::is_invocable_v<Body, Lock &>) {
        return context_stack().empty() ? CUDA_ERROR_INVALID_CONTEXT : (CUresult)body(lock);
    } else if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
        body();
        return CUDA_SUCCESS;
    } else {
        return (CUresult)body();
    }
}

template <class Body>
CUresult device_call(CUdevice device, Body body) {
    return initialized && !is_device(device) ? CUDA_ERROR_INVALID_DEVICE : call(true, body);
}

bool is_valid(const CUmemAllocationProp *properties) {
    return properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
           properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
           !(properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) &&
           !properties->win32HandleMetaData && is_device(properties->location.id);
}

} // namespace

CUresult cuInit(unsigned flags) {
    if (flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (started_before_fork())
        return CUDA_ERROR_NOT_INITIALIZED;
    note_start();
    initialized = device_count() > 0;
    return initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
    *version = driver_version();
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error_text(error);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    return call(count, [&] { *count = device_count(); });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return device_call(ordinal, [&] { *device = ordinal; });
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    return device_call(device, [&] { *uuid = device_uuid(device); });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return device_call(device, [&] {
        *value = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
                 attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return device_call(device, [&] {
        primary_contexts[device].references++;
        *context = (CUcontext)&primary_contexts[device];
    });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return device_call(device, [&] {
        if (!primary_contexts[device].references)
            return CUDA_ERROR_INVALID_CONTEXT;
        primary_contexts[device].references--;
        return CUDA_SUCCESS;
    });
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return call(context, [&] {
        auto *primary = (PrimaryContext *)context;
        if (!primary->references)
            return CUDA_ERROR_INVALID_CONTEXT;
        context_stack().push_back((int)(primary - primary_contexts));
        return CUDA_SUCCESS;
    });
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    return call(true, [&](Lock &) {
        if (context)
            *context = (CUcontext)&primary_contexts[context_stack().back()];
        context_stack().pop_back();
        return cudaSuccess;
    });
}

CUresult cuCtxSynchronize() {
    return call(true, [](Lock &lock) { return synchronize_device(lock); });
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return call(flags <= CU_STREAM_NON_BLOCKING, [&](Lock &) {
        *stream = create_stream();
        return cudaSuccess;
    });
}

CUresult cuStreamSynchronize(CUstream stream) {
    return call(true, [&](Lock &lock) { return synchronize_stream(lock, stream); });
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    return call(bytes, [&](Lock &) { return allocate(Memory::device, bytes, (void **)address); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return call(true, [&](Lock &lock) {
        return enqueue_copy(lock, stream, (void *)to, (const void *)from, bytes);
    });
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    return call(is_valid(properties) && option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED,
                [&] { *granularity = GRANULARITY; });
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    return call(!flags && hint % 4096 == 0,
                [&] { return reserve_addresses(bytes, alignment, (uintptr_t *)address); });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    return call(true, [&] { return free_addresses(address, bytes); });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    return call(!flags && is_valid(properties), [&] {
        return create_handle(gpu_of(properties->location.id), bytes,
                             properties->requestedHandleTypes, (uint64_t *)handle);
    });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    return call(true, [&] { release_handle(handle); });
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    return call(!offset && !flags, [&] { return map_handle(address, bytes, handle); });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    return call(true, [&] { return unmap_addresses(address, bytes); });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access,
                        size_t count) {
    bool valid = count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                 is_device(access->location.id) &&
                 access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return call(valid, [&] { return grant_access(gpu_of(access->location.id), address, bytes); });
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    return call(!flags && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                [&] { return export_handle(handle, (int *)shareable); });
}

/* The descriptor is passed as the pointer's value, not pointed to. */
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type) {
    return call(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
                    (uintptr_t)shareable <= INT32_MAX,
                [&] { return import_handle((int)(uintptr_t)shareable, (uint64_t *)handle); });
}
