/* The emulated machine: its GPUs, its lock and its counters. */
#include "tests/emulator/machine.h"

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unistd.h>

namespace emulator {

struct emulator_counters counters;
cudaError_t sticky_error = cudaSuccess;

static std::atomic<pid_t> started_in;

void note_start() {
    started_in = getpid();
}

bool started_before_fork() {
    return started_in && started_in != getpid();
}

Lock lock_machine() {
    static std::mutex mutex;
    if (started_before_fork())
        violation("a forked child uses the CUDA that its parent started");
    return Lock(mutex);
}

void violation(const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "emulator: %s\n", text);
    abort();
}

uint64_t setting(const char *name, uint64_t otherwise) {
    const char *text = getenv(name);
    return text && *text ? strtoull(text, nullptr, 10) : otherwise;
}

int driver_version() {
    if (!setting("EMBCACHE_EMULATE_GPU", 0))
        return 0;
    return (int)setting("EMBCACHE_EMULATE_GPU_DRIVER", CUDA_VERSION);
}

/* The machine's GPUs that this process sees, by ordinal. The list ends at its first bad entry. */
static std::vector<int> visible_devices() {
    long present = (long)setting("EMBCACHE_EMULATE_GPU", 0);
    std::vector<int> visible;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; !list && gpu < present; gpu++)
        visible.push_back(gpu);
    while (list) {
        char *end;
        long gpu = strtol(list, &end, 10);
        if (end == list || gpu < 0 || gpu >= present)
            break;
        visible.push_back((int)gpu);
        list = *end == ',' ? end + 1 : nullptr;
    }
    return visible;
}

int device_count() {
    return (int)visible_devices().size();
}

bool is_device(int ordinal) {
    return ordinal >= 0 && ordinal < device_count();
}

int gpu_of(int ordinal) {
    return visible_devices()[ordinal];
}

CUuuid device_uuid(int ordinal) {
    CUuuid uuid;
    memset(uuid.bytes, 0xe0, sizeof uuid.bytes);
    uuid.bytes[15] = (char)gpu_of(ordinal);
    return uuid;
}

uint64_t device_total_bytes() {
    return setting("EMBCACHE_EMULATE_GPU_BYTES", UINT64_C(16) << 30);
}

const char *error_text(int error) {
    switch (error) {
    case cudaSuccess:
        return "no error";
    case cudaErrorInvalidValue:
        return "invalid argument";
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorInitializationError:
        return "initialization error";
    case cudaErrorInsufficientDriver:
        return "the driver is too old for the runtime";
    case cudaErrorNoDevice:
        return "no GPU";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorIllegalAddress:
        return "illegal memory access";
    default:
        return "a rule of the call was broken";
    }
}

std::vector<int> &context_stack() {
    thread_local std::vector<int> stack;
    return stack;
}

} // namespace emulator

struct emulator_counters emulator_count(void) {
    emulator::Lock lock = emulator::lock_machine();
    return emulator::counters;
}
