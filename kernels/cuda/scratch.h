/* The device memory that rows and their lists pass through. Each direction has a ring of segments.
 * Before a segment is filled again, the stream that fills it waits for the one that emptied it, so
 * a full ring holds up the GPU's streams and never the host. */
#ifndef EMBC_CUDA_SCRATCH_H
#define EMBC_CUDA_SCRATCH_H

#include "kernels/cuda/streams.h"

enum {
    RING_SEGMENTS = 6,
    MIN_SCRATCH_BYTES = 48 << 20,
    INIT_SCRATCH_BYTES = 2 << 20,
    MIN_SEGMENT_BYTES = (MIN_SCRATCH_BYTES - INIT_SCRATCH_BYTES) / 2 / RING_SEGMENTS / 256 * 256,
};

struct scratch_ring {
    enum cuda_stream fills;
    enum cuda_stream empties;
    char *memory;
    uint64_t segment_bytes;
    uint32_t open;       /* the segment that is being filled */
    uint64_t open_bytes; /* taken of it */
    cudaEvent_t emptied[RING_SEGMENTS];
};

struct scratch {
    char *memory; /* starts with INIT_SCRATCH_BYTES, which COMPUTE alone uses */
    uint64_t bytes;
    struct scratch_ring inward;
    struct scratch_ring outward;
};

/* It is zeroed before, and is to be destroyed also after a failure. */
embc_status scratch_create(const struct gpu *, struct scratch *, embc_error *);
void scratch_destroy(struct scratch *);

/* How much can be taken at once, which is `least` or more: MIN_SEGMENT_BYTES at most. */
uint64_t scratch_room(struct scratch_ring *, struct streams *, uint64_t least);
char *scratch_take(struct scratch_ring *, uint64_t bytes);
/* All work on what was taken has been queued. */
void scratch_release(struct scratch_ring *, struct streams *);

#endif
