/* Whether a lookup is the one that a prefetch announced. */
#include "daemon/cache/hash.h"
#include "daemon/plan/plan.h"

#include <string.h>

enum { DIGEST_KEYS = 8 }; /* of each feature, from its first to its last */

uint64_t plan_digest(const struct plan_source *sources, uint32_t count) {
    uint64_t digest = count;
    for (const struct plan_source *source = sources; source < sources + count; source++) {
        digest = hash_key((uintptr_t)source->table + source->pooling, digest);
        digest = hash_key((uint64_t)source->key_count << 32 | source->bag_count, digest);
        for (uint64_t i = 0; source->key_count && i < DIGEST_KEYS; i++)
            digest =
                hash_key(source->keys[i * (source->key_count - 1) / (DIGEST_KEYS - 1)], digest);
    }
    return digest;
}

static bool same_shapes(const struct plan_comparison *comparison) {
    if (comparison->count != comparison->plan->batch.feature_count)
        return false;
    for (uint32_t i = 0; i < comparison->count; i++) {
        struct plan_source ours = plan_feature(comparison->plan, i);
        const struct plan_source *theirs = &comparison->sources[i];
        if (ours.table != theirs->table || ours.pooling != theirs->pooling ||
            ours.key_count != theirs->key_count || ours.bag_count != theirs->bag_count ||
            !ours.weights != !theirs->weights)
            return false;
    }
    return true;
}

static bool same_keys(const struct key_piece *piece, const struct plan_source *ours,
                      const struct plan_source *theirs) {
    size_t count = piece->end - piece->begin;
    if (!count)
        return true;
    if (ours->weights && memcmp((const char *)(ours->weights + piece->begin),
                                theirs->weights + piece->begin, count * sizeof(float)) != 0)
        return false;
    return memcmp(ours->keys + piece->begin, theirs->keys + piece->begin,
                  count * sizeof(uint64_t)) == 0;
}

static void compare_piece(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct plan_comparison *comparison = context;
    if (comparison->differs)
        return;
    const struct key_piece *piece = &comparison->plan->pieces[index];
    struct plan_source ours = plan_feature(comparison->plan, piece->feature);
    const struct plan_source *theirs = &comparison->sources[piece->feature];
    int64_t differing = 0;
    for (size_t i = piece->first_bag; ours.pooling != EMBC_NONE && i <= piece->end_bag; i++)
        differing |= theirs->offsets[i] ^ ours.checked_offsets[i];
    if (differing || !same_keys(piece, &ours, theirs))
        comparison->differs = true;
}

bool plan_compare(struct pool *pool, struct plan_comparison *comparison) {
    const struct plan *plan = comparison->plan;
    if (!comparison->progress && !same_shapes(comparison))
        comparison->differs = true;
    return comparison->differs ||
           pool_spread_in_turns(pool, &comparison->progress, plan->piece_count,
                                ((uint64_t)plan->batch.key_count + plan->batch.offset_count) / 6,
                                compare_piece, comparison);
}
