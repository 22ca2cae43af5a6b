/* The pool of shared memory. The daemon makes buffers, and the pool deals them out in blocks.
 *
 * A buffer that no request is using can be detached: the daemon forgets it, and our mapping keeps
 * its pages alive. So outputs that are held for long cost the daemon nothing, and never move. */
#ifndef EMBC_BUFFERS_H
#define EMBC_BUFFERS_H

#include "client/embcache.h"
#include "protocol/messages.h"

enum { BLOCK_ALIGNMENT = 64, DEVICE_BLOCK_ALIGNMENT = 256 };

struct call;

struct buffers {
    struct mapped_buffer **items; /* by address */
    size_t count;
    uint64_t daemon_bytes;   /* server.request_memory */
    uint64_t attached_bytes; /* of the host buffers that are attached */
    uint64_t largest_block_bytes;
    struct device_context *device; /* opened when first needed */
};

/* One of the caller's arrays, which a request must make visible to the daemon. */
struct parcel {
    const void *array; /* NULL for an output whose memory the library provides */
    size_t bytes;
    struct extent *extent; /* is set to where the daemon finds it */
    bool is_output;        /* so there is nothing to copy in */
    bool device_allowed;
    void *staged; /* is set to its place in the call's own block, or NULL if used where it lies */
};

/* Gives each parcel an extent, which stays good until `call` is answered. Those that are not in
 * shared memory go into one new block, in order, which `*block` then owns. */
embc_status buffers_place(embc_client *client, struct call *call, struct parcel *parcels,
                          size_t count, void **block, embc_error *error);

/* Gives up a block. NULL is ignored. */
void buffers_free(embc_client *client, void *block);
void buffers_free_locked(embc_client *client, void *block);

/* Drops the references that `call` holds on blocks, once the daemon is done with them. */
void buffers_let_go_locked(embc_client *client, struct call *call);

/* Detaches all idle buffers, to free the daemon's memory. Returns whether there were any. */
bool buffers_shed(embc_client *client);
bool buffers_shed_locked(embc_client *client);

/* How many rows of `row_bytes` one request of a long transfer should carry. */
size_t buffers_chunk_rows(const embc_client *client, size_t row_bytes);

void buffers_destroy(struct buffers *buffers);

#endif
