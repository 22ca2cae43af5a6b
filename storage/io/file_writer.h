/* Writes a file front to back, double-buffered: one chunk fills while the other is in flight. A
 * writer uses the ring of the thread that opened it, so all calls must come from that thread.
 * Functions that return an int give 0 or an errno value, and the first error sticks. */
#ifndef EMBC_STORAGE_IO_FILE_WRITER_H
#define EMBC_STORAGE_IO_FILE_WRITER_H

#include "storage/io/file.h"

#include <stddef.h>

struct file_writer;

/* If the file exists, it is overwritten in place. */
int file_writer_open(struct io *, const char *path, struct file_writer **);
int file_writer_append(struct file_writer *, const char *data, size_t size);
/* Writes the rest and truncates the file to its size. The file is then complete, but not durable.
 * The checksum is the XXH3 of the whole file. */
int file_writer_finish(struct file_writer *, uint64_t *size, uint64_t *checksum);
void file_writer_close(struct file_writer *);

#endif
