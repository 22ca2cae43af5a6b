/* The rules of cuda.h, and the client library's copy of its declarations. */
#include "tests/gpu/rules.h"

#include "client/lib/device_driver.h"

#include <cstdlib>
#include <sys/mman.h>
#include <sys/wait.h>
#include <type_traits>
#include <unistd.h>

namespace {

template <class Ours, class Theirs>
constexpr bool passes_as = sizeof(Ours) == sizeof(Theirs) &&
                           (std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>);

template <class... Ours, class... Theirs>
constexpr bool same_call(int (*driver::*)(Ours...), CUresult (*)(Theirs...)) {
    return (passes_as<Ours, Theirs> && ...);
}

static_assert(same_call(&driver::init, cuInit) &&
              same_call(&driver::error_text, cuGetErrorString) &&
              same_call(&driver::count_devices, cuDeviceGetCount) &&
              same_call(&driver::get_device, cuDeviceGet) &&
              same_call(&driver::get_uuid, cuDeviceGetUuid) &&
              same_call(&driver::retain_context, cuDevicePrimaryCtxRetain) &&
              same_call(&driver::release_context, cuDevicePrimaryCtxRelease) &&
              same_call(&driver::push_context, cuCtxPushCurrent) &&
              same_call(&driver::pop_context, cuCtxPopCurrent) &&
              same_call(&driver::synchronize, cuCtxSynchronize) &&
              same_call(&driver::import_handle, cuMemImportFromShareableHandle) &&
              same_call(&driver::release_handle, cuMemRelease) &&
              same_call(&driver::reserve, cuMemAddressReserve) &&
              same_call(&driver::free_reservation, cuMemAddressFree) &&
              same_call(&driver::map, cuMemMap) && same_call(&driver::unmap, cuMemUnmap) &&
              same_call(&driver::set_access, cuMemSetAccess));
static_assert((int)DRIVER_OUT_OF_MEMORY == CUDA_ERROR_OUT_OF_MEMORY &&
              (int)DRIVER_HANDLE_IS_DESCRIPTOR == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR &&
              (int)DRIVER_LOCATION_IS_DEVICE == CU_MEM_LOCATION_TYPE_DEVICE &&
              (int)DRIVER_READ_WRITE == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(sizeof(driver_access) == sizeof(CUmemAccessDesc) &&
              offsetof(driver_access, ordinal) == offsetof(CUmemAccessDesc, location.id) &&
              offsetof(driver_access, flags) == offsetof(CUmemAccessDesc, flags));

constexpr size_t GRAIN = 2 << 20;
constexpr auto INVALID = CUDA_ERROR_INVALID_VALUE;
constexpr auto BY_DESCRIPTOR = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemAllocationProp properties(CUmemAllocationHandleType sharing = BY_DESCRIPTOR) {
    WORKS(cuInit(0));
    CUmemAllocationProp made = {};
    made.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    made.requestedHandleTypes = sharing;
    made.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    return made;
}

/* Two grains of memory, and twice as many addresses. */
struct TestAllocation {
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr address = 0;

    explicit TestAllocation(CUmemAllocationProp wanted = properties()) {
        WORKS(cuMemCreate(&handle, 2 * GRAIN, &wanted, 0));
        WORKS(cuMemAddressReserve(&address, 4 * GRAIN, 0, 0, 0));
    }

    CUresult map(size_t at = 0) const {
        return cuMemMap(address + at, 2 * GRAIN, 0, handle, 0);
    }

    CUresult grant(size_t bytes = 2 * GRAIN, int device = 0) const {
        CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, device},
                                  CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
        return cuMemSetAccess(address, bytes, &access, 1);
    }

    cudaError_t fill() const {
        return cudaMemsetAsync((void *)address, 7, 1, nullptr);
    }
};

void init_comes_first_and_takes_no_flags() {
    int count;
    CHECK(cuDeviceGetCount(&count) == CUDA_ERROR_NOT_INITIALIZED);
    CHECK(cuInit(1) == INVALID);
    WORKS(cuInit(0));
    CUdevice device;
    CHECK(cuDeviceGet(&device, 2) == CUDA_ERROR_INVALID_DEVICE);
}

void a_context_is_retained_before_use_and_current_during_it() {
    WORKS(cuInit(0));
    CUcontext context;
    CHECK(cuDevicePrimaryCtxRelease(0) == CUDA_ERROR_INVALID_CONTEXT);
    WORKS(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSynchronize() == CUDA_ERROR_INVALID_CONTEXT);
    WORKS(cuCtxPushCurrent(context));
    WORKS(cuCtxSynchronize());
    WORKS(cuCtxPopCurrent(&context));
    CHECK(cuCtxPopCurrent(&context) == CUDA_ERROR_INVALID_CONTEXT);
    WORKS(cuDevicePrimaryCtxRelease(0));
    CHECK(cuCtxPushCurrent(context) == CUDA_ERROR_INVALID_CONTEXT);
}

void memory_is_created_in_whole_grains_with_valid_properties_and_no_flags() {
    CUmemAllocationProp good = properties(), untyped = good, nowhere = good;
    untyped.type = CU_MEM_ALLOCATION_TYPE_INVALID;
    nowhere.location.id = 2;
    CUmemGenericAllocationHandle handle;
    size_t grain;
    WORKS(cuMemGetAllocationGranularity(&grain, &good, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    CHECK(grain == GRAIN);
    CHECK(cuMemCreate(&handle, GRAIN + 4096, &good, 0) == INVALID);
    CHECK(cuMemCreate(&handle, 0, &good, 0) == INVALID);
    CHECK(cuMemCreate(&handle, GRAIN, &good, 1) == INVALID);
    CHECK(cuMemCreate(&handle, GRAIN, &untyped, 0) == INVALID);
    CHECK(cuMemCreate(&handle, GRAIN, &nowhere, 0) == INVALID);
}

void addresses_are_reserved_in_pages_with_an_alignment_that_is_a_power_of_two() {
    WORKS(cuInit(0));
    CUdeviceptr address;
    CHECK(cuMemAddressReserve(&address, GRAIN + 1, 0, 0, 0) == INVALID);
    CHECK(cuMemAddressReserve(&address, GRAIN, 3 * GRAIN, 0, 0) == INVALID);
    CHECK(cuMemAddressReserve(&address, GRAIN, 0, 1, 0) == INVALID);
    CHECK(cuMemAddressReserve(&address, GRAIN, 0, 0, 1) == INVALID);
}

void addresses_are_freed_as_reserved_and_with_nothing_mapped() {
    TestAllocation memory;
    CHECK(cuMemAddressFree(memory.address, 2 * GRAIN) == INVALID);
    CHECK(cuMemAddressFree(memory.address + GRAIN, 3 * GRAIN) == INVALID);
    WORKS(memory.map());
    CHECK(cuMemAddressFree(memory.address, 4 * GRAIN) == INVALID);
    WORKS(cuMemUnmap(memory.address, 2 * GRAIN));
    WORKS(cuMemAddressFree(memory.address, 4 * GRAIN));
}

void a_mapping_is_aligned_whole_reserved_and_alone() {
    TestAllocation memory;
    CHECK(memory.map(4096) == INVALID);
    CHECK(memory.map(3 * GRAIN) == INVALID);
    CHECK(cuMemMap(memory.address, 3 * GRAIN, 0, memory.handle, 0) == INVALID);
    CHECK(cuMemMap(memory.address, GRAIN + 4096, 0, memory.handle, 0) == INVALID);
    CHECK(cuMemMap(memory.address, 2 * GRAIN, GRAIN, memory.handle, 0) == INVALID);
    CHECK(cuMemMap(memory.address, 2 * GRAIN, 0, memory.handle, 1) == INVALID);
    WORKS(memory.map());
    CHECK(memory.map(GRAIN) == INVALID);
    CHECK(cuMemUnmap(memory.address, GRAIN) == INVALID);
}

void each_mapping_needs_access_granted_to_all_of_it_for_its_own_gpu() {
    TestAllocation memory;
    CHECK(memory.grant() == INVALID);
    WORKS(memory.map());
    CHECK(memory.fill() == cudaErrorInvalidValue);
    CHECK(memory.grant(GRAIN) == INVALID && memory.grant(3 * GRAIN) == INVALID);
    CHECK(memory.grant(2 * GRAIN, 1) == CUDA_ERROR_INVALID_DEVICE);
    WORKS(memory.grant());
    WORKS(memory.fill());
    WORKS(cudaStreamSynchronize(nullptr));
    WORKS(cuMemUnmap(memory.address, 2 * GRAIN));
    WORKS(memory.map());
    CHECK(memory.fill() == cudaErrorInvalidValue);
}

void a_mapping_outlives_the_work_that_uses_it() {
    TestAllocation memory;
    WORKS(memory.map());
    WORKS(memory.grant());
    WORKS(memory.fill());
    WORKS(cuMemUnmap(memory.address, 2 * GRAIN));
    cudaStreamSynchronize(nullptr);
}

void memory_is_in_use_until_both_released_and_unmapped() {
    setenv("EMBCACHE_EMULATE_GPU_BYTES", "4194304", 1);
    TestAllocation memory;
    CUmemAllocationProp wanted = properties();
    WORKS(memory.map());
    WORKS(cuMemRelease(memory.handle));
    CHECK(cuMemCreate(&memory.handle, GRAIN, &wanted, 0) == CUDA_ERROR_OUT_OF_MEMORY);
    WORKS(cuMemUnmap(memory.address, 2 * GRAIN));
    WORKS(cuMemCreate(&memory.handle, GRAIN, &wanted, 0));
}

void a_released_handle_is_not_used() {
    TestAllocation memory;
    WORKS(cuMemRelease(memory.handle));
    memory.map();
}

void only_memory_made_for_it_is_exported_and_only_an_export_is_imported() {
    TestAllocation shared, secret(properties(CU_MEM_HANDLE_TYPE_NONE));
    int descriptor;
    CHECK(cuMemExportToShareableHandle(&descriptor, secret.handle, BY_DESCRIPTOR, 0) == INVALID);
    CHECK(cuMemExportToShareableHandle(&descriptor, shared.handle, BY_DESCRIPTOR, 1) == INVALID);
    CHECK(cuMemExportToShareableHandle(&descriptor, shared.handle, CU_MEM_HANDLE_TYPE_WIN32, 0) ==
          INVALID);
    WORKS(cuMemExportToShareableHandle(&descriptor, shared.handle, BY_DESCRIPTOR, 0));
    auto import = [&](intptr_t value) {
        return cuMemImportFromShareableHandle(&shared.handle, (void *)value, BY_DESCRIPTOR);
    };
    CHECK(import((intptr_t)&descriptor) == INVALID);
    CHECK(import(memfd_create("other", 0)) == INVALID);
    WORKS(import(descriptor));
    close(descriptor);
    CHECK(import(descriptor) == INVALID);
}

void in_a_child(void (*run)()) {
    pid_t child = fork();
    if (child == 0) {
        run();
        _exit(EXIT_SUCCESS);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

void a_child_starts_cuda_only_if_its_parent_has_not() {
    in_a_child([] { WORKS(cuInit(0)); });
    WORKS(cuInit(0));
    in_a_child([] { CHECK(cuInit(0) == CUDA_ERROR_NOT_INITIALIZED); });
}

void a_child_leaves_its_parents_memory_alone() {
    static TestAllocation memory;
    in_a_child([] { cuMemRelease(memory.handle); });
}

} // namespace

std::vector<Rule> driver_rules() {
    return {
        RULE(init_comes_first_and_takes_no_flags),
        RULE(a_context_is_retained_before_use_and_current_during_it),
        RULE(memory_is_created_in_whole_grains_with_valid_properties_and_no_flags),
        RULE(addresses_are_reserved_in_pages_with_an_alignment_that_is_a_power_of_two),
        RULE(addresses_are_freed_as_reserved_and_with_nothing_mapped),
        RULE(a_mapping_is_aligned_whole_reserved_and_alone),
        RULE(each_mapping_needs_access_granted_to_all_of_it_for_its_own_gpu),
        FATAL(a_mapping_outlives_the_work_that_uses_it, "cannot reach"),
        RULE(memory_is_in_use_until_both_released_and_unmapped),
        FATAL(a_released_handle_is_not_used, "a memory handle is used that was released"),
        RULE(only_memory_made_for_it_is_exported_and_only_an_export_is_imported),
        RULE(a_child_starts_cuda_only_if_its_parent_has_not),
        FATAL(a_child_leaves_its_parents_memory_alone, "a forked child uses"),
    };
}
