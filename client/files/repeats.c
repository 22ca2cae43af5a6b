/* Each pass puts the keys of one range of hashes into a hash set. */
#include "client/files/repeats.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <inttypes.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum { KEYS_PER_PASS = 1 << 23, PIECE_KEYS = 4096 };

struct key_set {
    uint64_t *slots; /* 0 where there is no key */
    uint64_t mask;
    bool has_zero;
    uint64_t seed; /* no file can be made to overfill one pass */
    uint64_t pass;
    uint64_t pass_count;
};

/* Returns false if it was there. */
static bool insert(struct key_set *seen, uint64_t key) {
    uint64_t hash = XXH3_64bits_withSeed(&key, sizeof key, seen->seed);
    if ((hash >> 32) * seen->pass_count >> 32 != seen->pass)
        return true;
    if (!key)
        return !seen->has_zero && (seen->has_zero = true);
    while (seen->slots[hash & seen->mask] && seen->slots[hash & seen->mask] != key)
        hash++;
    bool is_new = !seen->slots[hash & seen->mask];
    seen->slots[hash & seen->mask] = key;
    return is_new;
}

static embc_status run_pass(struct tensor_set *set, const struct named_tensor *keys,
                            struct key_set *seen, embc_error *error) {
    uint64_t piece[PIECE_KEYS], rows = keys->tensor->rows;
    for (uint64_t first = 0; first < rows; first += PIECE_KEYS) {
        size_t count = min_u64(PIECE_KEYS, rows - first);
        TRY(tensor_set_read(set, keys, first, count, piece, error));
        for (size_t i = 0; i < count; i++)
            if (!insert(seen, piece[i]))
                return FAIL(error, EMBC_INVALID,
                            "%s: key %" PRId64 " is repeated, at %s[%" PRIu64 "]", keys->file->path,
                            (int64_t)piece[i], keys->name, first + i);
    }
    return EMBC_OK;
}

embc_status check_no_repeats(struct tensor_set *set, const struct named_tensor *keys,
                             embc_error *error) {
    uint64_t rows = keys->tensor->rows, slots = 2ULL << log2_up(min_u64(rows, KEYS_PER_PASS));
    struct key_set seen = {
        .mask = slots - 1, .seed = monotonic_ns(), .pass_count = divide_up(rows, KEYS_PER_PASS)};
    embc_status status = EMBC_OK;
    for (; !status && seen.pass < seen.pass_count; seen.pass++) {
        if (!(seen.slots = memory_map(slots * sizeof *seen.slots)))
            return FAIL_NO_MEMORY(error, "keys");
        status = run_pass(set, keys, &seen, error);
        memory_unmap(seen.slots, slots * sizeof *seen.slots);
    }
    return status;
}
