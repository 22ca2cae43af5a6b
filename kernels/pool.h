/* The thread pool behind plans and CPU kernels. One thread at a time hands it work, and works too.
 * Which thread runs a task is not fixed, so no result may depend on it. */
#ifndef EMBC_POOL_H
#define EMBC_POOL_H

#include "protocol/base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

struct pool;

/* `thread` is below pool_threads(), for indexing scratch space. */
typedef void pool_task(void *context, uint32_t task, uint32_t thread);

/* `threads` counts the caller; 0 means the CPUs that the process may use. */
embc_status pool_create(uint32_t threads, struct pool **pool, embc_error *error);
void pool_destroy(struct pool *pool);
uint32_t pool_threads(const struct pool *pool);

/* Runs tasks 0 to count - 1 and returns when all have ended. A single task runs on the caller's
 * thread. */
void pool_run(struct pool *pool, uint32_t count, pool_task *task, void *context);

/* Long work goes in slices, between which its caller attends to other things. This gives how many
 * of the tasks that are `left` make the next slice. A task should take 20 to 100 microseconds. */
uint32_t pool_slice(const struct pool *pool, uint64_t left);

#ifdef __cplusplus
}
#endif
#endif
