/* The CUDA back end's state, and its operations, which backend.h describes. */
#ifndef EMBC_CUDA_STATE_H
#define EMBC_CUDA_STATE_H

#include "kernels/cuda/blocks.h"
#include "kernels/cuda/memory.h"
#include "kernels/cuda/scratch.h"

struct move_group;

struct cuda {
    struct backend backend;
    struct gpu gpu;
    struct pool *pool;
    struct streams *streams;
    struct scratch scratch;
    struct row_memory rows;
    struct buffer host_rows; /* the RAM tier */
    struct blocks blocks;
    uint32_t client_buffers;
    struct move_group *groups; /* host memory for the transfer that is being queued */
    struct {
        uintptr_t low;
        uintptr_t high;
        uint64_t fence;
    } downloading; /* downloads may write the staging memory from `low` to `high` until `fence` */
};

/* Makes this back end's GPU the calling thread's current device. */
struct cuda *cuda_of(struct backend *);

/* plans.c */
embc_status cuda_attach(struct backend *, struct batch *, embc_error *);
void cuda_detach(struct backend *, struct batch *);
bool cuda_lookup(struct backend *, const struct batch *, const uint64_t *places,
                 const struct span *outputs, uint32_t *progress);
bool cuda_inspect(struct backend *, const struct batch *, const struct span *gradients,
                  float *largest, uint32_t *progress);
bool cuda_measure(struct backend *, const struct batch *, const struct span *gradients,
                  const struct step_rule *, double *squared_norms, uint32_t *progress);
bool cuda_update(struct backend *, const struct batch *, const uint64_t *places,
                 const struct span *gradients, const struct step_rule *, uint32_t *progress);

/* initialize.c */
void cuda_initialize(struct backend *, const struct init_list *, uint32_t list_count);

/* transfers.c */
void cuda_upload(struct backend *, const struct buffer *, const struct row_move *, uint32_t count);
void cuda_download(struct backend *, const struct buffer *, const struct row_move *,
                   uint32_t count);
void cuda_download_host(struct backend *, const struct buffer *, const struct row_move *,
                        uint32_t count);
void cuda_demote(struct backend *, const struct move_list *, uint32_t list_count);
void cuda_promote(struct backend *, const struct move_list *, uint32_t list_count,
                  uint64_t demoted);

#endif
