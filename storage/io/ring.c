#include "storage/io/ring.h"

#include "protocol/base/fault.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"

#include <assert.h>
#include <errno.h>
#include <liburing.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct io_ring {
    struct io_uring uring;
    unsigned pending; /* transfers that are queued or in flight; RING_DEPTH at most */
};

/* Kernels before 5.6 have rings but not these operations, and a sandbox may allow a ring to be
 * made but not to be entered. */
static int probe(struct io_uring *uring) {
    if (!(uring->features & IORING_FEAT_RW_CUR_POS))
        return -EOPNOTSUPP;
    io_uring_prep_nop(io_uring_get_sqe(uring));
    int result = io_uring_submit_and_wait(uring, 1);
    if (result < 0)
        return result;
    io_uring_cq_advance(uring, 1);
    return 0;
}

struct io_ring *ring_create(bool changes_threads) {
    struct io_ring *ring = memory_new(1, sizeof *ring);
    if (!ring) {
        errno = ENOMEM;
        return NULL;
    }
    /* Deferred completions wake the thread once for a whole batch. They came with Linux 6.1. */
    unsigned flags = changes_threads ? 0 : IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN;
    int result = io_uring_queue_init(RING_DEPTH, &ring->uring, flags);
    if (result == -EINVAL)
        result = io_uring_queue_init(RING_DEPTH, &ring->uring, 0);
    if (result == 0) {
        result = probe(&ring->uring);
        if (result == 0)
            return ring;
        io_uring_queue_exit(&ring->uring);
    }
    free(ring);
    errno = -result;
    return NULL;
}

void ring_destroy(struct io_ring *ring) {
    if (ring)
        io_uring_queue_exit(&ring->uring);
    free(ring);
}

static pthread_key_t thread_ring;

static void end_thread_ring(void *ring) {
    ring_destroy(ring);
}

static void make_thread_key(void) {
    if (pthread_key_create(&thread_ring, end_thread_ring) != 0)
        abort();
}

struct io_ring *ring_of_thread(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_thread_key);
    struct io_ring *ring = pthread_getspecific(thread_ring);
    if (!ring && (ring = ring_create(false)) && pthread_setspecific(thread_ring, ring) != 0) {
        ring_destroy(ring);
        return NULL;
    }
    return ring;
}

/* Submits what is queued, and collects at least `wanted` completions unless it is interrupted. */
static void enter(struct io_ring *ring, unsigned wanted) {
    int result = io_uring_submit_and_wait(&ring->uring, wanted);
    if (result == -EAGAIN || result == -EBUSY || result == -ENOMEM) {
        usleep(1000);
    } else if (result < 0 && result != -EINTR) {
        /* The kernel may still write to the buffers, so no caller could safely go on. */
        log_line(LEVEL_ERROR, "io_uring stopped working: %s", strerror(-result));
        abort();
    }
    unsigned head, seen = 0;
    struct io_uring_cqe *completion;
    io_uring_for_each_cqe(&ring->uring, head, completion) {
        struct io_transfer *transfer = io_uring_cqe_get_data(completion);
        transfer->result = completion->res;
        transfer->pending = false;
        seen++;
    }
    io_uring_cq_advance(&ring->uring, seen);
    assert(seen <= ring->pending);
    ring->pending -= seen;
}

static void transfer_now(struct io_transfer *transfer) {
    ssize_t moved;
    off_t offset = (off_t)transfer->offset;
    do
        moved = transfer->write
                    ? pwrite(transfer->descriptor, transfer->buffer, transfer->size, offset)
                    : pread(transfer->descriptor, transfer->buffer, transfer->size, offset);
    while (moved < 0 && errno == EINTR);
    transfer->result = moved < 0 ? -errno : (int)moved;
}

static void queue(struct io_ring *ring, struct io_transfer *transfer) {
    transfer->pending = false;
    if (fault_strikes(transfer->write ? FAULT_WRITE : FAULT_READ)) {
        transfer->result = -EIO;
        return;
    }
    if (!ring) {
        transfer_now(transfer);
        return;
    }
    while (ring->pending == RING_DEPTH)
        enter(ring, 1);
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring->uring);
    io_uring_prep_rw(transfer->write ? IORING_OP_WRITE : IORING_OP_READ, entry,
                     transfer->descriptor, transfer->buffer, transfer->size, transfer->offset);
    io_uring_sqe_set_data(entry, transfer);
    transfer->pending = true;
    ring->pending++;
}

void ring_start(struct io_ring *ring, struct io_transfer *transfers, unsigned count) {
    for (unsigned i = 0; i < count; i++)
        queue(ring, &transfers[i]);
    while (ring && io_uring_sq_ready(&ring->uring))
        enter(ring, 0);
}

void ring_wait(struct io_ring *ring, struct io_transfer *transfers, unsigned count) {
    for (;;) {
        unsigned pending = 0;
        for (unsigned i = 0; i < count; i++)
            pending += transfers[i].pending;
        if (!pending)
            return;
        enter(ring, pending);
    }
}

void ring_run(struct io_ring *ring, struct io_transfer *transfers, unsigned count) {
    for (unsigned i = 0; i < count; i++)
        queue(ring, &transfers[i]);
    ring_wait(ring, transfers, count);
}
