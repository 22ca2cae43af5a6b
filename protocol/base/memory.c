#include "protocol/base/memory.h"

#include "protocol/base/fault.h"
#include "protocol/base/util.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *memory_new(size_t count, size_t size) {
    return fault_strikes(FAULT_ALLOC) ? NULL : calloc(count ? count : 1, size ? size : 1);
}

void *memory_resize(void *block, size_t count, size_t size) {
    return fault_strikes(FAULT_ALLOC) ? NULL : reallocarray(block, count ? count : 1, size);
}

static size_t whole_pages(size_t bytes) {
    return round_up(bytes ? bytes : 1, (size_t)sysconf(_SC_PAGESIZE));
}

void *memory_map(size_t bytes) {
    if (fault_strikes(FAULT_ALLOC))
        return NULL;
    bytes = whole_pages(bytes);
    size_t slack = bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;
    char *raw =
        mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (raw == MAP_FAILED)
        return NULL;
    if (!slack)
        return raw;
    size_t lead = round_up((uintptr_t)raw, HUGE_PAGE_BYTES) - (uintptr_t)raw;
    if (lead)
        munmap(raw, lead);
    munmap(raw + lead + bytes, slack - lead);
    madvise(raw + lead, bytes, MADV_HUGEPAGE);
    return raw + lead;
}

void memory_unmap(void *block, size_t bytes) {
    if (block)
        munmap(block, whole_pages(bytes));
}

void *memory_remap(void *block, size_t old_bytes, size_t new_bytes) {
    old_bytes = whole_pages(old_bytes);
    new_bytes = whole_pages(new_bytes);
    if (block && new_bytes <= old_bytes) {
        if (new_bytes < old_bytes)
            munmap((char *)block + new_bytes, old_bytes - new_bytes);
        return block;
    }
    /* Moving onto a mapping of our own keeps the alignment that huge pages need. */
    void *target = memory_map(new_bytes);
    if (!block || !target)
        return target;
    if (mremap(block, old_bytes, new_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, target) == MAP_FAILED) {
        munmap(target, new_bytes);
        return NULL;
    }
    if (new_bytes >= HUGE_PAGE_BYTES)
        madvise(target, new_bytes, MADV_HUGEPAGE);
    return target;
}
