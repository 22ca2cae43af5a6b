#include "storage/io/file_read.h"

#include "protocol/base/util.h"
#include "storage/io/descriptor_cache.h"
#include "storage/io/ring.h"

#include <assert.h>
#include <string.h>

enum { BOUNCE_BYTES = 320 << 10 };

/* The transfers that are in flight together. They cover as much of the unfinished reads as the
 * bounce buffer holds, which is nearly always all of them. */
struct read_round {
    char *bounce;
    uint64_t used_bytes; /* of the bounce buffer */
    unsigned count;
    struct io_transfer transfers[MAX_FILE_READS];
    struct file *files[MAX_FILE_READS]; /* of each transfer, acquired */
};

/* Adds what remains of a read after `done` bytes to the round, widened to whole sectors. It extends
 * the last transfer if it can. Returns the transfer, or NULL if the read has failed or has to wait
 * for the next round. */
static struct io_transfer *join_round(struct read_round *round, struct file_read *read,
                                      size_t done) {
    struct file *file = read->file;
    struct io *io = file_io(file);
    uint64_t mask = io_sector_bytes(io) - 1;
    uint64_t start = (read->offset + done) & ~mask;
    uint64_t end = (read->offset + read->size + mask) & ~mask;
    struct io_transfer *last = round->count ? &round->transfers[round->count - 1] : NULL;
    if (last && round->used_bytes == BOUNCE_BYTES)
        return NULL;
    if (!last || round->files[round->count - 1] != file || start < last->offset ||
        start > last->offset + last->size) {
        /* Only a round's first transfer may go over the limit on descriptors. */
        if (last && !descriptor_cache_has_room(io_descriptors(io)))
            return NULL;
        int descriptor = file_acquire(file);
        if (descriptor < 0) {
            read->error = -descriptor;
            return NULL;
        }
        round->files[round->count] = file;
        last = &round->transfers[round->count++];
        *last = (struct io_transfer){
            .descriptor = descriptor, .buffer = round->bounce + round->used_bytes, .offset = start};
    }
    uint64_t before = (uint64_t)((char *)last->buffer - round->bounce);
    last->size = (uint32_t)min_u64(max_u64(end - last->offset, last->size), BOUNCE_BYTES - before);
    /* Each transfer starts on a page of memory, so that a small one is a single DMA segment. */
    round->used_bytes = before + round_up(last->size, IO_PAGE_BYTES);
    assert(round->used_bytes <= BOUNCE_BYTES);
    return last;
}

static void run_round(struct read_round *round) {
    struct io *io = file_io(round->files[0]);
    struct io_ring *ring = io_thread_ring(io);
    uint64_t bytes = 0;
    ring_run(ring, round->transfers, round->count);
    for (unsigned i = 0; i < round->count; i++) {
        bytes += round->transfers[i].size;
        file_release(round->files[i]);
    }
    io_count_reads(io, ring, round->count, bytes);
}

/* Copies a read's part of a finished transfer, and returns how much of the read is then done. */
static size_t copy_out(const struct io_transfer *transfer, struct file_read *read, size_t done) {
    uint64_t skip = read->offset + done - transfer->offset;
    if (transfer->result < 0) {
        read->error = -transfer->result;
    } else if ((uint64_t)transfer->result <= skip) {
        read->size = done; /* the file has ended */
    } else {
        size_t size = min_u64((uint64_t)transfer->result - skip, read->size - done);
        memcpy(read->buffer + done, (char *)transfer->buffer + skip, size);
        return done + size;
    }
    return read->size;
}

void file_read(struct file_read *reads, unsigned count) {
    assert(count <= MAX_FILE_READS);
    char space[BOUNCE_BYTES + IO_PAGE_BYTES];
    struct read_round round;
    round.bounce = (char *)round_up((uintptr_t)space, IO_PAGE_BYTES);
    size_t done[MAX_FILE_READS] = {0};
    for (unsigned i = 0; i < count; i++)
        reads[i].error = 0;
    for (;;) {
        const struct io_transfer *transfers[MAX_FILE_READS];
        round.used_bytes = round.count = 0;
        for (unsigned i = 0; i < count; i++) {
            bool over = reads[i].error || done[i] == reads[i].size;
            transfers[i] = over ? NULL : join_round(&round, &reads[i], done[i]);
        }
        if (!round.count)
            return;
        run_round(&round);
        for (unsigned i = 0; i < count; i++)
            if (transfers[i])
                done[i] = copy_out(transfers[i], &reads[i], done[i]);
    }
}

void file_start_read(struct file *file, struct io_ring *ring, struct io_transfer *transfer) {
    assert(((uintptr_t)transfer->buffer | transfer->offset | transfer->size) % IO_PAGE_BYTES == 0);
    transfer->descriptor = transfer->result = file_acquire(file);
    if (transfer->descriptor < 0)
        return;
    ring_start(ring, transfer, 1);
    /* Once the read is submitted, the kernel keeps the file open for it. */
    file_release(file);
    io_count_reads(file_io(file), ring, 1, transfer->size);
}
