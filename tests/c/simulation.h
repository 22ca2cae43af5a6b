/* Streams of keys, and caches without data to run them through, for the policy and the advisor. */
#ifndef EMBC_TESTS_SIMULATION_H
#define EMBC_TESTS_SIMULATION_H

#include "daemon/cache/advisor.h"

enum drift {
    DRIFT_NONE,
    DRIFT_AGEING, /* `pace` new keys a step enter at the top, and push the others down */
    DRIFT_CHURN,  /* each rank goes to another key every `pace` steps, at a moment of its own */
    DRIFT_JUMP,   /* all of them do at once */
};

/* Bounded Zipf over keys 0 to rows - 1; an exponent of 0 is uniform. */
struct traffic {
    uint32_t rows;
    uint32_t keys_per_step;
    double exponent;
    enum drift drift;
    uint32_t pace;
    uint32_t step;
    uint64_t random;
};

/* Distinct keys; key i is named uses[i + 1] - uses[i] times. */
struct distinct_keys {
    uint32_t count;
    uint64_t *keys;
    uint32_t *uses;
};

struct distinct_keys traffic_next(struct traffic *);
struct distinct_keys consecutive_keys(uint32_t first, uint32_t count);
void distinct_keys_free(struct distinct_keys *);

enum eviction {
    EVICT_LRU,    /* exactly */
    EVICT_POLICY, /* as the daemon does, tuned by an advisor */
};

struct simulated_cache {
    enum eviction eviction;
    uint32_t capacity; /* rows */
    uint32_t slot_bytes;
    uint64_t hits;
    uint64_t misses;
    struct policy policy;
    struct advisor *advisor;

    uint32_t *slot_of; /* by key; slots count from 1 */
    struct simulated_slot *slots;
    uint32_t used;
    uint32_t lookup;
    uint32_t hand;
    uint32_t sweep_left;
    uint32_t threshold;
};

struct simulated_cache simulated_cache_new(enum eviction, uint32_t rows, uint32_t capacity,
                                           uint32_t slot_bytes);
void simulated_cache_free(struct simulated_cache *);
void simulated_lookup(struct simulated_cache *, const struct distinct_keys *);

/* Gives all the caches the same lookups. Their hits and misses are then of these steps alone. */
void simulate(struct traffic *, uint32_t steps, struct simulated_cache *caches, uint32_t count);

#endif
