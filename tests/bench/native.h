/* For C code that the benchmarks call through native.py. */
#ifndef EMBC_BENCH_NATIVE_H
#define EMBC_BENCH_NATIVE_H

#include "protocol/base/types.h"
#include "protocol/base/util.h"

#include <stdio.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))

/* `call` reports into `error`. A benchmark has no use for a failure. */
#define MUST(call)                                                                                 \
    do {                                                                                           \
        embc_error error;                                                                          \
        if ((call) != EMBC_OK) {                                                                   \
            fprintf(stderr, "%s\n", error.message);                                                \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

static inline void *allocated(void *block) {
    if (!block) {
        fputs("out of memory\n", stderr);
        abort();
    }
    return block;
}

static inline double seconds_since(uint64_t start_ns) {
    return (double)(monotonic_ns() - start_ns) / 1e9;
}

#endif
