#include "daemon/plan/budget.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>
#include <string.h>

enum { MAPPED_BYTES = 128 * 1024, MAX_IDLE_BYTES = 256 << 20 };

static struct block take_idle(struct budget *budget, uint32_t at) {
    struct block block = budget->idle[at];
    budget->idle_count--;
    memmove(&budget->idle[at], &budget->idle[at + 1], (budget->idle_count - at) * sizeof block);
    budget->idle_bytes -= block.size;
    return block;
}

static void trim_idle(struct budget *budget, uint32_t most_blocks) {
    uint64_t most = min_u64(MAX_IDLE_BYTES, budget->limit - min_u64(budget->limit, budget->used));
    while (budget->idle_count > most_blocks || budget->idle_bytes > most) {
        struct block block = take_idle(budget, 0);
        memory_unmap(block.bytes, block.size);
    }
}

void budget_free_idle(struct budget *budget) {
    trim_idle(budget, 0);
}

static uint64_t allowance(const struct account *account) {
    const struct budget *budget = account->budget;
    uint64_t left_by_others = budget->limit - min_u64(budget->limit, budget->used - account->used);
    uint64_t share = left_by_others - left_by_others / 8;
    return share - min_u64(share, account->used);
}

static embc_status charge(struct account *account, uint64_t bytes, bool optional, const char *what,
                          embc_error *error) {
    struct budget *budget = account->budget;
    while (bytes > allowance(account)) {
        if (bytes > budget->limit || !budget->shed(budget->shed_context, optional))
            return FAIL(error, EMBC_LIMIT,
                        "%s needs %s, and server.request_memory (%s) has %s left for this model; "
                        "release tickets and outputs, or raise it",
                        what, size_text(bytes).text, size_text(budget->limit).text,
                        size_text(allowance(account)).text);
    }
    account->used += bytes;
    budget->used += bytes;
    return EMBC_OK;
}

embc_status budget_take(struct account *account, uint64_t bytes, bool optional, const char *what,
                        embc_error *error) {
    TRY(charge(account, bytes, optional, what, error));
    trim_idle(account->budget, IDLE_BLOCKS);
    return EMBC_OK;
}

void budget_give(struct account *account, uint64_t bytes) {
    account->used -= bytes;
    account->budget->used -= bytes;
}

embc_status block_take(struct account *account, size_t size, bool optional, struct block *block,
                       embc_error *error) {
    struct budget *budget = account->budget;
    /* Few distinct sizes, so that the next batch's block is the same. */
    if (size >= MAPPED_BYTES)
        size = round_up(size, (size_t)1 << (log2_up(size) - 3));
    TRY(charge(account, size, optional, "this request's plan", error));
    *block = (struct block){.size = size};
    for (uint32_t at = budget->idle_count; !block->bytes && at-- > 0;)
        if (budget->idle[at].size == size)
            *block = take_idle(budget, at);
    trim_idle(budget, IDLE_BLOCKS);
    if (!block->bytes)
        block->bytes = size >= MAPPED_BYTES ? memory_map(size) : memory_resize(NULL, size, 1);
    if (block->bytes)
        return EMBC_OK;
    budget_give(account, size);
    return FAIL_NO_MEMORY(error, "this request's plan");
}

void block_give(struct account *account, struct block *block) {
    if (!block->bytes)
        return;
    struct budget *budget = account->budget;
    budget_give(account, block->size);
    if (block->size < MAPPED_BYTES) {
        free(block->bytes);
    } else {
        trim_idle(budget, IDLE_BLOCKS - 1);
        budget->idle[budget->idle_count++] = *block;
        budget->idle_bytes += block->size;
        trim_idle(budget, IDLE_BLOCKS);
    }
    *block = (struct block){0};
}
