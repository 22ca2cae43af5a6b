/* The streams, the fences over them, and the two rings of scratch memory that fences free.
 *
 * Every kernel that touches a slot runs on COMPUTE, in the order called. Plans and rows cross the
 * bus meanwhile on UP and DOWN. A thread of ours sleeps on each fence in turn; it is also the one
 * that hears of a kernel's failure. All else is for the back end's one calling thread. */
#ifndef EMBC_CUDA_STREAMS_H
#define EMBC_CUDA_STREAMS_H

#include "kernels/backend.h"
#include "kernels/cuda/gpu.h"

enum cuda_stream { UP, COMPUTE, DOWN, STREAM_COUNT };

enum { MAX_SCRATCH_BYTES = 12 << 20, SCRATCH_BYTES = 4 * MAX_SCRATCH_BYTES };

struct streams;

embc_status streams_create(const struct gpu *, const struct backend_options *, struct streams **,
                           embc_error *);
/* Waits for all work. NULL is ignored. */
void streams_destroy(struct streams *);

/* Gives a stream to queue work on. The next fence covers that work. */
cudaStream_t streams_use(struct streams *, enum cuda_stream);

/* What is added to `later` from now on waits for all that `earlier` has so far. A test can have
 * the wait left out by giving `name` to fault_sabotaged(). */
void streams_order(struct streams *, enum cuda_stream earlier, enum cuda_stream later,
                   const char *name);

/* Copies to the device by way of pinned memory. `host` is free again on return. */
void streams_send(struct streams *, enum cuda_stream, void *device, const void *host, size_t bytes);

/* Copies a small result of COMPUTE. It is in `host` when the next fence is reached. */
void streams_receive(struct streams *, void *host, const void *device, size_t bytes);

/* Device memory for the work that is added up to streams_end_scratch(): MAX_SCRATCH_BYTES in all.
 * This, streams_send() and streams_receive() wait only when their ring is full. */
void *streams_scratch(struct streams *, size_t bytes);
void streams_end_scratch(struct streams *);

uint64_t streams_fence(struct streams *);
bool streams_reached(struct streams *, uint64_t fence);
void streams_wait(struct streams *, uint64_t fence);

/* The fence that covers all work so far, though it may not have been set yet. */
uint64_t streams_covering_fence(const struct streams *);

#endif
