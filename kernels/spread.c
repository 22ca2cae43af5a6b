/* Groups the items of a pass into tasks that are worth handing to another thread. */
#include "kernels/pool.h"

#include "protocol/base/util.h"

enum { TASK_WORK = 2048 };

struct spreading {
    pool_task *visit;
    void *context;
    uint32_t count;
    uint32_t tasks;
    uint32_t first_task; /* of the slice in hand */
};

static struct spreading group(uint32_t count, uint64_t work, pool_task *visit, void *context) {
    return (struct spreading){visit, context, count, (uint32_t)min_u64(count, work / TASK_WORK + 1),
                              0};
}

static void visit_share(void *context, uint32_t index, uint32_t thread) {
    const struct spreading *all = context;
    uint64_t task = all->first_task + index;
    uint32_t end = (uint32_t)((task + 1) * all->count / all->tasks);
    for (uint32_t i = (uint32_t)(task * all->count / all->tasks); i < end; i++)
        all->visit(all->context, i, thread);
}

void pool_spread(struct pool *pool, uint32_t count, uint64_t work, pool_task *visit,
                 void *context) {
    struct spreading all = group(count, work, visit, context);
    pool_run(pool, all.tasks, visit_share, &all);
}

bool pool_spread_in_turns(struct pool *pool, uint32_t *progress, uint32_t count, uint64_t work,
                          pool_task *visit, void *context) {
    struct spreading all = group(count, work, visit, context);
    all.first_task = *progress;
    do {
        uint32_t tasks = pool_slice(pool, all.tasks - all.first_task);
        pool_run(pool, tasks, visit_share, &all);
        all.first_task += tasks;
    } while (all.first_task < all.tasks && !pool_turn_is_over(pool));
    *progress = all.first_task < all.tasks ? all.first_task : 0;
    return !*progress;
}
