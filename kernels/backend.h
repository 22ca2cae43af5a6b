/* The back end: the memory that holds the rows of both tiers, and the kernels over it.
 *
 * One thread calls. Operations may run later and side by side, but their effect is that of running
 * one at a time in the order called. Arrays of descriptions (places, moves, rules, spans) are
 * consumed before a call returns. Buffers, batches and results must stay alive and untouched until
 * a fence set after the call is reached. The CPU back end does everything at once.
 *
 * A row's place is its byte offset in its tier's memory, a multiple of MIN_SLOT_BYTES, and a
 * multiple of 64 where its slot_bytes is. Operations return nothing, because applying a plan cannot
 * fail half way: a device error logs its cause and ends the process. */
#ifndef EMBC_BACKEND_H
#define EMBC_BACKEND_H

#include "kernels/batch.h"
#include "kernels/pool.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

enum buffer_kind {
    BUFFER_STAGING, /* the daemon's own host memory, for rows on their way in and out */
    BUFFER_HOST,    /* a memfd sealed against resizing, shared with a client; starts zeroed */
    BUFFER_DEVICE,  /* device memory shared with a client; starts zeroed */
};

struct buffer {
    enum buffer_kind kind;
    size_t bytes;    /* at least what was asked for */
    char *host;      /* NULL for BUFFER_DEVICE */
    int descriptor;  /* for the client, or -1; whoever takes it closes it and sets -1 */
    uint64_t device; /* private to the back end: the address on the device, if it has one */
    uint64_t handle; /* private to the back end */
};

/* An fp32 array in a shared buffer, aligned to 4 bytes at least. NULL buffer: the array is empty.
 * A client may rewrite it at any time, which may spoil its own results and nothing else. */
struct span {
    const struct buffer *buffer;
    uint64_t offset;
};

/* How one table is updated in a step. */
struct step_rule {
    struct hyperparameters hyperparameters;
    uint64_t step; /* the table's step count with this step, from 1: t in the formulas */
};

/* A row to copy between its place in the back end's memory and a staging buffer. */
struct row_move {
    uint64_t place;
    uint32_t offset; /* in the staging buffer; a multiple of MIN_SLOT_BYTES */
    uint32_t bytes;  /* the row's slot_bytes */
};

/* A place that is to get the initial value of a key. */
struct row_init {
    uint64_t place;
    uint64_t key;
};

/* Rows of one table that are to get their initial values. */
struct init_list {
    const struct row_layout *layout;
    const struct row_init *rows;
    uint32_t count;
};

/* A row's places in the first tier and in the RAM tier. */
struct tier_move {
    uint64_t place;
    uint64_t host_place;
};

/* Rows of one size that change tiers. */
struct move_list {
    const struct tier_move *rows;
    uint32_t count;
    uint32_t bytes; /* their slot_bytes */
};

struct backend;

struct backend_ops {
    void (*destroy)(struct backend *);

    /* These set the size of the first tier's memory, and of the RAM tier's. Bytes below both the
     * old and the new size are kept. */
    embc_status (*resize)(struct backend *, uint64_t bytes, embc_error *);
    embc_status (*resize_host)(struct backend *, uint64_t bytes, embc_error *);

    /* A device buffer is zeroed by the next fence, and no client may have it before. */
    embc_status (*create_buffer)(struct backend *, enum buffer_kind, size_t bytes, struct buffer *,
                                 embc_error *);
    /* Lets the kernels reach a client's buffer, before a span names it. NULL where they always can.
     * It is apart from create_buffer() so that buffers of keys are never pinned. */
    embc_status (*pin_buffer)(struct backend *, struct buffer *, embc_error *);
    void (*destroy_buffer)(struct backend *, struct buffer *);

    /* Readies a batch for the four operations below: sends it to the device, and sets aside all
     * that they need. detach() may come right after the last of them is called. */
    embc_status (*attach)(struct backend *, struct batch *, embc_error *);
    void (*detach)(struct backend *, struct batch *);

    /* places: [row_count]. outputs, gradients: [feature_count]. rules, results: [table_count].
     *
     * A back end that computes on the caller's thread takes these four a slice at a time, so that
     * the caller can do other work between. `progress` starts as 0, and a call that returns false
     * is made again with the same arguments. With NULL for `progress`, one call does it all. */
    bool (*lookup)(struct backend *, const struct batch *, const uint64_t *places,
                   const struct span *outputs, uint32_t *progress);
    /* The largest magnitude in each table's gradients, or infinity if one is not finite. */
    bool (*inspect)(struct backend *, const struct batch *, const struct span *gradients,
                    float *largest, uint32_t *progress);
    /* Each table's sum of g squared over its rows, before weight decay. This and update() come
     * after an inspect() of the same gradients, whose copy of them they may use. */
    bool (*measure)(struct backend *, const struct batch *, const struct span *gradients,
                    const struct step_rule *rules, double *squared_norms, uint32_t *progress);
    bool (*update)(struct backend *, const struct batch *, const uint64_t *places,
                   const struct span *gradients, const struct step_rule *rules, uint32_t *progress);

    /* In one call of those below, no place is written twice. Lists may be empty. */

    /* Gives rows their initial weights and state. */
    void (*initialize)(struct backend *, const struct init_list *, uint32_t list_count);
    /* Copy rows from the staging buffer to their places in the first tier, and back. */
    void (*upload)(struct backend *, const struct buffer *staging, const struct row_move *,
                   uint32_t count);
    void (*download)(struct backend *, const struct buffer *staging, const struct row_move *,
                     uint32_t count);
    /* Copies rows from their places in the RAM tier to the staging buffer. */
    void (*download_host)(struct backend *, const struct buffer *staging, const struct row_move *,
                          uint32_t count);
    /* Copies rows from the first tier to the RAM tier. */
    void (*demote)(struct backend *, const struct move_list *, uint32_t list_count);
    /* Copies rows from the RAM tier to the first. They were all demoted before the fence `demoted`
     * was set, so they can cross the bus while rows that were demoted later go the other way. */
    void (*promote)(struct backend *, const struct move_list *, uint32_t list_count,
                    uint64_t demoted);

    /* A fence is reached when all operations called before it have ended. Fences are reached in
     * order. One that is not reached at once calls `wake` when it is. 0 is always reached. */
    uint64_t (*fence)(struct backend *);
    bool (*reached)(struct backend *, uint64_t fence);
    void (*wait)(struct backend *, uint64_t fence);
};

struct backend {
    const struct backend_ops *ops;
    char name[128];        /* for people: "cpu (avx512)", "cuda:0 (NVIDIA H100)" */
    uint64_t device_bytes; /* all the memory that the device has */
    bool device_buffers;   /* whether it makes BUFFER_DEVICE */
    uint8_t gpu_uuid[16];
    uint64_t transfer_bytes; /* the GPU memory that it sets aside for uploads and downloads */
    /* The most that batches and buffers may take on a GPU. The caller may change it at any time. */
    uint64_t request_limit;
};

struct backend_options {
    struct pool *pool;
    void (*wake)(void *context); /* from any thread */
    void *wake_context;
};

/* Each starts with no memory for rows. The CPU's instruction set is the best that the machine has,
 * or what EMBCACHE_ISA names (avx512, avx2, portable). */
embc_status cpu_backend_create(const struct backend_options *, struct backend **, embc_error *);
/* Fails with EMBC_DEVICE and the cause where that GPU cannot be used. */
embc_status cuda_backend_create(int ordinal, const struct backend_options *, struct backend **,
                                embc_error *);

#ifdef __cplusplus
}
#endif
#endif
