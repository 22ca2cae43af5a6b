/* What the emulator's two faces, runtime.cc and driver.cc, share. Everything here is called with
 * the machine locked. Errors are the runtime's: the driver gives the same numbers to those used. */
#ifndef EMBC_EMULATOR_MACHINE_H
#define EMBC_EMULATOR_MACHINE_H

#include "tests/emulator/emulator.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <vector>

namespace emulator {

/* machine.cc */

using Lock = std::unique_lock<std::mutex>;
Lock lock_machine();

/* CUDA does not survive a fork: it cannot start in a child of a process in which it had. */
void note_start();
bool started_before_fork(); /* with the machine unlocked too */

extern struct emulator_counters counters;
extern cudaError_t sticky_error; /* once set, every call gives it */

[[noreturn]] void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
uint64_t setting(const char *name, uint64_t otherwise);
int driver_version();
int device_count();
bool is_device(int ordinal);
int gpu_of(int ordinal); /* its number in the machine, which all processes agree on */
CUuuid device_uuid(int ordinal);
uint64_t device_total_bytes();
const char *error_text(int error);

/* The calling thread's contexts, as ordinals. The top one is current. */
std::vector<int> &context_stack();

/* memory.cc */

enum class Memory { pageable, device, pinned, registered, mapped };
constexpr size_t GRANULARITY = 2 << 20;

cudaError_t allocate(Memory kind, size_t bytes, void **address);
cudaError_t register_host(void *address, size_t bytes);
cudaError_t release(Memory kind, void *address);

/* What holds the first byte. */
Memory memory_at(const void *address);
/* Whether the GPU may touch all of it now. */
bool device_reaches(const void *address, size_t bytes);
/* Device memory faults when touched, except while the GPU's thread has it open. */
void open_device_memory(bool open);

cudaError_t reserve_addresses(size_t bytes, size_t alignment, uintptr_t *address);
cudaError_t free_addresses(uintptr_t address, size_t bytes);
cudaError_t create_handle(int gpu, size_t bytes, bool exportable, uint64_t *handle);
cudaError_t export_handle(uint64_t handle, int *descriptor);
cudaError_t import_handle(int descriptor, uint64_t *handle);
void release_handle(uint64_t handle);
cudaError_t map_handle(uintptr_t address, size_t bytes, uint64_t handle);
cudaError_t grant_access(int gpu, uintptr_t address, size_t bytes);
cudaError_t unmap_addresses(uintptr_t address, size_t bytes);

/* streams.cc */

struct Work {
    struct Range {
        const void *address;
        size_t bytes;
    };
    std::vector<Range> touches; /* must still be there when it runs */
    std::function<void()> run;
    bool kernel = false;
};

cudaStream_t create_stream();
void destroy_stream(cudaStream_t stream);
cudaEvent_t create_event();
void destroy_event(cudaEvent_t event);

cudaError_t enqueue(cudaStream_t stream, Work work);
cudaError_t enqueue_copy(Lock &lock, cudaStream_t stream, void *to, const void *from, size_t bytes);
cudaError_t record_event(cudaEvent_t event, cudaStream_t stream);
void wait_for_event(cudaStream_t stream, cudaEvent_t event);

cudaError_t synchronize_stream(Lock &lock, cudaStream_t stream);
cudaError_t synchronize_event(Lock &lock, cudaEvent_t event);
cudaError_t synchronize_device(Lock &lock);
void wait_while_held(Lock &lock);

/* fibers.cc; on the GPU's thread, with the machine unlocked */

constexpr unsigned MAX_BLOCK_THREADS = 1024;
void run_grid(unsigned blocks, unsigned threads, const std::function<void()> &kernel);

} // namespace emulator

#endif
