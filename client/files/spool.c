#include "client/files/spool.h"

#include "client/files/file.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <assert.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK_BYTES (2 * MIB)
#define RESERVED_BLOCKS 32
#define ALIGNMENT (64 * KIB) /* enough for direct I/O with any sector or page */

/* A stream's first block begins with zeros, up to the stream's start. They lie over the end of the
 * stream before it, which no full block of that one reaches, and which is written later. */
static uint64_t block_offset(const struct spool_stream *stream, uint64_t number) {
    return stream->start / ALIGNMENT * ALIGNMENT + number * stream->block_bytes;
}

static char *block_memory(const struct spool_stream *stream, uint64_t number) {
    return stream->blocks + number % STREAM_BLOCKS * stream->block_bytes;
}

void spool_open(struct spool *spool, int file) {
    *spool = (struct spool){
        .file = file, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

embc_status spool_add_stream(struct spool *spool, uint64_t start, uint64_t most_bytes,
                             embc_error *error) {
    assert(spool->stream_count < SPOOL_STREAMS);
    size_t block_bytes = min_u64(BLOCK_BYTES, round_up(most_bytes, ALIGNMENT) + ALIGNMENT);
    char *blocks = memory_map(STREAM_BLOCKS * block_bytes);
    if (!blocks)
        return FAIL_NO_MEMORY(error, "rows");
    spool->streams[spool->stream_count++] = (struct spool_stream){.start = start,
                                                                  .end = start,
                                                                  .limit = start + most_bytes,
                                                                  .blocks = blocks,
                                                                  .block_bytes = block_bytes};
    return EMBC_OK;
}

/* The one with the most blocks waiting, or NULL. */
static struct spool_stream *fullest_stream(struct spool *spool) {
    struct spool_stream *fullest = NULL;
    for (size_t i = 0, most = 0; i < spool->stream_count; i++) {
        struct spool_stream *stream = &spool->streams[i];
        if (stream->filled - stream->written > most)
            fullest = stream, most = stream->filled - stream->written;
    }
    return fullest;
}

static embc_status write_block(int file, const struct spool_stream *stream, uint64_t number,
                               embc_error *error) {
    uint64_t offset = block_offset(stream, number);
    const char *block = block_memory(stream, number);
    if (number % RESERVED_BLOCKS == 0) /* a write is faster if it need not find room too */
        fallocate(file, 0, (off_t)offset,
                  (off_t)min_u64(RESERVED_BLOCKS * BLOCK_BYTES, stream->limit - offset));
    if (file_write(file, block, stream->block_bytes, offset, NULL)) {
        /* Direct I/O calls a write that a limit cuts short invalid. This way tells the cause. */
        fcntl(file, F_SETFL, fcntl(file, F_GETFL) & ~O_DIRECT);
        TRY(file_write(file, block, stream->block_bytes, offset, error));
    }
    /* Without direct I/O, this starts the writing. */
    sync_file_range(file, (off_t)offset, (off_t)stream->block_bytes, SYNC_FILE_RANGE_WRITE);
    return EMBC_OK;
}

static void *write_blocks(void *context) {
    struct spool *spool = context;
    embc_error error = {0};
    int flags = fcntl(spool->file, F_GETFL);
    fcntl(spool->file, F_SETFL, flags | O_DIRECT);
    pthread_mutex_lock(&spool->lock);
    for (struct spool_stream *stream;
         !error.status && ((stream = fullest_stream(spool)) || !spool->draining);) {
        if (!stream) {
            pthread_cond_wait(&spool->changed, &spool->lock);
            continue;
        }
        pthread_mutex_unlock(&spool->lock);
        write_block(spool->file, stream, stream->written, &error);
        pthread_mutex_lock(&spool->lock);
        stream->written++;
        spool->failure = error;
        pthread_cond_broadcast(&spool->changed);
    }
    pthread_mutex_unlock(&spool->lock);
    fcntl(spool->file, F_SETFL, flags);
    return NULL;
}

/* The thread takes none of the program's signals. */
static embc_status start_thread(struct spool *spool, embc_error *error) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    spool->running = pthread_create(&spool->thread, NULL, write_blocks, spool) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return spool->running ? EMBC_OK : FAIL_NO_MEMORY(error, "a thread");
}

static embc_status outcome(const struct spool *spool, embc_error *error) {
    const embc_error *failure = &spool->failure;
    return failure->status ? FAIL(error, failure->status, "%s", failure->message) : EMBC_OK;
}

/* Hands a full block over, and waits until the stream has a free one. */
static embc_status hand_over(struct spool *spool, struct spool_stream *stream, embc_error *error) {
    if (!spool->running)
        TRY(start_thread(spool, error));
    pthread_mutex_lock(&spool->lock);
    stream->filled++;
    pthread_cond_broadcast(&spool->changed);
    while (stream->filled - stream->written == STREAM_BLOCKS && !spool->failure.status)
        pthread_cond_wait(&spool->changed, &spool->lock);
    embc_status status = outcome(spool, error);
    pthread_mutex_unlock(&spool->lock);
    return status;
}

embc_status spool_append(struct spool *spool, size_t number, const void *bytes, size_t size,
                         embc_error *error) {
    struct spool_stream *stream = &spool->streams[number];
    for (size_t done = 0, part; done < size; done += part) {
        size_t used = stream->end - block_offset(stream, stream->filled);
        part = min_u64(size - done, stream->block_bytes - used);
        memcpy(block_memory(stream, stream->filled) + used, (const char *)bytes + done, part);
        stream->end += part;
        if (used + part == stream->block_bytes)
            TRY(hand_over(spool, stream, error));
    }
    return EMBC_OK;
}

embc_status spool_drain(struct spool *spool, embc_error *error) {
    if (spool->running) {
        pthread_mutex_lock(&spool->lock);
        spool->draining = true;
        pthread_cond_broadcast(&spool->changed);
        pthread_mutex_unlock(&spool->lock);
        pthread_join(spool->thread, NULL);
        spool->running = false;
    }
    return outcome(spool, error);
}

embc_status spool_place(struct spool *spool, size_t number, uint64_t start, embc_error *error) {
    const struct spool_stream *stream = &spool->streams[number];
    uint64_t last = block_offset(stream, stream->filled), unwritten = max_u64(last, stream->start);
    uint64_t shift = stream->start - start;
    char *spare = block_memory(stream, stream->filled + 1);
    for (uint64_t at = stream->start; shift && at < unwritten; at += stream->block_bytes) {
        size_t size = min_u64(stream->block_bytes, unwritten - at);
        TRY(file_read(spool->file, spare, size, at, error));
        TRY(file_write(spool->file, spare, size, at - shift, error));
    }
    return file_write(spool->file, block_memory(stream, stream->filled) + (unwritten - last),
                      stream->end - unwritten, unwritten - shift, error);
}

void spool_close(struct spool *spool) {
    spool_drain(spool, NULL);
    for (size_t i = 0; i < spool->stream_count; i++)
        memory_unmap(spool->streams[i].blocks, STREAM_BLOCKS * spool->streams[i].block_bytes);
    pthread_cond_destroy(&spool->changed);
    pthread_mutex_destroy(&spool->lock);
}
