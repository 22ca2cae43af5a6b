#include "kernels/cuda/gpu.h"

#include "kernels/cuda/launch.h"
#include "protocol/base/log.h"
#include "protocol/base/util.h"

#include <stdlib.h>
#include <unistd.h>

void gpu_fail(const char *call, const char *cause) {
    log_line(LEVEL_ERROR, "the GPU failed in %.*s: %s; stopping, with the last commits intact",
             (int)strcspn(call, "("), call, cause);
    _exit(EXIT_FAILURE);
}

static const char *driver_cause(const struct gpu *gpu, CUresult result) {
    const char *text = NULL;
    gpu->get_error_string(result, &text);
    return text ? text : "an unknown error";
}

void gpu_must(cudaError_t result, const char *call) {
    if (result != cudaSuccess)
        gpu_fail(call, cudaGetErrorString(result));
}

void gpu_must_driver(const struct gpu *gpu, CUresult result, const char *call) {
    if (result != CUDA_SUCCESS)
        gpu_fail(call, driver_cause(gpu, result));
}

embc_status gpu_try(cudaError_t result, const char *action, embc_error *error) {
    if (result == cudaSuccess)
        return EMBC_OK;
    return FAIL(error, EMBC_DEVICE, "cannot %s: %s", action, cudaGetErrorString(result));
}

embc_status gpu_try_driver(const struct gpu *gpu, CUresult result, const char *action,
                           embc_error *error) {
    if (result == CUDA_SUCCESS)
        return EMBC_OK;
    return FAIL(error, EMBC_DEVICE, "cannot %s: %s", action, driver_cause(gpu, result));
}

embc_status gpu_out_of_memory(const struct gpu *gpu, uint64_t bytes, const char *purpose,
                              embc_error *error) {
    size_t free_bytes, total_bytes;
    MUST(cudaMemGetInfo(&free_bytes, &total_bytes));
    return FAIL(error, EMBC_NO_MEMORY, "GPU %d has %s free of %s: too little for %s of %s",
                gpu->ordinal, size_text(free_bytes).text, size_text(total_bytes).text, purpose,
                size_text(bytes).text);
}

/* The runtime calls a missing driver "insufficient" too. The version tells them apart. */
static embc_status find_device(int ordinal, embc_error *error) {
    int version = 0, count = 0;
    cudaDriverGetVersion(&version);
    cudaError_t result = cudaGetDeviceCount(&count);
    if (result == cudaErrorStubLibrary)
        return FAIL(error, EMBC_DEVICE,
                    "libcuda.so.1 is the CUDA toolkit's stub, not a driver: check LD_LIBRARY_PATH");
    if (version == 0)
        return FAIL(error, EMBC_DEVICE, "no NVIDIA driver is installed: libcuda.so.1 is missing");
    if (result == cudaErrorInsufficientDriver)
        return FAIL(error, EMBC_DEVICE,
                    "the NVIDIA driver is too old: it supports CUDA %d.%d, and CUDA %d is needed",
                    version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
    if (result == cudaErrorNoDevice)
        return FAIL(error, EMBC_DEVICE, "the NVIDIA driver shows no GPU to this process");
    TRY(gpu_try(result, "start CUDA", error));
    if (ordinal < 0 || ordinal >= count)
        return FAIL(error, EMBC_DEVICE, "there is no GPU %d: this process sees %d", ordinal, count);
    return EMBC_OK;
}

static embc_status find_driver_calls(struct gpu *gpu, embc_error *error) {
    enum { SIGNATURES_OF = 12000 }; /* all of these have had one signature since before then */
    const struct {
        const char *name;
        void *target;
    } calls[] = {
        {"cuDeviceGet", &gpu->get_device},
        {"cuDeviceGetAttribute", &gpu->get_attribute},
        {"cuDeviceGetUuid", &gpu->get_uuid},
        {"cuGetErrorString", &gpu->get_error_string},
        {"cuMemGetAllocationGranularity", &gpu->get_granularity},
        {"cuMemAddressReserve", &gpu->reserve},
        {"cuMemAddressFree", &gpu->free_reservation},
        {"cuMemCreate", &gpu->create},
        {"cuMemRelease", &gpu->release},
        {"cuMemMap", &gpu->map},
        {"cuMemUnmap", &gpu->unmap},
        {"cuMemSetAccess", &gpu->set_access},
        {"cuMemExportToShareableHandle", &gpu->export_handle},
    };
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        void *function = NULL;
        TRY(gpu_try(cudaGetDriverEntryPointByVersion(calls[i].name, &function, SIGNATURES_OF,
                                                     cudaEnableDefault, NULL),
                    "find the driver's functions", error));
        if (!function)
            return FAIL(error, EMBC_DEVICE, "the NVIDIA driver lacks %s", calls[i].name);
        memcpy(calls[i].target, &function, sizeof function);
    }
    return EMBC_OK;
}

static bool has_attribute(const struct gpu *gpu, CUdevice device, CUdevice_attribute attribute) {
    int value = 0;
    return gpu->get_attribute(&value, attribute, device) == CUDA_SUCCESS && value;
}

static void warn_of_mps(int ordinal) {
    int on = 0;
    if (cudaDeviceGetAttribute(&on, cudaDevAttrMpsEnabled, ordinal) == cudaSuccess && on)
        log_line(LEVEL_WARNING,
                 "GPU %d is shared through MPS, where a process that is killed can corrupt the "
                 "others' memory, and so the rows that are committed; see docs/gpu.md",
                 ordinal);
}

embc_status gpu_open(struct gpu *gpu, int ordinal, embc_error *error) {
    gpu->ordinal = ordinal;
    TRY(find_device(ordinal, error));
    TRY(gpu_try(cudaGetDeviceProperties(&gpu->properties, ordinal), "query the GPU", error));
    if (gpu->properties.major < 8)
        return FAIL(error, EMBC_DEVICE, "GPU %d (%s) has compute capability %d.%d; 8.0 is needed",
                    ordinal, gpu->properties.name, gpu->properties.major, gpu->properties.minor);
    TRY(gpu_try(cudaSetDevice(ordinal), "open the GPU", error));
    TRY(find_driver_calls(gpu, error));
    CUdevice device;
    TRY(gpu_try_driver(gpu, gpu->get_device(&device, ordinal), "query the GPU", error));
    TRY(gpu_try_driver(gpu, gpu->get_uuid(&gpu->uuid, device), "query the GPU", error));
    if (!has_attribute(gpu, device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED))
        return FAIL(error, EMBC_DEVICE, "GPU %d (%s) lacks CUDA's virtual memory management",
                    ordinal, gpu->properties.name);
    gpu->shares_memory =
        has_attribute(gpu, device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
    warn_of_mps(ordinal);
    return gpu_try(load_kernels(), "load the kernels", error);
}
