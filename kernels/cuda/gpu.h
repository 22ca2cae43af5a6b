/* The GPU itself: choosing it, the driver calls that the runtime lacks, and its errors. */
#ifndef EMBC_CUDA_GPU_H
#define EMBC_CUDA_GPU_H

#include "protocol/base/error.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

struct gpu {
    int ordinal;
    struct cudaDeviceProp properties;
    CUuuid uuid;        /* as the driver reports it to clients; under MIG, that of the instance */
    bool shares_memory; /* with other processes, by descriptor */

    /* Found through the runtime, so that the daemon starts where there is no driver. */
    __typeof__(cuDeviceGet) *get_device;
    __typeof__(cuDeviceGetAttribute) *get_attribute;
    __typeof__(cuDeviceGetUuid) *get_uuid;
    __typeof__(cuGetErrorString) *get_error_string;
    __typeof__(cuMemGetAllocationGranularity) *get_granularity;
    __typeof__(cuMemAddressReserve) *reserve;
    __typeof__(cuMemAddressFree) *free_reservation;
    __typeof__(cuMemCreate) *create;
    __typeof__(cuMemRelease) *release;
    __typeof__(cuMemMap) *map;
    __typeof__(cuMemUnmap) *unmap;
    __typeof__(cuMemSetAccess) *set_access;
    __typeof__(cuMemExportToShareableHandle) *export_handle;
};

/* Makes that GPU the calling thread's current device, or says why it cannot be used. */
embc_status gpu_open(struct gpu *, int ordinal, embc_error *);

/* Logs the cause and ends the process at once. After such an error no row on the GPU can be
 * trusted, so nothing more may be committed. */
void gpu_fail(const char *call, const char *cause) __attribute__((noreturn));

/* For calls that fail only when the GPU has. */
#define MUST(call) gpu_must((call), #call)
#define MUST_DRIVER(gpu, call) gpu_must_driver((gpu), (call), #call)
void gpu_must(cudaError_t, const char *call);
void gpu_must_driver(const struct gpu *, CUresult, const char *call);

/* For calls that may be refused: fills the error, which begins "cannot <action>". */
embc_status gpu_try(cudaError_t, const char *action, embc_error *);
embc_status gpu_try_driver(const struct gpu *, CUresult, const char *action, embc_error *);

/* Fills an EMBC_NO_MEMORY error that tells how much is free. */
embc_status gpu_out_of_memory(const struct gpu *, uint64_t bytes, const char *purpose,
                              embc_error *);

#ifdef __cplusplus
}
#endif
#endif
