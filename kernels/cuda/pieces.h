/* Dividing one allocation into pieces. Under ASan the gap after each is poisoned, so that an
 * emulated kernel that overruns one is caught as if it had an allocation of its own. */
#ifndef EMBC_CUDA_PIECES_H
#define EMBC_CUDA_PIECES_H

#include "protocol/base/util.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

/* The room that a piece of this size takes, with the gap after it. */
static inline uint64_t piece_bytes(uint64_t bytes) {
    return round_up(bytes + 16, 256);
}

static inline void *piece_at(char *start, uint64_t bytes) {
#ifdef __SANITIZE_ADDRESS__
    ASAN_POISON_MEMORY_REGION(start, piece_bytes(bytes));
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
#endif
    (void)bytes;
    return start;
}

#endif
