/* The streams, the fences over them, and the pinned memory that fences free.
 *
 * Every kernel that touches a slot runs on COMPUTE, in the order called. Plans and rows cross the
 * bus meanwhile on UP and DOWN. A thread of ours sleeps on each fence in turn; it is also the one
 * that hears of a kernel's failure. All else is for the back end's one calling thread, which waits
 * for the GPU only in streams_wait(), and when no more memory can be pinned. */
#ifndef EMBC_CUDA_STREAMS_H
#define EMBC_CUDA_STREAMS_H

#include "kernels/backend.h"
#include "kernels/cuda/gpu.h"

enum cuda_stream { UP, COMPUTE, DOWN, STREAM_COUNT };

enum { MAX_PINNED_PIECE = 4 << 20 };

struct streams;

/* Work for the thread that watches the fences. */
struct deferred {
    void (*run)(struct deferred *); /* may free its argument */
    struct deferred *next;
};

embc_status streams_create(const struct gpu *, const struct backend_options *, struct streams **,
                           embc_error *);
/* Waits for all work. NULL is ignored. */
void streams_destroy(struct streams *);

/* Gives a stream to queue work on. The next fence covers that work. */
cudaStream_t streams_use(struct streams *, enum cuda_stream);

/* What is added to `later` from now on waits for all that `earlier` has so far, or for a fence that
 * has been set. A test can have the wait left out by giving `name` to fault_sabotaged(). */
void streams_order(struct streams *, enum cuda_stream earlier, enum cuda_stream later,
                   const char *name);
void streams_order_after_fence(struct streams *, uint64_t fence, enum cuda_stream later,
                               const char *name);

/* Pinned memory, MAX_PINNED_PIECE at most, which is reused once the next fence is reached. Queue
 * the work that uses it before asking for more. */
void *streams_pinned(struct streams *, size_t bytes);

/* Copies to the device by way of pinned memory. `host` is free again on return. */
void streams_send(struct streams *, enum cuda_stream, void *device, const void *host, size_t bytes);

/* Copies a small result of COMPUTE. It is in `host` when the next fence is reached. */
void streams_receive(struct streams *, void *host, const void *device, size_t bytes);

/* Copies within the host, once the work so far has ended and before the next fence is reached. */
void streams_copy_later(struct streams *, void *to, const void *from, size_t bytes);

/* Runs `work` at that same point. This is for calls that may wait for the GPU, such as cudaFree. */
void streams_defer(struct streams *, struct deferred *work);

uint64_t streams_fence(struct streams *);
bool streams_reached(struct streams *, uint64_t fence);
void streams_wait(struct streams *, uint64_t fence);

/* The fence that covers all work so far, though it may not have been set yet. */
uint64_t streams_covering_fence(const struct streams *);

/* Copies within the host, on all threads. */
void copy_on_pool(struct pool *, void *to, const void *from, size_t bytes);

#endif
