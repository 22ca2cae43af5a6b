/* The emulator's memory. A device address is a host address whose pages are closed to everybody
 * while the GPU's thread is idle. A handle of the virtual memory API is a memfd, so that its
 * descriptor can be passed to another process. */
#include "tests/emulator/machine.h"

#include "protocol/base/util.h"

#include <cstring>
#include <fcntl.h>
#include <map>
#include <memory>
#include <sanitizer/asan_interface.h>
#include <string>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace emulator {
namespace {

constexpr size_t PAGE = 4096;
constexpr int SEALS = F_SEAL_GROW | F_SEAL_SHRINK;
constexpr const char *SHARED_NAME = "emulated-gpu-shared-"; /* and the GPU's number */

/* Counts against the GPU's memory for as long as a handle or a mapping holds it. */
struct Charge {
    size_t bytes;
    int gpu;
    explicit Charge(size_t size, int owner = 0) : bytes(size), gpu(owner) {
        counters.device_bytes += bytes;
        if (counters.device_bytes > setting("EMBCACHE_EMULATE_GPU_MOST", UINT64_MAX))
            violation("the process has %ju bytes on the GPU", (uintmax_t)counters.device_bytes);
    }
    ~Charge() {
        counters.device_bytes -= bytes;
    }
};

struct Region {
    Memory kind;
    size_t bytes;
    bool granted;
    std::shared_ptr<Charge> charge;
};

struct Handle {
    int descriptor;
    bool exportable;
    std::shared_ptr<Charge> charge;
};

/* Never destroyed, because the GPU's thread outlives main(). */
auto &regions = *new std::map<uintptr_t, Region>;
auto &reservations = *new std::map<uintptr_t, size_t>;
auto &handles = *new std::map<uint64_t, Handle>;
uint64_t last_handle;
bool is_open;

cudaError_t recounted() {
    counters.regions = regions.size() + reservations.size() + handles.size();
    return cudaSuccess;
}

bool fits(size_t bytes) {
    return bytes <= device_total_bytes() && counters.device_bytes <= device_total_bytes() - bytes;
}

void protect(uintptr_t address, const Region &region) {
    if (region.kind == Memory::device || region.kind == Memory::mapped)
        mprotect((void *)address, round_up(region.bytes, PAGE),
                 is_open && region.granted ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void *map_nothing(uintptr_t address, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    return mmap((void *)address, bytes, PROT_NONE, flags, -1, 0);
}

/* New memory is not zeroed. Only its start is spoilt, so that a large cache costs no RAM. */
void spoil(void *address, size_t bytes) {
    memset(address, 0xff, min_u64(bytes, 256 * KIB));
}

std::map<uintptr_t, Region>::iterator region_at(uintptr_t address) {
    auto found = regions.upper_bound(address);
    if (found == regions.begin())
        return regions.end();
    --found;
    return address - found->first < found->second.bytes ? found : regions.end();
}

bool overlaps_region(uintptr_t address, size_t bytes) {
    auto next = regions.lower_bound(address);
    return region_at(address) != regions.end() ||
           (next != regions.end() && next->first - address < bytes);
}

bool is_whole_mappings(uintptr_t address, size_t bytes) {
    uintptr_t end = address + bytes;
    while (address < end) {
        auto found = regions.find(address);
        if (found == regions.end() || found->second.kind != Memory::mapped)
            return false;
        address += found->second.bytes;
    }
    return bytes > 0 && address == end;
}

Handle &handle_of(uint64_t handle) {
    auto found = handles.find(handle);
    if (found == handles.end())
        violation("a memory handle is used that was released or never made");
    return found->second;
}

} // namespace

cudaError_t allocate(Memory kind, size_t bytes, void **address) {
    if (kind == Memory::device && !fits(bytes))
        return cudaErrorMemoryAllocation;
    if (kind == Memory::pinned && bytes > setting("EMBCACHE_EMULATE_GPU_PINS", UINT64_MAX))
        return cudaErrorMemoryAllocation;
    size_t rounded = round_up(bytes, PAGE);
    char *start = (char *)map_nothing(0, rounded + PAGE); /* the last page stays closed */
    if (start == MAP_FAILED)
        return cudaErrorMemoryAllocation;
    mprotect(start, rounded, PROT_READ | PROT_WRITE);
    spoil(start, bytes);
    ASAN_POISON_MEMORY_REGION(start + bytes, rounded - bytes);
    Region region = {kind, bytes, true,
                     std::make_shared<Charge>(kind == Memory::device ? bytes : 0)};
    protect((uintptr_t)start, region);
    regions[(uintptr_t)start] = region;
    counters.allocations++;
    *address = start;
    return recounted();
}

cudaError_t register_host(void *address, size_t bytes) {
    if (overlaps_region((uintptr_t)address, bytes))
        return cudaErrorHostMemoryAlreadyRegistered;
    if (bytes > setting("EMBCACHE_EMULATE_GPU_REGISTERS", UINT64_MAX))
        return cudaErrorMemoryAllocation;
    regions[(uintptr_t)address] = {Memory::registered, bytes, true, nullptr};
    counters.allocations++;
    return recounted();
}

cudaError_t release(Memory kind, void *address) {
    auto found = regions.find((uintptr_t)address);
    if (found == regions.end() || found->second.kind != kind)
        return kind == Memory::registered ? cudaErrorHostMemoryNotRegistered
                                          : cudaErrorInvalidValue;
    size_t rounded = round_up(found->second.bytes, PAGE);
    if (kind == Memory::registered) {
        if (msync((void *)(found->first / PAGE * PAGE), rounded, MS_ASYNC) != 0)
            violation("host memory was unmapped while it was registered");
    } else {
        ASAN_UNPOISON_MEMORY_REGION(address, rounded);
        munmap(address, rounded + PAGE);
    }
    regions.erase(found);
    counters.device_syncs++; /* it may hide one, and so may not be relied on to */
    return recounted();
}

Memory memory_at(const void *address) {
    auto found = region_at((uintptr_t)address);
    return found == regions.end() ? Memory::pageable : found->second.kind;
}

bool device_reaches(const void *address, size_t bytes) {
    for (uintptr_t at = (uintptr_t)address, end = at + bytes;;) {
        auto found = region_at(at);
        if (found == regions.end() || !found->second.granted)
            return false;
        at = found->first + found->second.bytes;
        if (at >= end)
            return true;
        if (found->second.kind != Memory::mapped) /* only mappings join into one range */
            return false;
    }
}

void open_device_memory(bool open) {
    if (open == is_open)
        return;
    is_open = open;
    for (const auto &[address, region] : regions)
        protect(address, region);
}

cudaError_t reserve_addresses(size_t bytes, size_t alignment, uintptr_t *address) {
    if (!bytes || bytes % PAGE || (alignment & (alignment - 1)))
        return cudaErrorInvalidValue;
    alignment = max_u64(alignment, GRANULARITY);
    char *start = (char *)map_nothing(0, bytes + alignment);
    if (start == MAP_FAILED)
        return cudaErrorMemoryAllocation;
    *address = round_up((uintptr_t)start, alignment);
    size_t before = *address - (uintptr_t)start;
    if (before)
        munmap(start, before);
    munmap(start + before + bytes, alignment - before);
    reservations[*address] = bytes;
    return recounted();
}

cudaError_t free_addresses(uintptr_t address, size_t bytes) {
    auto found = reservations.find(address);
    if (found == reservations.end() || found->second != bytes || overlaps_region(address, bytes))
        return cudaErrorInvalidValue;
    munmap((void *)address, bytes);
    reservations.erase(found);
    return recounted();
}

cudaError_t create_handle(int gpu, size_t bytes, bool exportable, uint64_t *handle) {
    if (!bytes || bytes % GRANULARITY)
        return cudaErrorInvalidValue;
    if (!fits(bytes))
        return cudaErrorMemoryAllocation;
    std::string name = (exportable ? SHARED_NAME : "emulated-gpu-") + std::to_string(gpu);
    int descriptor = memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0)
        return cudaErrorMemoryAllocation;
    std::vector<char> junk(256 * KIB);
    spoil(junk.data(), junk.size());
    if (write(descriptor, junk.data(), junk.size()) < 0 ||
        ftruncate(descriptor, (off_t)bytes) != 0 || fcntl(descriptor, F_ADD_SEALS, SEALS) != 0) {
        close(descriptor);
        return cudaErrorMemoryAllocation;
    }
    *handle = ++last_handle;
    handles[*handle] = {descriptor, exportable, std::make_shared<Charge>(bytes, gpu)};
    counters.allocations++;
    return recounted();
}

cudaError_t export_handle(uint64_t handle, int *descriptor) {
    if (!handle_of(handle).exportable)
        return cudaErrorInvalidValue;
    *descriptor = fcntl(handle_of(handle).descriptor, F_DUPFD_CLOEXEC, 0);
    return *descriptor < 0 ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t import_handle(int descriptor, uint64_t *handle) {
    struct stat status;
    char name[64] = "";
    std::string link = "/proc/self/fd/" + std::to_string(descriptor);
    if (readlink(link.c_str(), name, sizeof name - 1) < 0 || !strstr(name, SHARED_NAME) ||
        fstat(descriptor, &status) != 0)
        return cudaErrorInvalidValue;
    int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return cudaErrorMemoryAllocation;
    int gpu = atoi(strstr(name, SHARED_NAME) + strlen(SHARED_NAME));
    *handle = ++last_handle;
    handles[*handle] = {copy, false, std::make_shared<Charge>(status.st_size, gpu)};
    return recounted();
}

void release_handle(uint64_t handle) {
    close(handle_of(handle).descriptor);
    handles.erase(handle);
    recounted();
}

cudaError_t map_handle(uintptr_t address, size_t bytes, uint64_t handle) {
    const Handle &source = handle_of(handle);
    auto reservation = reservations.upper_bound(address);
    if (reservation == reservations.begin())
        return cudaErrorInvalidValue;
    --reservation;
    /* Stricter than the manual, which lets a mapping be shorter than its memory. */
    if (address % GRANULARITY || bytes != source.charge->bytes ||
        address + bytes > reservation->first + reservation->second ||
        overlaps_region(address, bytes))
        return cudaErrorInvalidValue;
    if (mmap((void *)address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, source.descriptor, 0) ==
        MAP_FAILED)
        return cudaErrorMemoryAllocation;
    regions[address] = {Memory::mapped, bytes, false, source.charge};
    return recounted();
}

/* The GPUs have no access to each other's memory. */
cudaError_t grant_access(int gpu, uintptr_t address, size_t bytes) {
    if (!is_whole_mappings(address, bytes))
        return cudaErrorInvalidValue;
    for (auto at = regions.find(address); at != regions.lower_bound(address + bytes); ++at) {
        if (at->second.charge->gpu != gpu)
            return cudaErrorInvalidDevice;
        at->second.granted = true;
        protect(at->first, at->second);
    }
    return cudaSuccess;
}

cudaError_t unmap_addresses(uintptr_t address, size_t bytes) {
    if (!is_whole_mappings(address, bytes))
        return cudaErrorInvalidValue;
    regions.erase(regions.find(address), regions.lower_bound(address + bytes));
    map_nothing(address, bytes);
    return recounted();
}

} // namespace emulator
