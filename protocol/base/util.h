/* Small arithmetic, and the clock. */
#ifndef EMBC_UTIL_H
#define EMBC_UTIL_H

#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)

static inline uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t divide_up(uint64_t value, uint64_t unit) {
    return (value + unit - 1) / unit;
}

static inline uint64_t round_up(uint64_t value, uint64_t unit) {
    return divide_up(value, unit) * unit;
}

/* The smallest n with 2^n >= value. */
static inline unsigned log2_up(uint64_t value) {
    return value <= 1 ? 0 : 64 - (unsigned)__builtin_clzll(value - 1);
}

/* It fetches into the second-level cache, which can have more lines on their way than the first.
 * GCC takes a function that only prefetches for one with no effect, and drops the calls to it. The
 * empty asm prevents that. */
static inline void prefetch_line(const void *address) {
    __builtin_prefetch(address, 0, 2);
    __asm__ volatile("");
}

/* It also takes the line from other cores' caches. GCC emits that only for chosen CPUs, though any
 * x86-64 accepts it. */
static inline void prefetch_to_write(const void *address) {
#ifdef __x86_64__
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
    __asm__ volatile("");
#endif
}

/* Adds to a count that other threads add to meanwhile, and that none reads until they have all
 * finished. It wraps, so it can also subtract. */
static inline void shared_add(uint64_t *count, uint64_t amount) {
    __atomic_add_fetch(count, amount, __ATOMIC_RELAXED);
}

static inline uint64_t monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

#endif
