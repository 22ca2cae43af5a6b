/* What the SST files of all models share: whether io_uring and direct I/O work here, the open
 * descriptors, the write buffers, and the counts of what was read and written. Any thread may call.
 */
#ifndef EMBC_STORAGE_IO_IO_H
#define EMBC_STORAGE_IO_IO_H

#include "protocol/base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    IO_PAGE_BYTES = 4096,        /* an alignment that direct I/O always accepts */
    WRITE_CHUNK_BYTES = 1 << 20, /* the size of one write */
    WRITE_BUFFER_BYTES = 2 * WRITE_CHUNK_BYTES,
};

struct io;
struct io_ring;
struct descriptor_cache;

/* Probes for io_uring, and for direct I/O in `directory`, and logs each fallback. */
embc_status io_create(const char *directory, struct io **, embc_error *);
/* Every file must be closed. */
void io_destroy(struct io *);

bool io_has_rings(const struct io *);
bool io_is_direct(const struct io *);
/* What the offset and size of a read must be multiples of; 1 without direct I/O. */
uint32_t io_sector_bytes(const struct io *);

/* These two return NULL where io_uring is not available. The second gives a ring that may change
 * threads, and that the caller destroys. */
struct io_ring *io_thread_ring(struct io *);
struct io_ring *io_create_ring(struct io *);

struct descriptor_cache *io_descriptors(struct io *);

/* WRITE_BUFFER_BYTES of aligned memory, or NULL when out of memory. */
char *io_take_write_buffer(struct io *);
void io_return_write_buffer(struct io *, char *buffer);

struct io_counts {
    uint64_t read_bytes, written_bytes;
    uint64_t ring_reads, ring_writes; /* operations that went through io_uring */
};

struct io_counts io_counts(const struct io *);
/* `ring` is the one that was used, or NULL. */
void io_count_reads(struct io *, const struct io_ring *ring, unsigned count, uint64_t bytes);
/* Returns the bytes that were written before this write, to all files. */
uint64_t io_count_write(struct io *, const struct io_ring *ring, uint64_t bytes);

#ifdef __cplusplus
}
#endif
#endif
