/* Splits an operation into tasks of about equal cost, and runs them on the pool.
 *
 * An operation covers items (features, tables) made of units (bags, rows). A task is a sequence
 * of pieces, each a range of one item's units. The boundaries depend on the work alone, never on
 * the number of threads, and a small operation is one task, which runs on the caller's thread. */
#ifndef EMBC_CPU_PIECES_H
#define EMBC_CPU_PIECES_H

#include "kernels/pool.h"

enum { MAX_SLICE_TASKS = 1024 };

struct item_size {
    uint32_t units;
    uint64_t cost; /* of all its units, in bytes of memory traffic */
};

struct task_piece {
    uint32_t item;
    uint32_t begin;
    uint32_t end;  /* above `begin` */
    uint32_t task; /* within the slice; only a task's first piece can have a `begin` above 0 */
};

struct cpu_operation {
    uint32_t item_count;
    struct item_size (*size)(const void *context, uint32_t item);
    void (*run)(void *context, struct task_piece);
    void *context;
    /* Runs with subnormals read and written as 0. Decaying state reaches them, and many CPUs are
     * then a hundred times slower. */
    bool flush_subnormals;
};

/* Runs a slice of the tasks, from `*progress` on, and says whether they were the last. */
bool run_slice(struct pool *, const struct cpu_operation *, uint32_t *progress);
/* Runs them all. */
void run_in_pieces(struct pool *, const struct cpu_operation *);

#endif
