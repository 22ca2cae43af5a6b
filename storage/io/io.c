#include "storage/io/io.h"

#include "protocol/base/log.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/io/descriptor_cache.h"
#include "storage/io/disk.h"
#include "storage/io/ring.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct io {
    bool uring, direct;
    uint32_t sector_bytes;
    _Atomic uint64_t read_bytes, written_bytes, ring_reads, ring_writes;
    struct descriptor_cache descriptors;

    /* Write buffers are pooled: faulting in fresh pages costs more than writing a small file. */
    pthread_mutex_t pool_lock;
    char *pool[8];
    unsigned pool_count;
};

static bool first_page_is_cached(int descriptor) {
    unsigned char resident = 0;
    void *page = mmap(NULL, IO_PAGE_BYTES, PROT_READ, MAP_SHARED, descriptor, 0);
    if (page == MAP_FAILED)
        return false;
    mincore(page, IO_PAGE_BYTES, &resident);
    munmap(page, IO_PAGE_BYTES);
    return resident & 1;
}

/* The smallest read that direct I/O takes in the directory, or 0 where it is refused. Some file
 * systems accept O_DIRECT and use the page cache all the same: ext4 with data=journal always, and
 * btrfs for less than a block. That counts as a refusal. */
static uint32_t probe_direct(const char *directory) {
    static _Alignas(IO_PAGE_BYTES) char page[IO_PAGE_BYTES];
    struct path path = path_of("%s/probe", directory);
    int descriptor = open(path.text, O_RDWR | O_CREAT | O_DIRECT | O_CLOEXEC, 0600);
    uint32_t sector = descriptor < 0 && errno == EINVAL ? 0 : IO_PAGE_BYTES;
    if (descriptor >= 0) {
        /* A full disk says nothing about direct I/O, and leaves the size that always works. */
        ssize_t written = pwrite(descriptor, page, sizeof page, 0);
        if (written < 0 ? errno == EINVAL : first_page_is_cached(descriptor))
            sector = 0;
        else if (written > 0 && pread(descriptor, page + 512, 512, 512) == 512 &&
                 !first_page_is_cached(descriptor))
            sector = 512;
        close(descriptor);
    }
    unlink(path.text);
    return sector;
}

embc_status io_create(const char *directory, struct io **out, embc_error *error) {
    struct io *io = memory_new(1, sizeof *io);
    if (!io)
        return FAIL_NO_MEMORY(error, "storage");
    struct io_ring *ring = ring_create(false);
    io->uring = ring != NULL;
    if (!ring)
        log_line(LEVEL_WARNING, "io_uring is not available (%s); falling back to pread and pwrite",
                 strerror(errno));
    ring_destroy(ring);
    uint32_t sector = probe_direct(directory);
    io->direct = sector != 0;
    io->sector_bytes = sector ? sector : 1;
    if (!io->direct)
        log_line(LEVEL_WARNING, "%s refuses direct I/O; falling back to the page cache", directory);
    descriptor_cache_init(&io->descriptors);
    pthread_mutex_init(&io->pool_lock, NULL);
    *out = io;
    return EMBC_OK;
}

void io_destroy(struct io *io) {
    if (!io)
        return;
    while (io->pool_count)
        memory_unmap(io->pool[--io->pool_count], WRITE_BUFFER_BYTES);
    pthread_mutex_destroy(&io->pool_lock);
    descriptor_cache_destroy(&io->descriptors);
    free(io);
}

bool io_has_rings(const struct io *io) {
    return io->uring;
}

bool io_is_direct(const struct io *io) {
    return io->direct;
}

uint32_t io_sector_bytes(const struct io *io) {
    return io->sector_bytes;
}

struct io_ring *io_thread_ring(struct io *io) {
    return io->uring ? ring_of_thread() : NULL;
}

struct io_ring *io_create_ring(struct io *io) {
    return io->uring ? ring_create(true) : NULL;
}

struct descriptor_cache *io_descriptors(struct io *io) {
    return &io->descriptors;
}

char *io_take_write_buffer(struct io *io) {
    pthread_mutex_lock(&io->pool_lock);
    char *buffer = io->pool_count ? io->pool[--io->pool_count] : NULL;
    pthread_mutex_unlock(&io->pool_lock);
    return buffer ? buffer : memory_map(WRITE_BUFFER_BYTES);
}

void io_return_write_buffer(struct io *io, char *buffer) {
    pthread_mutex_lock(&io->pool_lock);
    bool kept = io->pool_count < COUNT_OF(io->pool);
    if (kept)
        io->pool[io->pool_count++] = buffer;
    pthread_mutex_unlock(&io->pool_lock);
    if (!kept)
        memory_unmap(buffer, WRITE_BUFFER_BYTES);
}

struct io_counts io_counts(const struct io *io) {
    return (struct io_counts){io->read_bytes, io->written_bytes, io->ring_reads, io->ring_writes};
}

void io_count_reads(struct io *io, const struct io_ring *ring, unsigned count, uint64_t bytes) {
    atomic_fetch_add_explicit(&io->read_bytes, bytes, memory_order_relaxed);
    if (ring)
        atomic_fetch_add_explicit(&io->ring_reads, count, memory_order_relaxed);
}

uint64_t io_count_write(struct io *io, const struct io_ring *ring, uint64_t bytes) {
    io->ring_writes += ring != NULL;
    return atomic_fetch_add(&io->written_bytes, bytes);
}
