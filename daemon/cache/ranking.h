/* The eviction rule: a row with a lower rank goes first.
 *
 * A row's rank is the policy's estimate of how soon it will be used, unless a prefetch has told
 * when that will be. Rows that prefetches name go by their next use, the farthest first, as in
 * Belady's algorithm. The other rows of the same model are not needed until after all of those, so
 * they rank below a ceiling, in the policy's order. */
#ifndef EMBC_RANKING_H
#define EMBC_RANKING_H

#include "daemon/cache/policy.h"
#include "daemon/cache/slot.h"

#include <stdbool.h>

/* Ranks outside the range that the policy gives. */
#define RANK_FREE INT32_MIN
#define RANK_WARMEST (INT32_MAX - 1)
#define RANK_HELD INT32_MAX

enum { FORECAST_NUMBERS = 1 << 16, NO_CEILING = 1 << 29 };

/* What both tiers rank their rows by. */
struct ranking {
    struct policy policy;
    /* By a slot's next_use: the rank of the rows that wait for that forecast. It is 0 where there
     * is no such forecast. */
    int32_t use_ranks[FORECAST_NUMBERS];
};

struct table_rule {
    int32_t ceiling;
    bool unsaveable; /* its dirty rows have nowhere to go at present */
};

/* Ranks near the ceiling and above it are squeezed in below it. */
static inline int32_t rank_below(int32_t ceiling, int32_t rank) {
    int32_t knee = ceiling - POLICY_HALF_LIFE;
    return rank > knee ? knee + (rank - knee) / 64 : rank;
}

/* `rules` is by table number. It is NULL while no forecast or rule applies. A free slot is held. */
static inline int32_t rank_of(const struct ranking *ranking, const struct table_rule *rules,
                              const struct slot *slot) {
    int32_t rank = policy_rank(&ranking->policy, slot->heat);
    bool held = slot->pins | (slot->flags & SLOT_LOADING) | !slot->table;
    if (rules) {
        int32_t foreseen = ranking->use_ranks[slot->next_use];
        rank = foreseen ? foreseen : rank_below(rules[slot->table].ceiling, rank);
        held |= rules[slot->table].unsaveable & (slot->dirty != 0);
    }
    rank = slot->flags & SLOT_LOST ? RANK_FREE : rank;
    return held ? RANK_HELD : rank;
}

#endif
