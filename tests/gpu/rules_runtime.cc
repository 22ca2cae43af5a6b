/* The rules of cuda_runtime_api.h. */
#include "tests/gpu/rules.h"

#include <cstdlib>
#include <sys/mman.h>

namespace {

constexpr size_t PAGE = 4096;
constexpr auto UP = cudaMemcpyHostToDevice, DOWN = cudaMemcpyDeviceToHost;
constexpr auto INVALID = cudaErrorInvalidValue;

char *host_page() {
    return (char *)mmap(nullptr, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

void without_a_driver_the_count_stays_unwritten() {
    unsetenv("EMBCACHE_EMULATE_GPU");
    int count = -7, version = -7;
    CHECK(cudaGetDeviceCount(&count) == cudaErrorInsufficientDriver && count == -7);
    CHECK(cudaDriverGetVersion(&version) == cudaSuccess && version == 0);
}

void the_driver_must_be_of_the_runtimes_major_version() {
    setenv("EMBCACHE_EMULATE_GPU_DRIVER", "11080", 1);
    CHECK(cudaSetDevice(0) == cudaErrorInsufficientDriver);
}

void a_device_must_exist_and_be_visible() {
    cudaDeviceProp properties;
    WORKS(cudaSetDevice(1));
    CHECK(cudaSetDevice(2) == cudaErrorInvalidDevice);
    CHECK(cudaGetDeviceProperties(&properties, -1) == cudaErrorInvalidDevice);
    setenv("CUDA_VISIBLE_DEVICES", "1", 1);
    CHECK(cudaSetDevice(1) == cudaErrorInvalidDevice);
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    CHECK(cudaSetDevice(0) == cudaErrorNoDevice);
}

void an_entry_point_has_a_base_name_and_a_version_that_the_driver_knows() {
    void *found = nullptr;
    CHECK(cudaGetDriverEntryPointByVersion("cuMemMap", &found, CUDA_VERSION + 10, 0) == INVALID);
    CHECK(cudaGetDriverEntryPointByVersion("cuMemMap", &found, 12000, 4) == INVALID);
    CHECK(!cudaGetDriverEntryPointByVersion("cuDeviceGetUuid", &found, 12000, 0) && found);
    CHECK(!cudaGetDriverEntryPointByVersion("cuDeviceGetUuid_v2", &found, 12000, 0) && !found);
}

void unknown_flags_are_refused() {
    void *address;
    cudaStream_t stream;
    cudaEvent_t event;
    CHECK(cudaStreamCreateWithFlags(&stream, 2) == INVALID);
    CHECK(cudaEventCreateWithFlags(&event, 8) == INVALID);
    CHECK(cudaStreamWaitEvent(new_stream(), new_event(), 2) == INVALID);
    CHECK(cudaHostAlloc(&address, PAGE, 8) == INVALID);
    CHECK(cudaHostRegister(host_page(), PAGE, 16) == INVALID);
    CHECK(cudaHostGetDevicePointer(&address, pinned_memory(1), 1) == INVALID);
}

void device_memory_runs_out_and_comes_back() {
    setenv("EMBCACHE_EMULATE_GPU_BYTES", "8192", 1);
    void *more;
    char *all = device_memory(2 * PAGE);
    CHECK(cudaMalloc(&more, 1) == cudaErrorMemoryAllocation);
    WORKS(cudaFree(all));
    WORKS(cudaMalloc(&more, 1));
}

void new_device_memory_is_not_zeroed() {
    char byte = 0;
    WORKS(cudaMemcpyAsync(&byte, device_memory(1), 1, DOWN, new_stream()));
    CHECK(byte != 0);
}

void memory_is_freed_once_from_its_start_by_the_matching_call() {
    char *device = device_memory(PAGE), *pinned = pinned_memory(PAGE);
    CHECK(cudaFree(device + 256) == INVALID);
    CHECK(cudaFree(pinned) == INVALID);
    CHECK(cudaFreeHost(device) == INVALID);
    WORKS(cudaFree(device));
    CHECK(cudaFree(device) == INVALID);
}

void host_memory_is_registered_once_and_only_then_has_a_device_pointer() {
    char *page = host_page();
    void *device;
    CHECK(cudaHostGetDevicePointer(&device, page, 0) == INVALID);
    CHECK(cudaHostUnregister(page) == cudaErrorHostMemoryNotRegistered);
    CHECK(cudaHostRegister(page, 0, 0) == INVALID);
    WORKS(cudaHostRegister(page, PAGE, cudaHostRegisterMapped));
    WORKS(cudaHostGetDevicePointer(&device, page, 0));
    CHECK(cudaHostRegister(page + 8, 8, 0) == cudaErrorHostMemoryAlreadyRegistered);
    CHECK(cudaHostUnregister(page + 8) == cudaErrorHostMemoryNotRegistered);
}

void registered_memory_stays_mapped() {
    char *page = host_page();
    WORKS(cudaHostRegister(page, PAGE, 0));
    munmap(page, PAGE);
    cudaHostUnregister(page);
}

void the_host_cannot_touch_device_memory() {
    char *device = device_memory(1);
    WORKS(cudaMemsetAsync(device, 0, 1, nullptr));
    WORKS(cudaStreamSynchronize(nullptr));
    *(volatile char *)device = 1;
}

void copies_and_fills_stay_inside_their_allocations() {
    char *device = device_memory(100), *pinned = pinned_memory(200);
    CHECK(cudaMemcpyAsync(device, pinned, 101, UP, nullptr) == INVALID);
    CHECK(cudaMemcpyAsync(pinned + 101, device, 100, DOWN, nullptr) == INVALID);
    CHECK(cudaMemsetAsync(device + 1, 0, 100, nullptr) == INVALID);
    CHECK(cudaMemsetAsync(host_page(), 0, 1, nullptr) == INVALID);
}

void a_copy_names_its_direction() {
    cudaMemcpyAsync(device_memory(1), pinned_memory(1), 1, DOWN, nullptr);
}

void the_sides_of_a_copy_do_not_overlap() {
    char *device = device_memory(100);
    cudaMemcpyAsync(device, device + 10, 20, cudaMemcpyDeviceToDevice, nullptr);
}

void memory_outlives_the_work_that_uses_it() {
    char *device = device_memory(1);
    cudaStream_t stream = new_stream();
    WORKS(cudaMemsetAsync(device, 0, 1, stream));
    WORKS(cudaFree(device));
    cudaStreamSynchronize(stream);
}

void a_result_is_there_only_after_a_wait() {
    char *device = device_memory(1), *pinned = pinned_memory(1);
    cudaStream_t stream = new_stream();
    WORKS(cudaMemsetAsync(device, 7, 1, stream));
    WORKS(cudaMemcpyAsync(pinned, device, 1, DOWN, stream));
    WORKS(cudaStreamSynchronize(new_stream()));
    CHECK(*pinned == 0);
    WORKS(cudaStreamSynchronize(stream));
    CHECK(*pinned == 7);
}

void a_pinned_source_is_read_late_and_a_pageable_one_at_once() {
    char *device = device_memory(2), *pinned = pinned_memory(1), pageable = 0, found[2];
    WORKS(cudaMemcpyAsync(device, pinned, 1, UP, nullptr));
    WORKS(cudaMemcpyAsync(device + 1, &pageable, 1, UP, nullptr));
    *pinned = pageable = 7;
    WORKS(cudaMemcpyAsync(found, device, 2, DOWN, nullptr));
    CHECK(found[0] == 7 && found[1] == 0);
}

enum class Record { never, before_the_fill, after_the_fill, after_the_wait };

/* Whether a copy that waits for an event sees a fill that was put on another stream before it. */
bool sees_the_fill(Record when) {
    char *device = device_memory(1), *pinned = pinned_memory(1);
    cudaStream_t first = new_stream(), second = new_stream();
    cudaEvent_t event = new_event(), end = new_event();
    auto record = [&](Record now) {
        if (now == when)
            WORKS(cudaEventRecord(event, first));
    };
    record(Record::before_the_fill);
    WORKS(cudaMemsetAsync(device, 7, 1, first));
    record(Record::after_the_fill);
    WORKS(cudaStreamWaitEvent(second, event, 0));
    record(Record::after_the_wait);
    WORKS(cudaMemcpyAsync(pinned, device, 1, DOWN, second));
    WORKS(cudaEventRecord(end, second));
    WORKS(cudaStreamWaitEvent(first, end, 0));
    WORKS(cudaStreamSynchronize(first));
    return *pinned == 7;
}

void a_stream_waits_only_for_what_the_event_held_at_the_time() {
    CHECK(sees_the_fill(Record::after_the_fill));
    CHECK(!sees_the_fill(Record::never));
    CHECK(!sees_the_fill(Record::before_the_fill));
    CHECK(!sees_the_fill(Record::after_the_wait));
}

void the_host_waits_only_for_what_the_event_holds() {
    char *pinned = pinned_memory(2);
    cudaEvent_t event = new_event();
    WORKS(cudaMemsetAsync(pinned, 7, 1, nullptr));
    WORKS(cudaEventRecord(event, nullptr));
    WORKS(cudaMemsetAsync(pinned + 1, 7, 1, nullptr));
    WORKS(cudaEventSynchronize(event));
    CHECK(pinned[0] == 7 && pinned[1] == 0);
}

void an_event_is_recorded_on_a_stream_of_its_own_device() {
    cudaEvent_t event = new_event();
    WORKS(cudaSetDevice(1));
    CHECK(cudaEventRecord(event, new_stream()) == cudaErrorInvalidResourceHandle);
}

void a_destroyed_stream_is_not_used() {
    cudaStream_t stream = new_stream();
    WORKS(cudaStreamDestroy(stream));
    cudaStreamSynchronize(stream);
}

void a_stream_is_destroyed_once() {
    cudaStream_t stream = new_stream();
    WORKS(cudaStreamDestroy(stream));
    cudaStreamDestroy(stream);
}

void a_destroyed_event_is_not_used() {
    cudaEvent_t event = new_event();
    WORKS(cudaEventDestroy(event));
    cudaEventRecord(event, nullptr);
}

void an_event_is_destroyed_once() {
    cudaEvent_t event = new_event();
    WORKS(cudaEventDestroy(event));
    cudaEventDestroy(event);
}

} // namespace

std::vector<Rule> runtime_rules() {
    return {
        RULE(without_a_driver_the_count_stays_unwritten),
        RULE(the_driver_must_be_of_the_runtimes_major_version),
        RULE(a_device_must_exist_and_be_visible),
        RULE(an_entry_point_has_a_base_name_and_a_version_that_the_driver_knows),
        RULE(unknown_flags_are_refused),
        RULE(device_memory_runs_out_and_comes_back),
        RULE(new_device_memory_is_not_zeroed),
        RULE(memory_is_freed_once_from_its_start_by_the_matching_call),
        RULE(host_memory_is_registered_once_and_only_then_has_a_device_pointer),
        FATAL(registered_memory_stays_mapped, "unmapped while it was registered"),
        FATAL(the_host_cannot_touch_device_memory, SEGFAULT),
        RULE(copies_and_fills_stay_inside_their_allocations),
        FATAL(a_copy_names_its_direction, "direction of a copy"),
        FATAL(the_sides_of_a_copy_do_not_overlap, "overlap"),
        FATAL(memory_outlives_the_work_that_uses_it, "cannot reach"),
        RULE(a_result_is_there_only_after_a_wait),
        RULE(a_pinned_source_is_read_late_and_a_pageable_one_at_once),
        RULE(a_stream_waits_only_for_what_the_event_held_at_the_time),
        RULE(the_host_waits_only_for_what_the_event_holds),
        RULE(an_event_is_recorded_on_a_stream_of_its_own_device),
        FATAL(a_destroyed_stream_is_not_used, "a stream is used that was destroyed"),
        FATAL(a_stream_is_destroyed_once, "a stream is destroyed twice"),
        FATAL(a_destroyed_event_is_not_used, "an event is used that was destroyed"),
        FATAL(an_event_is_destroyed_once, "an event is destroyed twice"),
    };
}
