/* What memory allows: loops that only read and rewrite rows, with the daemon's thread pool and huge
 * pages, and with prefetching. They are told the distinct rows, and compute nothing. */
#include "kernels/pool.h"
#include "protocol/base/memory.h"
#include "tests/bench/native.h"

#include <string.h>

enum { LINE_BYTES = 64, TASK_ROWS = 1024, TOUCH_ROWS = 8 };

typedef uint32_t words __attribute__((vector_size(32)));

#ifdef __x86_64__
#define WIDEST __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST
#endif

struct memory_floor {
    struct pool *pool;
    char *memory;
    size_t row_count;
    size_t row_bytes;
    size_t weight_bytes;
    size_t bytes_in_flight;
    const uint64_t *rows;
    size_t count;
};

EXPORTED struct memory_floor *floor_open(size_t row_count, size_t row_bytes, size_t weight_bytes,
                                         size_t threads) {
    struct memory_floor *f = allocated(calloc(1, sizeof *f));
    *f = (struct memory_floor){NULL, allocated(memory_map(row_count * row_bytes)), row_count,
                               row_bytes, .weight_bytes = weight_bytes};
    memset(f->memory, 1, row_count * row_bytes);
    MUST(pool_create(threads, &f->pool, &error));
    return f;
}

EXPORTED void floor_close(struct memory_floor *f) {
    pool_destroy(f->pool);
    memory_unmap(f->memory, f->row_count * f->row_bytes);
    free(f);
}

static inline __attribute__((always_inline)) void visit(const struct memory_floor *f, uint32_t task,
                                                        size_t bytes, bool rewrite) {
    char *memory = f->memory;
    const uint64_t *rows = f->rows;
    size_t stride = f->row_bytes;
    size_t ahead = 1 + f->bytes_in_flight / bytes;
    size_t end = min_u64((task + (size_t)1) * TASK_ROWS, f->count);
    words seen = {0};
    for (size_t i = (size_t)task * TASK_ROWS; i < end; i++) {
        /* As the update kernel does, so that walks of the page tables overlap. */
        size_t touched = i + ahead + TOUCH_ROWS;
        for (size_t n = touched; i % TOUCH_ROWS == 0 && n < min_u64(touched + TOUCH_ROWS, end);
             n++) {
            __builtin_prefetch(memory + rows[n] * stride, 0, 2);
            __builtin_prefetch(memory + rows[n] * stride + bytes - 1, 0, 2);
        }
        const char *later = memory + rows[min_u64(i + ahead, end - 1)] * stride;
        char *row = memory + rows[i] * stride;
        for (size_t at = 0; at < bytes; at += LINE_BYTES) {
            __builtin_prefetch(later + at, 0, 2);
            words *line = (words *)(row + at);
            if (rewrite) {
                line[0] += 1;
                line[1] += 1;
            } else {
                seen ^= line[0] ^ line[1];
            }
        }
    }
    volatile words kept = seen;
    (void)kept;
}

WIDEST static void read_weights(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct memory_floor *f = context;
    visit(f, task, f->weight_bytes, false);
}

WIDEST static void rewrite_rows(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct memory_floor *f = context;
    visit(f, task, f->row_bytes, true);
}

/* Reads the weights of each row once, and then reads and rewrites each whole row once. */
EXPORTED void floor_step(struct memory_floor *f, const uint64_t *rows, size_t count,
                         size_t bytes_in_flight) {
    f->rows = rows;
    f->count = count;
    f->bytes_in_flight = bytes_in_flight;
    pool_run(f->pool, divide_up(count, TASK_ROWS), read_weights, f);
    pool_run(f->pool, divide_up(count, TASK_ROWS), rewrite_rows, f);
}
