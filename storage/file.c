#include "storage/file.h"

#include "protocol/base/log.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/disk.h"
#include "storage/ring.h"
#include "storage/storage.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

struct file {
    struct io *io;
    uint64_t identity, size;
    int flags;
    int descriptor; /* or -1; this and the next two are under the lock */
    unsigned users;
    TAILQ_ENTRY(file) idle;
    char path[];
};

struct io {
    bool uring, direct;
    uint32_t sector_bytes; /* what a read is aligned to */
    _Atomic uint64_t read_bytes, written_bytes, ring_reads, ring_writes, files;

    pthread_mutex_t lock;
    TAILQ_HEAD(, file) idle; /* open, with no users; the longest unused first */
    uint64_t open_count, open_limit;

    /* Chunks for writers are kept, since fresh pages cost more than writing a small run. */
    char *spare_chunks[8];
    unsigned spare_count;
};

/* ---- What is allowed here ---- */

/* The smallest read that direct I/O takes in the directory, or 0 where it is refused. */
static uint32_t probe_direct(const char *directory) {
    static _Alignas(IO_PAGE_BYTES) char page[IO_PAGE_BYTES];
    struct path path = path_of("%s/probe", directory);
    int descriptor = open(path.text, O_RDWR | O_CREAT | O_DIRECT | O_CLOEXEC, 0600);
    uint32_t sector = descriptor < 0 && errno == EINVAL ? 0 : IO_PAGE_BYTES;
    if (descriptor >= 0) {
        /* A full disk says nothing about direct I/O, and leaves the size that always works. */
        ssize_t written = pwrite(descriptor, page, sizeof page, 0);
        if (written < 0 && errno == EINVAL)
            sector = 0;
        else if (written > 0 && pread(descriptor, page + 512, 512, 512) == 512)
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
    struct ring *ring = ring_create(false);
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
    struct rlimit limit = {.rlim_cur = 1024};
    getrlimit(RLIMIT_NOFILE, &limit);
    io->open_limit = min_u64(limit.rlim_cur / 4, 16384);
    pthread_mutex_init(&io->lock, NULL);
    TAILQ_INIT(&io->idle);
    *out = io;
    return EMBC_OK;
}

void io_destroy(struct io *io) {
    if (!io)
        return;
    while (io->spare_count)
        memory_unmap(io->spare_chunks[--io->spare_count], 2 * WRITE_CHUNK_BYTES);
    pthread_mutex_destroy(&io->lock);
    free(io);
}

bool io_has_rings(const struct io *io) {
    return io->uring;
}

void io_report(struct io *io, struct storage_stats *stats) {
    stats->disk_read_bytes = io->read_bytes;
    stats->disk_written_bytes = io->written_bytes;
    stats->ring_reads = io->ring_reads;
    stats->ring_writes = io->ring_writes;
    stats->io_uring = io->uring;
    stats->direct_io = io->direct;
}

struct ring *io_create_ring(struct io *io) {
    return io->uring ? ring_create(true) : NULL;
}

static struct ring *own_ring(struct io *io) {
    return io->uring ? ring_of_thread() : NULL;
}

/* ---- Descriptors ---- */

static void close_idle(struct io *io, struct file *file) {
    TAILQ_REMOVE(&io->idle, file, idle);
    close(file->descriptor);
    file->descriptor = -1;
    io->open_count--;
}

/* The file's descriptor, good until release(), or minus an errno value. */
static int acquire(struct file *file) {
    struct io *io = file->io;
    pthread_mutex_lock(&io->lock);
    if (file->descriptor < 0) {
        while (io->open_count >= io->open_limit && !TAILQ_EMPTY(&io->idle))
            close_idle(io, TAILQ_FIRST(&io->idle));
        file->descriptor = open(file->path, file->flags | O_CLOEXEC | O_NOATIME, 0600);
        if (file->descriptor < 0 && errno == EPERM) /* O_NOATIME is for the owner alone */
            file->descriptor = open(file->path, file->flags | O_CLOEXEC, 0600);
        io->open_count += file->descriptor >= 0;
    } else if (!file->users) {
        TAILQ_REMOVE(&io->idle, file, idle);
    }
    int result = file->descriptor < 0 ? -errno : file->descriptor;
    file->users += result >= 0;
    pthread_mutex_unlock(&io->lock);
    return result;
}

static void release(struct file *file) {
    pthread_mutex_lock(&file->io->lock);
    if (--file->users == 0)
        TAILQ_INSERT_TAIL(&file->io->idle, file, idle);
    pthread_mutex_unlock(&file->io->lock);
}

static int open_with(struct io *io, const char *path, int flags, struct file **out) {
    size_t path_size = strlen(path) + 1;
    struct file *file = memory_new(1, sizeof *file + path_size);
    if (!file)
        return ENOMEM;
    file->io = io;
    file->identity = ++io->files;
    file->flags = flags;
    file->descriptor = -1;
    memcpy(file->path, path, path_size);
    int descriptor = acquire(file);
    if (descriptor < 0) {
        free(file);
        return -descriptor;
    }
    struct stat about;
    file->size = fstat(descriptor, &about) == 0 ? (uint64_t)about.st_size : 0;
    file->flags &= ~O_CREAT;
    release(file);
    *out = file;
    return 0;
}

int file_open(struct io *io, const char *path, struct file **file) {
    return open_with(io, path, O_RDONLY | (io->direct ? O_DIRECT : 0), file);
}

void file_close(struct file *file) {
    if (!file)
        return;
    /* The last close of a deleted file frees its blocks, which is too slow for the lock. */
    pthread_mutex_lock(&file->io->lock);
    int descriptor = file->descriptor;
    if (descriptor >= 0) {
        TAILQ_REMOVE(&file->io->idle, file, idle);
        file->io->open_count--;
    }
    pthread_mutex_unlock(&file->io->lock);
    if (descriptor >= 0)
        close(descriptor);
    free(file);
}

uint64_t file_identity(const struct file *file) {
    return file->identity;
}

uint64_t file_size(const struct file *file) {
    return file->size;
}

/* ---- Reading ---- */

static void count_reads(struct io *io, struct ring *ring, unsigned count, uint64_t bytes) {
    atomic_fetch_add_explicit(&io->read_bytes, bytes, memory_order_relaxed);
    if (ring)
        atomic_fetch_add_explicit(&io->ring_reads, count, memory_order_relaxed);
}

void file_start_read(struct file *file, struct ring *ring, struct transfer *transfer) {
    transfer->descriptor = transfer->result = acquire(file);
    if (transfer->descriptor < 0)
        return;
    ring_start(ring, transfer, 1);
    release(file);
    count_reads(file->io, ring, 1, transfer->size);
}

/* Copies what a transfer brought, and returns how much of the read is then done. */
static size_t take_piece(const struct transfer *piece, struct file_read *read, size_t done) {
    uint64_t skip = read->offset + done - piece->offset;
    if (piece->result < 0) {
        read->error = -piece->result;
    } else if ((uint64_t)piece->result <= skip) {
        read->size = done;
    } else {
        size_t size = min_u64((uint64_t)piece->result - skip, read->size - done);
        memcpy(read->buffer + done, (char *)piece->buffer + skip, size);
        return done + size;
    }
    return read->size;
}

/* As much of the unfinished reads as the bounce buffer holds: nearly always all. */
struct round {
    char *bounce;
    uint64_t used_bytes;
    unsigned count;
    struct transfer pieces[MAX_FILE_READS];
    struct file *files[MAX_FILE_READS]; /* each piece's, acquired */
};

/* Reads may keep more descriptors open than the limit, but only one for each thread. */
static bool may_open_more(struct io *io) {
    pthread_mutex_lock(&io->lock);
    bool may = io->open_count < io->open_limit || !TAILQ_EMPTY(&io->idle);
    pthread_mutex_unlock(&io->lock);
    return may;
}

/* The piece that will bring the read on from `done`, widened to sectors. NULL if it has to wait
 * for the next round, or has failed. */
static struct transfer *join_round(struct round *round, struct file_read *read, size_t done) {
    struct file *file = read->file;
    uint64_t mask = file->io->sector_bytes - 1;
    uint64_t start = (read->offset + done) & ~mask,
             end = (read->offset + read->size + mask) & ~mask;
    struct transfer *piece = round->count ? &round->pieces[round->count - 1] : NULL;
    if (piece && round->used_bytes == READ_BOUNCE_BYTES)
        return NULL;
    if (!piece || round->files[round->count - 1] != file || start < piece->offset ||
        start > piece->offset + piece->size) {
        if (piece && !may_open_more(file->io))
            return NULL;
        int descriptor = acquire(file);
        if (descriptor < 0) {
            read->error = -descriptor;
            return NULL;
        }
        round->files[round->count] = file;
        piece = &round->pieces[round->count++];
        *piece = (struct transfer){
            .descriptor = descriptor, .buffer = round->bounce + round->used_bytes, .offset = start};
    }
    uint64_t before = (uint64_t)((char *)piece->buffer - round->bounce);
    piece->size =
        (uint32_t)min_u64(max_u64(end - piece->offset, piece->size), READ_BOUNCE_BYTES - before);
    /* A piece inside one page is one segment for the device. */
    round->used_bytes = before + round_up(piece->size, IO_PAGE_BYTES);
    return piece;
}

static void run_round(struct io *io, struct round *round) {
    struct ring *ring = own_ring(io);
    uint64_t bytes = 0;
    ring_run(ring, round->pieces, round->count);
    for (unsigned i = 0; i < round->count; i++) {
        bytes += round->pieces[i].size;
        release(round->files[i]);
    }
    count_reads(io, ring, round->count, bytes);
}

void file_read(struct file_read *reads, unsigned count) {
    assert(count <= MAX_FILE_READS);
    char space[READ_BOUNCE_BYTES + IO_PAGE_BYTES];
    struct round round;
    round.bounce = (char *)round_up((uintptr_t)space, IO_PAGE_BYTES);
    size_t done[MAX_FILE_READS] = {0};
    for (unsigned i = 0; i < count; i++)
        reads[i].error = 0;
    for (;;) {
        const struct transfer *pieces[MAX_FILE_READS];
        round.used_bytes = round.count = 0;
        for (unsigned i = 0; i < count; i++) {
            bool over = reads[i].error || done[i] == reads[i].size;
            pieces[i] = over ? NULL : join_round(&round, &reads[i], done[i]);
        }
        if (!round.count)
            return;
        run_round(round.files[0]->io, &round);
        for (unsigned i = 0; i < count; i++)
            if (pieces[i])
                done[i] = take_piece(pieces[i], &reads[i], done[i]);
    }
}

/* ---- Writing ---- */

/* Some drives serve no reads while they flush their cache. If all of that were left to a commit,
 * training would stop for it. */
enum { FLUSH_BYTES = 32 << 20 };

struct file_writer {
    struct file *file;
    uint64_t size; /* appended so far */
    int error;     /* the first */
    XXH3_state_t *hash;

    /* One chunk fills while the other is on its way. */
    char *chunks;
    int descriptor;
    struct ring *ring;
    struct transfer flight;
};

static char *take_chunks(struct io *io) {
    pthread_mutex_lock(&io->lock);
    char *chunks = io->spare_count ? io->spare_chunks[--io->spare_count] : NULL;
    pthread_mutex_unlock(&io->lock);
    return chunks ? chunks : memory_map(2 * WRITE_CHUNK_BYTES);
}

static void return_chunks(struct io *io, char *chunks) {
    pthread_mutex_lock(&io->lock);
    bool kept = io->spare_count < COUNT_OF(io->spare_chunks);
    if (kept)
        io->spare_chunks[io->spare_count++] = chunks;
    pthread_mutex_unlock(&io->lock);
    if (!kept)
        memory_unmap(chunks, 2 * WRITE_CHUNK_BYTES);
}

int writer_open(struct io *io, const char *path, struct file_writer **out) {
    struct file_writer *writer = memory_new(1, sizeof *writer);
    if (!writer)
        return ENOMEM;
    writer->descriptor = -1;
    writer->hash = XXH3_createState();
    int flags = O_WRONLY | O_CREAT | (io->direct ? O_DIRECT : 0);
    int number = writer->hash ? open_with(io, path, flags, &writer->file) : ENOMEM;
    if (!number) {
        XXH3_64bits_reset(writer->hash);
        writer->ring = own_ring(io);
        writer->chunks = take_chunks(io);
        writer->descriptor = acquire(writer->file);
        number = !writer->chunks ? ENOMEM : writer->descriptor < 0 ? -writer->descriptor : 0;
    }
    if (number)
        writer_close(writer);
    else
        *out = writer;
    return number;
}

/* Waits for the write in flight. After a short one, writing the rest brings out the cause. */
static int end_write(struct file_writer *writer) {
    struct ring *ring = writer->ring;
    struct transfer *flight = &writer->flight;
    while (flight->size) {
        ring_wait(ring, flight, 1);
        int moved = flight->result;
        if (moved <= 0 && !writer->error)
            writer->error = moved ? -moved : ENOSPC;
        flight->size = moved > 0 ? flight->size - (uint32_t)moved : 0;
        if (flight->size) {
            flight->buffer = (char *)flight->buffer + moved;
            flight->offset += (uint64_t)moved;
            ring_start(ring, flight, 1);
        }
    }
    return writer->error;
}

static char *chunk_at(const struct file_writer *writer, uint64_t offset) {
    return writer->chunks + offset % (2 * WRITE_CHUNK_BYTES);
}

static void write_chunk(struct file_writer *writer, uint64_t offset, uint32_t size) {
    char *chunk = chunk_at(writer, offset);
    uint32_t padded = (uint32_t)round_up(size, IO_PAGE_BYTES);
    memset(chunk + size, 0, padded - size);
    XXH3_64bits_update(writer->hash, chunk, size);
    if (end_write(writer) != 0)
        return;
    writer->flight = (struct transfer){.descriptor = writer->descriptor,
                                       .write = true,
                                       .buffer = chunk,
                                       .size = padded,
                                       .offset = offset};
    ring_start(writer->ring, &writer->flight, 1);
    uint64_t before = atomic_fetch_add(&writer->file->io->written_bytes, padded);
    writer->file->io->ring_writes += writer->ring != NULL;
    if (before / FLUSH_BYTES != (before + padded) / FLUSH_BYTES &&
        fdatasync(writer->descriptor) != 0)
        writer->error = errno;
}

int writer_append(struct file_writer *writer, const char *data, size_t size) {
    while (size && !writer->error) {
        size_t part = min_u64(size, WRITE_CHUNK_BYTES - writer->size % WRITE_CHUNK_BYTES);
        memcpy(chunk_at(writer, writer->size), data, part);
        writer->size += part;
        data += part;
        size -= part;
        if (writer->size % WRITE_CHUNK_BYTES == 0)
            write_chunk(writer, writer->size - WRITE_CHUNK_BYTES, WRITE_CHUNK_BYTES);
    }
    return writer->error;
}

int writer_finish(struct file_writer *writer, uint64_t *size, uint64_t *checksum) {
    uint32_t tail = writer->size % WRITE_CHUNK_BYTES;
    if (tail)
        write_chunk(writer, writer->size - tail, tail);
    if (end_write(writer) != 0)
        return writer->error;
    *size = writer->size;
    *checksum = XXH3_64bits_digest(writer->hash);
    /* The page cache reports a failed write only once, and later. It must be now, while the rows
     * can still be written again. */
    if (ftruncate(writer->descriptor, (off_t)writer->size) != 0 ||
        (!writer->file->io->direct && fdatasync(writer->descriptor) != 0))
        writer->error = errno;
    return writer->error;
}

void writer_close(struct file_writer *writer) {
    ring_wait(writer->ring, &writer->flight, 1);
    if (writer->chunks)
        return_chunks(writer->file->io, writer->chunks);
    if (writer->descriptor >= 0)
        release(writer->file);
    file_close(writer->file);
    XXH3_freeState(writer->hash);
    free(writer);
}
