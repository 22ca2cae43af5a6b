#include "kernels/cpu/pieces.h"

#include "protocol/base/util.h"

#ifdef __SSE2__
#include <pmmintrin.h>
#endif

/* Some tens of microseconds: long beside taking a task and filling its prefetch queue. */
#define TASK_COST MIB

struct cut {
    uint32_t item;
    uint32_t unit;
};

struct schedule {
    const struct operation *operation;
    uint32_t task_count;
    struct cut cuts[MAX_TASKS + 1]; /* task t runs from cut t up to cut t + 1 */
};

static void make_cuts(struct schedule *schedule) {
    const struct operation *operation = schedule->operation;
    uint64_t total = 0;
    for (uint32_t item = 0; item < operation->item_count; item++)
        total += operation->size(operation->context, item).cost;
    uint32_t tasks = min_u64(max_u64(total / TASK_COST, 1), MAX_TASKS);
    uint64_t share = divide_up(total, tasks);
    uint64_t before = 0;
    uint32_t made = 1;
    schedule->cuts[0] = (struct cut){0, 0};
    for (uint32_t item = 0; item < operation->item_count && made < tasks; item++) {
        struct item_size size = operation->size(operation->context, item);
        for (; made < tasks && made * share < before + size.cost; made++) {
            double fraction = (double)(made * share - before) / (double)size.cost;
            schedule->cuts[made] = (struct cut){item, (uint32_t)(fraction * size.units)};
        }
        before += size.cost;
    }
    schedule->cuts[made] = (struct cut){operation->item_count, 0};
    schedule->task_count = made;
}

static void run_pieces(const struct schedule *schedule, uint32_t task) {
    const struct operation *operation = schedule->operation;
    struct cut from = schedule->cuts[task];
    struct cut to = schedule->cuts[task + 1];
    for (uint32_t item = from.item; item <= to.item; item++) {
        uint32_t begin = item == from.item ? from.unit : 0;
        uint32_t end = item == to.item ? to.unit : operation->size(operation->context, item).units;
        if (begin < end)
            operation->run(operation->context, (struct piece){item, begin, end, task});
    }
}

static void run_task(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct schedule *schedule = context;
#ifdef __SSE2__
    if (schedule->operation->flush_subnormals) {
        unsigned mode = _mm_getcsr();
        _mm_setcsr(mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
        run_pieces(schedule, task);
        _mm_setcsr(mode);
        return;
    }
#endif
    run_pieces(schedule, task);
}

void run_in_pieces(struct pool *pool, const struct operation *operation) {
    struct schedule schedule;
    schedule.operation = operation;
    make_cuts(&schedule);
    pool_run(pool, schedule.task_count, run_task, &schedule);
}
