/* server.request_memory: the account of what shared buffers, plans and tickets take, and the blocks
 * that plans are made of. Blocks are recycled, since fresh pages cost more than making a plan. */
#ifndef EMBC_BUDGET_H
#define EMBC_BUDGET_H

#include "protocol/base/error.h"
#include "protocol/base/util.h"

#include <stddef.h>

enum { IDLE_BLOCKS = 32, BLOCK_ALIGNMENT = 64 };

struct block {
    char *bytes;
    size_t size;
};

struct budget {
    uint64_t limit;
    uint64_t used;
    /* Frees one thing that is held only for speed, and says whether there was one. For bytes that
     * are `optional`, it frees only what is worth less than a prefetch. */
    bool (*shed)(void *context, bool optional);
    void *shed_context;
    struct block idle[IDLE_BLOCKS]; /* oldest first */
    uint32_t idle_count;
    uint64_t idle_bytes;
};

/* One model's part. It may take seven eighths of what the other models leave, so that a new client
 * always finds some room. */
struct account {
    struct budget *budget;
    uint64_t used;
};

/* Charges the account. Where there is no room, it has things shed.
 * `what` is for the message: "this buffer". */
embc_status budget_take(struct account *, uint64_t bytes, bool optional, const char *what,
                        embc_error *);
void budget_give(struct account *, uint64_t bytes);

/* A block's contents are undefined. Giving back one that was never taken does nothing. */
embc_status block_take(struct account *, size_t size, bool optional, struct block *, embc_error *);
void block_give(struct account *, struct block *);

/* Lays an array out in a block, at the next multiple of BLOCK_ALIGNMENT from `at` on. */
static inline void *block_carve(uintptr_t *at, uint64_t count, size_t size) {
    uintptr_t start = round_up(*at, BLOCK_ALIGNMENT);
    *at = start + count * size;
    return (void *)start;
}

void budget_free_idle(struct budget *);

#endif
