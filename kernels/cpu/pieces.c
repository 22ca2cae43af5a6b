#include "kernels/cpu/pieces.h"

#include "protocol/base/util.h"

#ifdef __SSE2__
#include <pmmintrin.h>
#endif

/* A task moves this many bytes, in some tens of microseconds. That is long enough to hide the cost
 * of taking the task and of starting its prefetches. */
#define TASK_COST MIB

struct boundary {
    uint32_t item;
    uint32_t unit;
};

struct schedule {
    const struct cpu_operation *operation;
    struct boundary boundaries[MAX_SLICE_TASKS + 1]; /* task t runs from boundary t up to t + 1 */
};

static uint64_t total_cost(const struct cpu_operation *operation) {
    uint64_t total = 0;
    for (uint32_t item = 0; item < operation->item_count; item++)
        total += operation->size(operation->context, item).cost;
    return total;
}

/* Finds where tasks `first` to `first + count` begin, if each costs `share`. */
static void find_boundaries(struct schedule *schedule, uint64_t share, uint64_t first,
                            uint32_t count) {
    const struct cpu_operation *operation = schedule->operation;
    uint64_t before = 0;
    uint32_t made = 0;
    if (first == 0)
        schedule->boundaries[made++] = (struct boundary){0, 0};
    for (uint32_t item = 0; item < operation->item_count && made <= count; item++) {
        struct item_size size = operation->size(operation->context, item);
        for (; made <= count && (first + made) * share < before + size.cost; made++) {
            double fraction = (double)((first + made) * share - before) / (double)size.cost;
            schedule->boundaries[made] = (struct boundary){item, (uint32_t)(fraction * size.units)};
        }
        before += size.cost;
    }
    while (made <= count)
        schedule->boundaries[made++] = (struct boundary){operation->item_count, 0};
}

static void run_pieces(const struct schedule *schedule, uint32_t task) {
    const struct cpu_operation *operation = schedule->operation;
    struct boundary from = schedule->boundaries[task];
    struct boundary to = schedule->boundaries[task + 1];
    for (uint32_t item = from.item; item <= to.item; item++) {
        uint32_t begin = item == from.item ? from.unit : 0;
        uint32_t end = item == to.item ? to.unit : operation->size(operation->context, item).units;
        if (begin < end)
            operation->run(operation->context, (struct task_piece){item, begin, end, task});
    }
}

#ifdef __SSE2__
enum { FLUSH_SUBNORMALS = _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON };

static uint64_t float_mode(void) {
    return _mm_getcsr();
}

static void set_float_mode(uint64_t mode) {
    _mm_setcsr((unsigned)mode);
}
#elif defined(__aarch64__)
enum { FLUSH_SUBNORMALS = 1 << 24 }; /* FPCR.FZ, which covers both inputs and results */

static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#error "the CPU back end knows how to flush subnormals on x86-64 and aarch64 alone"
#endif

static void run_task(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct schedule *schedule = context;
    if (!schedule->operation->flush_subnormals) {
        run_pieces(schedule, task);
        return;
    }
    uint64_t mode = float_mode();
    set_float_mode(mode | FLUSH_SUBNORMALS);
    run_pieces(schedule, task);
    set_float_mode(mode);
}

bool run_slice(struct pool *pool, const struct cpu_operation *operation, uint32_t *progress) {
    uint64_t total = total_cost(operation);
    uint64_t tasks = max_u64(total / TASK_COST, 1);
    uint32_t count = min_u64(pool_slice(pool, tasks - *progress), MAX_SLICE_TASKS);
    struct schedule schedule;
    schedule.operation = operation;
    find_boundaries(&schedule, divide_up(total, tasks), *progress, count);
    pool_run(pool, count, run_task, &schedule);
    *progress += count;
    return *progress == tasks;
}

void run_in_pieces(struct pool *pool, const struct cpu_operation *operation) {
    for (uint32_t progress = 0; !run_slice(pool, operation, &progress);) {
    }
}
