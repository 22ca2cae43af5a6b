#include "daemon/cache/victims.h"

#include "protocol/base/util.h"

#include <stdatomic.h>

enum { SAMPLES = 128, USUAL_QUANTILE = SAMPLES / 16, BLOCK_CHUNKS = 32 };

uint32_t victims_begin(struct victims *victims, const struct row_class *class) {
    victims->count = 0;
    victims->slot_bytes = class->slot_bytes;
    uint32_t most = (uint32_t)min_u64(victims->capacity, victims->most_bytes / class->slot_bytes);
    return most ? most : 1;
}

/* ---- The threshold ---- */

uint32_t victims_random_below(struct cache *cache, uint32_t bound) {
    return (uint32_t)((hash_key(++cache->random, 0) >> 32) * bound >> 32);
}

static uint64_t shortfall_of(const struct row_class *class) {
    return class->wanted - min_u64(class->wanted, class->free_count);
}

/* Which of the sampled ranks is the threshold, so that one turn of the hand finds enough. */
static uint32_t quantile_for(const struct row_class *class) {
    uint64_t quantile = shortfall_of(class) * SAMPLES / class->slot_count + 2;
    return (uint32_t)min_u64(max_u64(USUAL_QUANTILE, quantile), SAMPLES - 1);
}

int32_t victims_threshold(struct cache *cache, const struct row_class *class, int32_t free_rank) {
    const struct slot *samples[SAMPLES];
    for (uint32_t i = 0; i < SAMPLES; i++) {
        uint32_t number = class->chunks[victims_random_below(cache, class->chunk_count)];
        samples[i] = &cache->slots[number * CHUNK_SLOTS +
                                   victims_random_below(cache, cache->chunks[number].slot_count)];
        prefetch_line(samples[i]);
    }
    /* An insertion sort that keeps only the lowest ranks, up to the one that is wanted. */
    uint32_t last = quantile_for(class);
    int32_t lowest[SAMPLES];
    for (uint32_t i = 0; i < SAMPLES; i++) {
        int32_t rank =
            samples[i]->table ? rank_of(cache->ranking, cache->rules, samples[i]) : free_rank;
        uint32_t at = (uint32_t)min_u64(i, last);
        if (i > last && rank >= lowest[last])
            continue;
        for (; at > 0 && lowest[at - 1] > rank; at--)
            lowest[at] = lowest[at - 1];
        lowest[at] = rank;
    }
    return lowest[last];
}

/* ---- The hand ---- */

struct hand_sweep {
    const struct cache *cache;
    const struct row_class *class;
    int32_t threshold;
    uint32_t first_page;
    uint32_t *victims;
    uint32_t wanted;
    uint32_t block_chunks;
    _Atomic uint64_t passed; /* chunks that tasks have taken, from the hand on */
    _Atomic uint64_t found;  /* it can end above `wanted` */
};

static inline __attribute__((always_inline)) uint32_t list_chunk(const struct hand_sweep *sweep,
                                                                 const struct table_rule *rules,
                                                                 uint32_t number,
                                                                 uint32_t *restrict list) {
    const struct ranking *ranking = sweep->cache->ranking;
    const struct slot *slots = sweep->cache->slots;
    int32_t threshold = sweep->threshold;
    uint32_t count = 0;
    uint32_t end = number * CHUNK_SLOTS + sweep->cache->chunks[number].slot_count;
    for (uint32_t slot = number * CHUNK_SLOTS; slot < end; slot++) {
        list[count] = slot;
        count += rank_of(ranking, rules, &slots[slot]) <= threshold;
    }
    return count;
}

/* Blocks are taken in the order of the hand, whichever task runs, so that it skips none. */
static void sweep_block(void *context, uint32_t index, uint32_t thread) {
    (void)index, (void)thread;
    struct hand_sweep *sweep = context;
    const struct row_class *class = sweep->class;
    const struct table_rule *rules = sweep->cache->rules;
    if (sweep->found >= sweep->wanted)
        return;
    uint64_t first = atomic_fetch_add(&sweep->passed, sweep->block_chunks);
    uint32_t list[BLOCK_CHUNKS * CHUNK_SLOTS + 1];
    uint32_t count = 0;
    for (uint64_t i = first; i < min_u64(first + sweep->block_chunks, class->chunk_count); i++) {
        uint32_t number = class->chunks[(class->hand + i) % class->chunk_count];
        if (sweep->cache->chunks[number].page + class->span_pages > sweep->first_page)
            count += rules ? list_chunk(sweep, rules, number, list + count)
                           : list_chunk(sweep, NULL, number, list + count);
    }
    uint64_t at = atomic_fetch_add(&sweep->found, count);
    if (at < sweep->wanted)
        memcpy(sweep->victims + at, list, min_u64(count, sweep->wanted - at) * sizeof *list);
}

/* Lists rows at or below the threshold, in one turn of the hand at most. */
static void sweep(struct cache *cache, struct row_class *class, int32_t threshold,
                  uint32_t first_page, uint32_t wanted, struct victims *victims) {
    struct hand_sweep sweep = {cache,
                               class,
                               threshold,
                               first_page,
                               victims->slots,
                               wanted,
                               .block_chunks =
                                   (uint32_t)min_u64(wanted / BLOCK_CHUNKS + 1, BLOCK_CHUNKS)};
    /* A first round nearly always finds enough. Blocks that are not needed cost nothing. */
    uint64_t chunks = divide_up(2 * (uint64_t)wanted * SAMPLES / USUAL_QUANTILE,
                                min_u64(class->span_slots, CHUNK_SLOTS));
    for (; sweep.found < wanted && sweep.passed < class->chunk_count; chunks *= 2) {
        chunks = min_u64(chunks, class->chunk_count - sweep.passed);
        pool_spread(cache->pool, (uint32_t)divide_up(chunks, sweep.block_chunks),
                    chunks * CHUNK_SLOTS / 2, sweep_block, &sweep);
    }
    class->hand =
        (uint32_t)((class->hand + min_u64(sweep.passed, class->chunk_count)) % class->chunk_count);
    victims->count = (uint32_t)min_u64(sweep.found, wanted);
}

void victims_of_class(struct cache *cache, struct row_class *class, struct victims *victims) {
    uint64_t most = victims_begin(victims, class);
    uint64_t shortfall = shortfall_of(class);
    if (!class->slot_count || !shortfall)
        return;
    int32_t threshold = victims_threshold(cache, class, RANK_HELD);
    /* The rounds that a large shortfall needs are of equal size. */
    sweep(cache, class, threshold < RANK_WARMEST ? threshold : RANK_WARMEST, 0,
          (uint32_t)divide_up(shortfall, (shortfall - 1) / most + 1), victims);
}

void victims_from_page(struct cache *cache, struct row_class *class, uint32_t first_page,
                       struct victims *victims) {
    uint32_t most = victims_begin(victims, class);
    if (class->slot_count > class->free_count)
        sweep(cache, class, RANK_WARMEST, first_page, most, victims);
}
