/* The CPU back end's state, and its operations on whole rows, which backend.h describes. */
#ifndef EMBC_CPU_STATE_H
#define EMBC_CPU_STATE_H

#include "kernels/cpu/pieces.h"
#include "kernels/cpu/routines.h"
#include "protocol/base/util.h"

/* For the costs of pieces: a row in memory costs a cache line at least. */
enum { LINE_COST = 64 };

struct cpu {
    struct backend backend;
    const struct cpu_routines *routines;
    struct pool *pool;
    char *memory; /* the first tier's */
    uint64_t bytes;
    char *host_memory; /* the RAM tier's */
    uint64_t host_bytes;
    /* measure()'s sums of the pieces that start inside a table, by task. */
    struct {
        uint32_t table;
        double sum;
    } partials[MAX_SLICE_TASKS];
};

static inline struct cpu *cpu_of(struct backend *backend) {
    return CONTAINER_OF(backend, struct cpu, backend);
}

/* rows.c */
void cpu_initialize(struct backend *, const struct init_list *, uint32_t list_count);
void cpu_upload(struct backend *, const struct buffer *, const struct row_move *, uint32_t count);
void cpu_download(struct backend *, const struct buffer *, const struct row_move *, uint32_t count);
void cpu_download_host(struct backend *, const struct buffer *, const struct row_move *,
                       uint32_t count);
void cpu_demote(struct backend *, const struct move_list *, uint32_t list_count);
void cpu_promote(struct backend *, const struct move_list *, uint32_t list_count, uint64_t demoted);

#endif
