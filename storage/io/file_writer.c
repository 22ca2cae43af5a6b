#include "storage/io/file_writer.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/io/ring.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

/* The drive's cache is flushed each time that all writers together have written this much. Some
 * drives serve no reads during a flush, so one long flush at a commit would stop training. */
enum { FLUSH_BYTES = 32 << 20 };

struct file_writer {
    struct io *io;
    struct file *file;
    int descriptor; /* acquired for as long as the writer is open, or negative */
    struct io_ring *ring;
    char *buffer;                 /* two chunks */
    struct io_transfer in_flight; /* its size is 0 while there is none */
    uint64_t size;                /* appended so far */
    int error;                    /* the first */
    XXH3_state_t *hash;
};

int file_writer_open(struct io *io, const char *path, struct file_writer **out) {
    struct file_writer *writer = memory_new(1, sizeof *writer);
    if (!writer)
        return ENOMEM;
    writer->io = io;
    writer->descriptor = -1;
    writer->hash = XXH3_createState();
    int number = writer->hash ? file_open_for_writing(io, path, &writer->file) : ENOMEM;
    if (!number) {
        XXH3_64bits_reset(writer->hash);
        writer->ring = io_thread_ring(io);
        writer->buffer = io_take_write_buffer(io);
        writer->descriptor = file_acquire(writer->file);
        number = !writer->buffer ? ENOMEM : writer->descriptor < 0 ? -writer->descriptor : 0;
    }
    if (number)
        file_writer_close(writer);
    else
        *out = writer;
    return number;
}

/* Waits for the write in flight. After a short write it writes the rest, which either works or
 * fails with the cause. */
static int end_write(struct file_writer *writer) {
    struct io_transfer *write = &writer->in_flight;
    while (write->size) {
        ring_wait(writer->ring, write, 1);
        int moved = write->result;
        if (moved <= 0 && !writer->error)
            writer->error = moved ? -moved : ENOSPC;
        write->size = moved > 0 ? write->size - (uint32_t)moved : 0;
        if (write->size) {
            write->buffer = (char *)write->buffer + moved;
            write->offset += (uint64_t)moved;
            ring_start(writer->ring, write, 1);
        }
    }
    return writer->error;
}

/* Where the byte at this offset of the file is buffered. */
static char *buffer_at(const struct file_writer *writer, uint64_t offset) {
    return writer->buffer + offset % WRITE_BUFFER_BYTES;
}

static void write_chunk(struct file_writer *writer, uint64_t offset, uint32_t size) {
    char *chunk = buffer_at(writer, offset);
    uint32_t padded = (uint32_t)round_up(size, IO_PAGE_BYTES);
    memset(chunk + size, 0, padded - size);
    XXH3_64bits_update(writer->hash, chunk, size);
    if (end_write(writer) != 0)
        return;
    writer->in_flight = (struct io_transfer){.descriptor = writer->descriptor,
                                             .write = true,
                                             .buffer = chunk,
                                             .size = padded,
                                             .offset = offset};
    ring_start(writer->ring, &writer->in_flight, 1);
    uint64_t before = io_count_write(writer->io, writer->ring, padded);
    if (before / FLUSH_BYTES != (before + padded) / FLUSH_BYTES &&
        fdatasync(writer->descriptor) != 0)
        writer->error = errno;
}

int file_writer_append(struct file_writer *writer, const char *data, size_t size) {
    while (size && !writer->error) {
        size_t part = min_u64(size, WRITE_CHUNK_BYTES - writer->size % WRITE_CHUNK_BYTES);
        memcpy(buffer_at(writer, writer->size), data, part);
        writer->size += part;
        data += part;
        size -= part;
        if (writer->size % WRITE_CHUNK_BYTES == 0)
            write_chunk(writer, writer->size - WRITE_CHUNK_BYTES, WRITE_CHUNK_BYTES);
    }
    return writer->error;
}

int file_writer_finish(struct file_writer *writer, uint64_t *size, uint64_t *checksum) {
    uint32_t tail = writer->size % WRITE_CHUNK_BYTES;
    if (tail)
        write_chunk(writer, writer->size - tail, tail);
    if (end_write(writer) != 0)
        return writer->error;
    *size = writer->size;
    *checksum = XXH3_64bits_digest(writer->hash);
    /* Without direct I/O, a failed write is reported only by a later sync, and only once. So the
     * file is synced now, while the caller still has the data and can write it again. */
    if (ftruncate(writer->descriptor, (off_t)writer->size) != 0 ||
        (!io_is_direct(writer->io) && fdatasync(writer->descriptor) != 0))
        writer->error = errno;
    return writer->error;
}

void file_writer_close(struct file_writer *writer) {
    ring_wait(writer->ring, &writer->in_flight, 1);
    if (writer->buffer)
        io_return_write_buffer(writer->io, writer->buffer);
    if (writer->descriptor >= 0)
        file_release(writer->file);
    file_close(writer->file);
    XXH3_freeState(writer->hash);
    free(writer);
}
