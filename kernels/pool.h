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

/* Calls `visit` for items 0 to count - 1, on several threads if that pays. `work` is about how many
 * keys or rows all items have together. */
void pool_spread(struct pool *pool, uint32_t count, uint64_t work, pool_task *visit, void *context);

/* ---- Slices and turns ----
 * The caller has other things to attend to, so long work goes in slices. Whoever does it stops
 * after a slice once its turn is over, and goes on when it is given another. */

/* How many of the tasks that are `left` make the next slice. A task takes tens of microseconds. */
uint32_t pool_slice(const struct pool *pool, uint64_t left);

/* Until the first call of this, no turn is ever over. */
void pool_begin_turn(struct pool *pool);
bool pool_turn_is_over(const struct pool *pool);

/* As pool_spread(), but it returns false if its turn ends first, and is then called again with the
 * same arguments. `progress` starts as 0, and is 0 again at the end. */
bool pool_spread_in_turns(struct pool *pool, uint32_t *progress, uint32_t count, uint64_t work,
                          pool_task *visit, void *context);

#ifdef __cplusplus
}
#endif
#endif
