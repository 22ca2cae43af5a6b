#include "daemon/cache/policy.h"

#include <math.h>

void policy_init(struct policy *policy) {
    *policy = (struct policy){.half_life = 16};
}

void policy_advance(struct policy *policy, uint64_t touched_bytes, uint64_t capacity_bytes) {
    if (capacity_bytes == 0)
        return;
    double turns = fmin((double)touched_bytes / (double)capacity_bytes, 1);
    double ticks = policy->remainder + turns / policy->half_life * POLICY_HALF_LIFE;
    uint32_t whole = (uint32_t)ticks;
    policy->clock += whole;
    policy->remainder = ticks - whole;
}

int32_t policy_margin(const struct policy *policy) {
    /* Most victims were used once, so their ranks differ by their ages alone. This is the age that
     * a row gains while half the cache's size is looked up. */
    return (int32_t)(POLICY_HALF_LIFE / (2 * policy->half_life));
}

int32_t policy_rank_of_interval(const struct policy *policy, double turns) {
    double count = policy->half_life / (turns * M_LN2);
    return (int32_t)(fmax(-40, fmin(log2(count), 40)) * POLICY_HALF_LIFE);
}
