#include "tests/c/simulation.h"

#include "protocol/base/util.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

struct simulated_slot {
    uint32_t key;
    uint32_t lookup; /* the last that named it */
    uint32_t heat;
    uint32_t older, newer; /* a ring through slot 0 */
};

static void *zeroed(size_t count, size_t size) {
    void *block = calloc(count, size);
    assert(block);
    return block;
}

static uint64_t scramble(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

static uint32_t next_key(struct traffic *traffic) {
    double uniform = (double)(scramble(traffic->random += 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
    double power = 1 - traffic->exponent, span = pow(traffic->rows + 1.0, power) - 1;
    uint64_t rank = (uint64_t)pow(span * uniform + 1, 1 / power) - 1, era = 0;
    if (traffic->drift == DRIFT_AGEING)
        rank += (uint64_t)traffic->step * (traffic->rows - traffic->pace);
    else if (traffic->drift == DRIFT_CHURN)
        era = (traffic->step + scramble(rank) % traffic->pace) / traffic->pace;
    else if (traffic->drift == DRIFT_JUMP)
        era = traffic->step / traffic->pace;
    return (uint32_t)((rank + (scramble(era) >> 1)) % traffic->rows * 2654435761 % traffic->rows);
}

struct distinct_keys consecutive_keys(uint32_t first, uint32_t count) {
    struct distinct_keys batch = {count, zeroed(count, sizeof *batch.keys),
                                  zeroed(count + 1, sizeof *batch.uses)};
    for (uint32_t i = 0; i < count; i++) {
        batch.keys[i] = first + i;
        batch.uses[i + 1] = i + 1;
    }
    return batch;
}

struct distinct_keys traffic_next(struct traffic *traffic) {
    struct distinct_keys batch = consecutive_keys(0, traffic->keys_per_step);
    uint32_t *uses = zeroed(traffic->rows, sizeof *uses);
    batch.count = 0;
    for (uint32_t i = 0; i < traffic->keys_per_step; i++) {
        uint32_t key = next_key(traffic);
        if (uses[key]++ == 0)
            batch.keys[batch.count++] = key;
    }
    for (uint32_t i = 0; i < batch.count; i++)
        batch.uses[i + 1] = batch.uses[i] + uses[batch.keys[i]];
    free(uses);
    traffic->step++;
    return batch;
}

void distinct_keys_free(struct distinct_keys *batch) {
    free(batch->keys);
    free(batch->uses);
}

struct simulated_cache simulated_cache_new(enum eviction eviction, uint32_t rows, uint32_t capacity,
                                           uint32_t slot_bytes) {
    struct simulated_cache cache = {
        .eviction = eviction,
        .capacity = capacity,
        .slot_bytes = slot_bytes,
        .advisor = advisor_create((uint64_t)capacity * slot_bytes),
        .slot_of = zeroed(rows, sizeof *cache.slot_of),
        .slots = zeroed(capacity + 1, sizeof *cache.slots),
    };
    assert(cache.advisor);
    policy_init(&cache.policy);
    return cache;
}

void simulated_cache_free(struct simulated_cache *cache) {
    advisor_destroy(cache->advisor);
    free(cache->slot_of);
    free(cache->slots);
}

static int compare_ranks(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

static void sample_threshold(struct simulated_cache *cache) {
    int32_t ranks[256];
    uint32_t count = 0;
    for (uint64_t i = 0; count < COUNT_OF(ranks); i++) {
        const struct simulated_slot *slot =
            &cache->slots[1 + scramble(i << 32 | cache->hand) % cache->capacity];
        if (slot->lookup != cache->lookup)
            ranks[count++] = policy_rank(&cache->policy, slot->heat);
    }
    qsort(ranks, count, sizeof *ranks, compare_ranks);
    cache->threshold = cache->policy.clock + (uint32_t)ranks[count / 16];
    cache->sweep_left = cache->capacity / 8 + 1;
}

static uint32_t choose_victim(struct simulated_cache *cache) {
    if (cache->eviction == EVICT_LRU)
        return cache->slots[0].newer;
    for (;;) {
        if (cache->sweep_left == 0)
            sample_threshold(cache);
        cache->sweep_left--;
        cache->hand = cache->hand % cache->capacity + 1;
        const struct simulated_slot *slot = &cache->slots[cache->hand];
        if (slot->lookup != cache->lookup && policy_rank(&cache->policy, slot->heat) <=
                                                 policy_rank(&cache->policy, cache->threshold))
            return cache->hand;
    }
}

static void touch(struct simulated_cache *cache, uint32_t at, uint32_t uses) {
    struct simulated_slot *slots = cache->slots, *slot = &slots[at];
    if (slot->lookup) {
        slots[slot->older].newer = slot->newer;
        slots[slot->newer].older = slot->older;
    }
    slot->older = slots[0].older;
    slot->newer = 0;
    slots[slot->older].newer = slots[0].older = at;
    slot->lookup = cache->lookup;
    slot->heat = policy_touch(&cache->policy, slot->heat, uses);
}

static uint32_t bring_in(struct simulated_cache *cache, uint32_t key) {
    uint32_t at = cache->used < cache->capacity ? ++cache->used : choose_victim(cache);
    struct simulated_slot *slot = &cache->slots[at];
    if (slot->lookup)
        cache->slot_of[slot->key] = 0;
    slot->key = key;
    slot->heat = policy_fresh(&cache->policy);
    return cache->slot_of[key] = at;
}

void simulated_lookup(struct simulated_cache *cache, const struct distinct_keys *batch) {
    assert(batch->count <= cache->capacity);
    cache->lookup++;
    policy_advance(&cache->policy, batch->count, cache->capacity);
    /* Hits come first, so that none of them is evicted for a miss. */
    for (uint32_t i = 0; i < batch->count; i++) {
        uint32_t at = cache->slot_of[batch->keys[i]];
        if (at)
            touch(cache, at, batch->uses[i + 1] - batch->uses[i]);
        cache->hits += at != 0;
        cache->misses += at == 0;
    }
    for (uint32_t i = 0; i < batch->count; i++)
        if (!cache->slot_of[batch->keys[i]])
            touch(cache, bring_in(cache, (uint32_t)batch->keys[i]),
                  batch->uses[i + 1] - batch->uses[i]);
    if (cache->eviction == EVICT_POLICY) {
        advisor_observe(cache->advisor, 1, cache->slot_bytes, batch->keys, batch->uses,
                        batch->count);
        advisor_end_lookup(cache->advisor, &cache->policy);
    }
}

void simulate(struct traffic *traffic, uint32_t steps, struct simulated_cache *caches,
              uint32_t count) {
    for (uint32_t c = 0; c < count; c++)
        caches[c].hits = caches[c].misses = 0;
    for (uint32_t step = 0; step < steps; step++) {
        struct distinct_keys batch = traffic_next(traffic);
        for (uint32_t c = 0; c < count; c++)
            simulated_lookup(&caches[c], &batch);
        distinct_keys_free(&batch);
    }
}
