#include "kernels/pool.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A request is several rounds in quick succession, and waking a thread costs more than the gaps. */
enum { SPIN_NS = 150 * 1000 };

struct worker {
    struct pool *pool;
    pthread_t thread;
    uint32_t index;
};

struct pool {
    /* Tasks not yet taken. Whoever takes one sees `task`, `context` and `count`, which stay until
     * `unfinished` is 0. */
    _Atomic int64_t untaken;
    _Atomic uint32_t unfinished;
    pool_task *task;
    void *context;
    uint32_t count;

    _Atomic uint32_t round; /* workers sleep on it */
    _Atomic uint32_t sleepers;
    atomic_bool caller_sleeps; /* on `unfinished` */
    atomic_bool stopping;
    uint32_t threads;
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

static void take_tasks(struct pool *pool, uint32_t thread) {
    int64_t left = pool->untaken;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool->untaken, &left, left - 1))
            continue;
        pool->task(pool->context, pool->count - (uint32_t)left, thread);
        if (--pool->unfinished == 0 && pool->caller_sleeps)
            futex(&pool->unfinished, FUTEX_WAKE_PRIVATE, 1);
        left = pool->untaken;
    }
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

/* The CPUs' worth of time that a cgroup v2 quota allows, or UINT32_MAX. */
static uint32_t quota_cpus(void) {
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file)
        return UINT32_MAX;
    char line[64] = "";
    char *rest = fgets(line, sizeof line, file);
    fclose(file);
    uint64_t quota = strtoull(line, &rest, 10);
    uint64_t period = strtoull(rest, NULL, 10);
    return quota && period ? (uint32_t)divide_up(quota, period) : UINT32_MAX;
}

uint32_t pool_default_threads(void) {
    cpu_set_t cpus;
    long count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus)
                                                               : sysconf(_SC_NPROCESSORS_ONLN);
    return (uint32_t)min_u64(count > 0 ? (uint64_t)count : 1, quota_cpus());
}

embc_status pool_create(uint32_t threads, struct pool **created, embc_error *error) {
    if (threads == 0)
        threads = pool_default_threads();
    struct pool *pool = memory_new(1, sizeof *pool + threads * sizeof pool->workers[0]);
    if (!pool)
        return FAIL_NO_MEMORY(error, "the thread pool");
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        struct worker *worker = &pool->workers[pool->threads];
        *worker = (struct worker){.pool = pool, .index = pool->threads};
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
    for (uint32_t i = 1; i < pool->threads; i++)
        pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}

uint32_t pool_threads(const struct pool *pool) {
    return pool->threads;
}

void pool_run(struct pool *pool, uint32_t count, pool_task *task, void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (uint32_t i = 0; i < count; i++)
            task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    pool->unfinished = count;
    pool->untaken = count;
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
