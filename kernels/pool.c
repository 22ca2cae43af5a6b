#include "kernels/pool.h"

#include "kernels/machine.h"
#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A request calls pool_run() several times in quick succession. Idle workers spin for this long,
 * because waking a thread costs more than the gaps between the calls. */
enum { SPIN_NS = 150 * 1000 };

/* Each thread starts on its own range of tasks, since neighbouring tasks share data, and then
 * steals from the others.
 */
struct worker {
    struct pool *pool;
    pthread_t thread;
    uint32_t index;
    uint32_t end; /* of its range */
    /* Tasks of its range not yet taken. Whoever takes one sees `end`, `task` and `context`, which
     * stay until `unfinished` is 0. */
    _Atomic uint32_t untaken;
    char apart[128]; /* padding against false sharing with the next worker */
};

struct pool {
    _Atomic uint32_t unfinished;
    pool_task *task;
    void *context;

    _Atomic uint32_t round; /* workers sleep on it */
    _Atomic uint32_t sleepers;
    atomic_bool caller_sleeps; /* on `unfinished` */
    atomic_bool stopping;
    uint64_t turn_ends_ns;
    uint32_t threads;
    uint32_t started;
    struct worker workers[];
};

static void futex(_Atomic uint32_t *word, int operation, uint32_t value) {
    syscall(SYS_futex, word, operation, value, NULL, NULL, 0);
}

/* Spins while the word has the value, and says whether it changed. Yielding keeps a trainer that
 * shares the CPU from waiting behind the spin. */
static bool spin_while(_Atomic uint32_t *word, uint32_t value) {
    uint64_t deadline = monotonic_ns() + SPIN_NS;
    while (*word == value) {
        if (monotonic_ns() > deadline)
            return false;
        sched_yield();
    }
    return true;
}

static void take_run(struct pool *pool, struct worker *owner, uint32_t thread) {
    uint32_t left = owner->untaken;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&owner->untaken, &left, left - 1))
            continue;
        pool->task(pool->context, owner->end - left, thread);
        if (--pool->unfinished == 0 && pool->caller_sleeps)
            futex(&pool->unfinished, FUTEX_WAKE_PRIVATE, 1);
        left = owner->untaken;
    }
}

static void take_tasks(struct pool *pool, uint32_t thread) {
    for (uint32_t i = 0; i < pool->threads; i++)
        take_run(pool, &pool->workers[(thread + i) % pool->threads], thread);
}

static void *work(void *argument) {
    struct worker *worker = argument;
    struct pool *pool = worker->pool;
    pthread_setname_np(pthread_self(), "embc-pool");
    for (;;) {
        uint32_t round = pool->round;
        if (pool->stopping)
            return NULL;
        take_tasks(pool, worker->index);
        if (spin_while(&pool->round, round))
            continue;
        pool->sleepers++;
        futex(&pool->round, FUTEX_WAIT_PRIVATE, round);
        pool->sleepers--;
    }
}

embc_status pool_create(uint32_t threads, struct pool **created, embc_error *error) {
    if (threads == 0)
        threads = machine_cpus();
    struct pool *pool = memory_new(1, sizeof *pool + threads * sizeof pool->workers[0]);
    if (!pool)
        return FAIL_NO_MEMORY(error, "the thread pool");
    pool->threads = threads;
    pool->turn_ends_ns = UINT64_MAX;
    for (pool->started = 1; pool->started < threads; pool->started++) {
        struct worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        worker->index = pool->started;
        int code = pthread_create(&worker->thread, NULL, work, worker);
        if (code != 0) {
            pool_destroy(pool);
            return FAIL(error, EMBC_NO_MEMORY, "cannot start %u threads: %s", threads,
                        strerror(code));
        }
    }
    *created = pool;
    return EMBC_OK;
}

void pool_destroy(struct pool *pool) {
    if (!pool)
        return;
    pool->stopping = true;
    pool->round++;
    futex(&pool->round, FUTEX_WAKE_PRIVATE, INT_MAX);
    for (uint32_t i = 1; i < pool->started; i++)
        pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}

uint32_t pool_threads(const struct pool *pool) {
    return pool->threads;
}

/* Threads idle for half a task at the end of a slice, so each gets many. No slice is short. */
uint32_t pool_slice(const struct pool *pool, uint64_t left) {
    enum { THREAD_TASKS = 32, FEWEST_TASKS = 128 };
    uint64_t tasks =
        fault_sabotaged("turns") ? 1 : max_u64(THREAD_TASKS * pool->threads, FEWEST_TASKS);
    return (uint32_t)(left < 2 * tasks ? left : tasks);
}

void pool_begin_turn(struct pool *pool) {
    enum { TURN_NS = 500 * 1000 };
    pool->turn_ends_ns = fault_sabotaged("turns") ? 0 : monotonic_ns() + TURN_NS;
}

bool pool_turn_is_over(const struct pool *pool) {
    return monotonic_ns() > pool->turn_ends_ns;
}

void pool_run(struct pool *pool, uint32_t count, pool_task *task, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (uint32_t i = 0; i < count; i++)
            task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->unfinished = count;
    for (uint32_t i = 0, begin = 0; i < pool->threads; begin = pool->workers[i++].end) {
        pool->workers[i].end = (uint32_t)divide_up((uint64_t)(i + 1) * count, pool->threads);
        pool->workers[i].untaken = pool->workers[i].end - begin;
    }
    pool->round++;
    if (pool->sleepers)
        futex(&pool->round, FUTEX_WAKE_PRIVATE, count - 1);
    take_tasks(pool, 0);
    for (uint32_t left; (left = pool->unfinished) != 0;) {
        if (spin_while(&pool->unfinished, left))
            continue;
        pool->caller_sleeps = true;
        futex(&pool->unfinished, FUTEX_WAIT_PRIVATE, left);
        pool->caller_sleeps = false;
    }
}
