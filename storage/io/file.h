/* An open file for direct I/O, whose descriptor comes from the descriptor cache. file_read.h reads
 * such files, and file_writer.h writes them. Any thread may call. */
#ifndef EMBC_STORAGE_IO_FILE_H
#define EMBC_STORAGE_IO_FILE_H

#include "storage/io/io.h"

#ifdef __cplusplus
extern "C" {
#endif

struct file;

/* These two return 0 or an errno value. The file must stay at `path` until it is closed, because
 * its descriptor may be closed and opened again meanwhile. The second creates a missing file, and
 * does not truncate one that exists. */
int file_open(struct io *, const char *path, struct file **);
int file_open_for_writing(struct io *, const char *path, struct file **);
void file_close(struct file *);

struct io *file_io(const struct file *);
/* A number from 1 that no other file of this process ever has. */
uint64_t file_identity(const struct file *);
/* The size that it had when it was opened. */
uint64_t file_size(const struct file *);

/* Returns a descriptor that stays open until file_release(), or minus an errno value. */
int file_acquire(struct file *);
void file_release(struct file *);

#ifdef __cplusplus
}
#endif
#endif
