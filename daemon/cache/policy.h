/* The eviction policy: how much a row is worth keeping, in the 32 bits that a slot has for it.
 *
 * It is LRFU (Lee et al., 2001): a row's worth is the count of its uses, each of which fades with a
 * half-life. A long half-life keeps the rows that are used most, and lets a scan pass through; a
 * short one keeps those used last, and follows popularity that drifts. The advisor chooses between
 * them.
 *
 * A slot holds its row's heat: the logarithm of that count, plus a clock that counts half-lives.
 * So all rows fade as the clock moves, and none has to be visited. The inline functions only read
 * the policy, and any thread may call them while it is not being changed. */
#ifndef EMBC_POLICY_H
#define EMBC_POLICY_H

#include <stdint.h>
#include <string.h>

enum {
    POLICY_HALF_LIFE_BITS = 16, /* of fraction in a heat, a rank and the clock */
    POLICY_HALF_LIFE = 1 << POLICY_HALF_LIFE_BITS,
    /* Counts stop here, so that yesterday's favourite does not linger. */
    POLICY_HOTTEST = 8 * POLICY_HALF_LIFE,
    /* A count that is lost in the rounding when one use is added. */
    POLICY_NEGLIGIBLE = -32 * POLICY_HALF_LIFE,
};

struct policy {
    uint32_t clock;   /* wraps */
    double remainder; /* of a tick, so that small lookups in a large cache add up */
    double half_life; /* in bytes looked up, as a multiple of the capacity */
};

void policy_init(struct policy *);

/* Call once before each lookup, with the slot bytes of its distinct rows. */
void policy_advance(struct policy *, uint64_t touched_bytes, uint64_t capacity_bytes);

/* A difference in rank that is worth moving a page from one row size to another. */
int32_t policy_margin(const struct policy *);

/* The rank of a row that is used once each time that `turns` times the capacity is looked up. */
int32_t policy_rank_of_interval(const struct policy *, double turns);

/* The lowest is evicted first. */
static inline int32_t policy_rank(const struct policy *policy, uint32_t heat) {
    /* No row is above POLICY_HOTTEST, so one that seems to be is so old that the clock has lapped
     * it. The floor leaves room to subtract one rank from another. */
    uint32_t below_hottest = policy->clock + POLICY_HOTTEST - heat;
    uint32_t floor = UINT32_C(1) << 30;
    return POLICY_HOTTEST - (int32_t)(below_hottest < floor ? below_hottest : floor);
}

/* The heat of a row that was just brought in, and has not been looked up: a quarter of a use. */
static inline uint32_t policy_fresh(const struct policy *policy) {
    return policy->clock - 2 * POLICY_HALF_LIFE;
}

/* The heat of a row after a lookup that has its key `uses` times. */
static inline uint32_t policy_touch(const struct policy *policy, uint32_t heat, uint32_t uses) {
    /* The bits of a float are its logarithm to within 0.09, and rise with it, which is all that a
     * ranking needs. So the way to a count and back is a scale and an offset. */
    enum { ONE = 0x3f800000, SCALE = 1 << (23 - POLICY_HALF_LIFE_BITS) };
    int32_t rank = policy_rank(policy, heat);
    int32_t bits = ONE + (rank > POLICY_NEGLIGIBLE ? rank : POLICY_NEGLIGIBLE) * SCALE;
    float count;
    memcpy(&count, &bits, sizeof count);
    count += (float)uses;
    memcpy(&bits, &count, sizeof bits);
    rank = bits / SCALE - ONE / SCALE;
    return policy->clock + (uint32_t)(rank < POLICY_HOTTEST ? rank : POLICY_HOTTEST);
}

#endif
