/* The files of runs: direct I/O at any offset and length, over a bounded set of descriptors.
 * Functions that return an int give 0 or an errno value. */
#ifndef EMBC_STORAGE_FILE_H
#define EMBC_STORAGE_FILE_H

#include "protocol/base/error.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct io; /* what the kernel and the file system allow, the open descriptors, and counts */
struct file;
struct file_writer;
struct readahead;
struct ring;
struct storage_stats;
struct transfer;

/* Probes for io_uring, and for direct I/O in `directory`, and logs what it falls back on. */
embc_status io_create(const char *directory, struct io **, embc_error *);
void io_destroy(struct io *);
bool io_has_rings(const struct io *);
void io_report(struct io *, struct storage_stats *);

/* ---- Reading, from any thread ---- */

/* The file must stay at `path` until it is closed, as its descriptor comes and goes. */
int file_open(struct io *, const char *path, struct file **);
void file_close(struct file *);

struct file_read {
    struct file *file;
    uint64_t offset;
    size_t size; /* out too: less at the end of the file */
    char *buffer;
    int error; /* out */
};

enum { MAX_FILE_READS = 128, READ_BOUNCE_BYTES = 320 << 10 };

/* All are in flight together. One that begins where the one before it ends, or about there, shares
 * its trip to the disk. */
void file_read(struct file_read *, unsigned count);

/* ---- Writing, from one thread ---- */

enum { WRITE_CHUNK_BYTES = 1 << 20 };

/* A file is written in the background, over what it had if it exists. It is whole once it is
 * finished, but not durable. */
int writer_open(struct io *, const char *path, struct file_writer **);
int writer_append(struct file_writer *, const char *data, size_t size);
/* The checksum is the XXH3 of the whole file. */
int writer_finish(struct file_writer *, uint64_t *size, uint64_t *checksum);
void writer_close(struct file_writer *);

/* ---- For readahead.c ---- */

enum { IO_PAGE_BYTES = 4096 };

struct ring *io_create_ring(struct io *);
/* Never the same for two files of one process. */
uint64_t file_identity(const struct file *);
uint64_t file_size(const struct file *);
/* Begins a read of whole pages into aligned memory. */
void file_start_read(struct file *, struct ring *, struct transfer *);

#ifdef __cplusplus
}
#endif
#endif
