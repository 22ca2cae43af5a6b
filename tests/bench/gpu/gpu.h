/* The "gpu" benchmark. It is all in C, so that it runs on a machine that has only a driver. */
#ifndef EMBC_BENCH_GPU_H
#define EMBC_BENCH_GPU_H

#include "client/embcache.h"
#include "kernels/backend.h"
#include "tests/bench/native.h"

#include <cuda_runtime_api.h>

enum { TABLES = 10, DIM = 128, ROUNDS = 5, ROW_BYTES = 3 * DIM * sizeof(float) };

struct bench {
    const char *program; /* embcached */
    uint32_t shrink;     /* divides the keys of a step, and the rows of a table */
    uint32_t steps;      /* a multiple of ROUNDS */
    struct pool *pool;
    struct backend *backend; /* this process's own */
};

/* Each table's part of a step. */
struct workload {
    const char *name;
    uint32_t rows;
    uint32_t keys;
    double exponent;
    bool tiered; /* a fifth of its rows lie in the RAM tier */
    const char *target;
};

/* main.c */

/* keys: [TABLES, workload.keys], the same for the same step. */
void draw_keys(const struct workload *, uint32_t step, uint64_t *keys);
/* `target` is "", or such as "<= 2". */
void report(const char *workload, const char *measure, const double *samples, size_t count,
            const char *unit, const char *target);
double median(const double *samples, size_t count);
/* Waits for the work of this process's back end. */
void finish(const struct bench *);
/* Runs it in this process and waits for it. The back end needs room for a row. */
void run_smallest_kernel(const struct bench *);

/* bus.c */

void time_bus(const struct bench *);

/* kernels.c */

void must_cuda(cudaError_t);
/* Bytes read and written a second, by a large copy within the GPU. */
double time_copies(const struct bench *);
void time_kernels(const struct bench *, const struct workload *, double copy_rate);

/* daemon.c */

struct daemon {
    pid_t pid;
    char folder[100];
    embc_client *client;
};

struct daemon_settings {
    uint64_t cache_bytes;
    uint64_t host_bytes;
    uint32_t threads; /* 0 for the default */
};

struct daemon daemon_start(const char *program, struct daemon_settings);
/* Stops the daemon without a commit. */
void daemon_end(struct daemon *);
double daemon_stat(const struct daemon *, const char *name);

/* steps.c */

void time_steps(const struct bench *, const struct workload *);
void time_stages(const struct bench *, const struct workload *);
void time_turns(const struct bench *, const struct workload *);

#endif
