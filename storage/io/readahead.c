#include "storage/io/readahead.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/io/ring.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    MIN_CHUNK_BYTES = 64 << 10,
    MAX_CHUNK_BYTES = 1 << 20,
    MOST_BYTES_EACH = 32 << 20, /* of the budget, that one readahead aims to stay under */
};

/* The double buffer of one file. */
struct readahead_stream {
    uint64_t identity;   /* of the file; 0 while the stream is free */
    uint64_t last_use;   /* by the readahead's clock */
    uint64_t miss_end;   /* where the last read ended, if the chunks did not hold it; else 0 */
    uint64_t served_end; /* where the last read that they did hold ended */
    char *memory;
    uint32_t chunk_bytes;
    unsigned front; /* which chunk is being used; the other follows it in the file */
    struct io_transfer chunks[2];
};

struct readahead {
    struct io_ring *ring;
    struct progress_hook progress;
    uint64_t unreported_bytes;
    uint64_t clock; /* counts reads */
    unsigned count;
    struct readahead_stream streams[];
};

static _Atomic uint64_t held_bytes; /* by the chunks of all readaheads */
static _Thread_local struct readahead *in_use;

struct readahead *readahead_create(struct io *io, unsigned files, struct progress_hook progress) {
    unsigned count = files + 1;
    struct readahead *ahead =
        memory_new(1, sizeof *ahead + count * sizeof(struct readahead_stream));
    if (!ahead)
        return NULL;
    ahead->ring = io_create_ring(io);
    ahead->progress = progress;
    ahead->count = count;
    return ahead;
}

static void free_stream(struct readahead *ahead, struct readahead_stream *stream) {
    ring_wait(ahead->ring, stream->chunks, 2);
    if (stream->memory) {
        memory_unmap(stream->memory, 2 * stream->chunk_bytes);
        held_bytes -= 2 * stream->chunk_bytes;
    }
    *stream = (struct readahead_stream){0};
}

void readahead_destroy(struct readahead *ahead) {
    if (!ahead)
        return;
    for (unsigned i = 0; i < ahead->count; i++)
        free_stream(ahead, &ahead->streams[i]);
    ring_destroy(ahead->ring);
    free(ahead);
}

void readahead_use(struct readahead *ahead) {
    in_use = ahead;
}

/* Takes smaller chunks as the budget runs low, so that many views can share it. */
static uint32_t chunk_bytes_for(const struct readahead *ahead, const struct file *file) {
    uint64_t left = READAHEAD_BUDGET_BYTES - min_u64(held_bytes, READAHEAD_BUDGET_BYTES);
    uint64_t wanted = min_u64(min_u64(file_size(file) / 8, MAX_CHUNK_BYTES),
                              min_u64(left, MOST_BYTES_EACH) / 2 / max_u64(ahead->count, 1));
    return (uint32_t)max_u64(wanted / MIN_CHUNK_BYTES, 1) * MIN_CHUNK_BYTES;
}

/* A file that has no stream takes over the least recently used one, and its memory if that suits.
 */
static struct readahead_stream *stream_of(struct readahead *ahead, const struct file *file) {
    uint64_t identity = file_identity(file);
    struct readahead_stream *oldest = ahead->streams;
    for (struct readahead_stream *stream = oldest; stream < ahead->streams + ahead->count;
         stream++) {
        if (stream->identity == identity)
            return stream;
        if (stream->last_use < oldest->last_use)
            oldest = stream;
    }
    if (oldest->chunk_bytes != chunk_bytes_for(ahead, file))
        free_stream(ahead, oldest);
    ring_wait(ahead->ring, oldest->chunks, 2);
    *oldest = (struct readahead_stream){
        .identity = identity, .memory = oldest->memory, .chunk_bytes = oldest->chunk_bytes};
    return oldest;
}

static bool allocate_chunks(struct readahead *ahead, struct readahead_stream *stream,
                            const struct file *file) {
    uint32_t chunk = chunk_bytes_for(ahead, file);
    if (atomic_fetch_add(&held_bytes, 2 * chunk) + 2 * chunk <= READAHEAD_BUDGET_BYTES)
        stream->memory = memory_map(2 * chunk);
    if (stream->memory)
        stream->chunk_bytes = chunk;
    else
        held_bytes -= 2 * chunk;
    return stream->memory != NULL;
}

static void fetch(struct readahead *ahead, struct readahead_stream *stream, struct file *file,
                  unsigned which, uint64_t offset) {
    struct io_transfer *chunk = &stream->chunks[which];
    ring_wait(ahead->ring, chunk, 1);
    *chunk = (struct io_transfer){.buffer = stream->memory + which * stream->chunk_bytes,
                                  .size = stream->chunk_bytes,
                                  .offset = offset};
    if (offset < file_size(file))
        file_start_read(file, ahead->ring, chunk);
}

/* Copies the read from the chunks. Returns false if they do not hold all of it, as after an error.
 * Only a read that follows the last one refills the chunk that it leaves behind: after a piece of
 * the index that lies a little ahead, RocksDB comes back. */
static bool serve(struct readahead *ahead, struct readahead_stream *stream, struct file *file,
                  struct file_read *read) {
    uint64_t offset = read->offset, end = offset + read->size;
    uint64_t start = stream->chunks[stream->front].offset, size = stream->chunk_bytes;
    if (!stream->chunks[0].size || offset < start || end > start + 2 * size)
        return false;
    while (offset < end) {
        struct io_transfer *chunk = &stream->chunks[stream->front ^ (offset >= start + size)];
        if (chunk->pending)
            ring_wait(ahead->ring, chunk, 1);
        uint64_t skip = offset - chunk->offset;
        if (chunk->result <= (int64_t)skip)
            return false;
        uint64_t part = min_u64(end - offset, (uint64_t)chunk->result - skip);
        memcpy(read->buffer + (offset - read->offset), (char *)chunk->buffer + skip, part);
        offset += part;
    }
    if (end >= start + size && read->offset == stream->served_end) {
        fetch(ahead, stream, file, stream->front, start + 2 * size);
        stream->front ^= 1;
    }
    stream->served_end = end;
    stream->miss_end = 0;
    read->error = 0;
    return true;
}

void readahead_read(struct file_read *read) {
    struct file *file = read->file;
    struct readahead *ahead = in_use;
    if (!ahead) {
        file_read(read, 1);
        return;
    }
    ahead->unreported_bytes += read->size;
    if (ahead->unreported_bytes >= MAX_CHUNK_BYTES) {
        ahead->progress.report(ahead->progress.context, ahead->unreported_bytes);
        ahead->unreported_bytes = 0;
    }
    struct readahead_stream *stream = stream_of(ahead, file);
    stream->last_use = ++ahead->clock;
    if (serve(ahead, stream, file, read))
        return;
    /* Between data blocks, RocksDB reads pieces of its index from the end of the file, so one miss
     * says nothing. The chunks move only for a miss at the file's start, or where the last ended.
     */
    bool moved = !read->offset || stream->miss_end == read->offset;
    stream->miss_end = read->offset + read->size;
    if (moved && (stream->memory || allocate_chunks(ahead, stream, file))) {
        uint64_t start = read->offset / IO_PAGE_BYTES * IO_PAGE_BYTES;
        stream->front = 0;
        fetch(ahead, stream, file, 0, start);
        fetch(ahead, stream, file, 1, start + stream->chunk_bytes);
        if (serve(ahead, stream, file, read))
            return;
    }
    file_read(read, 1);
}
