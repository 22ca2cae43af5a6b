/* Reads at any offset and of any size. Direct I/O takes only whole sectors, so the reads go through
 * an aligned bounce buffer on the caller's stack. Any thread may call. */
#ifndef EMBC_STORAGE_IO_FILE_READ_H
#define EMBC_STORAGE_IO_FILE_READ_H

#include "storage/io/file.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { MAX_FILE_READS = 128 };

struct io_transfer;

struct file_read {
    struct file *file;
    uint64_t offset;
    size_t size; /* in and out: it is lowered if the file ends first */
    char *buffer;
    int error; /* out: 0 or an errno value */
};

/* Does up to MAX_FILE_READS reads, with all in flight together, and waits for them. Neighbours in
 * the array that touch the same or adjacent sectors are coalesced into one disk read. */
void file_read(struct file_read *, unsigned count);

/* Starts a read of whole pages straight into aligned memory. Finish it with ring_wait(). */
void file_start_read(struct file *, struct io_ring *, struct io_transfer *);

#ifdef __cplusplus
}
#endif
#endif
