#include "protocol/base/util.h"
#include "tests/c/simulation.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>

/* The "cold" benchmark's shape, 64 times smaller. */
enum { ROWS = 125000, CAPACITY = 4096, KEYS_PER_STEP = 640, SLOT_BYTES = 768 };

static struct traffic zipf(enum drift drift, uint32_t pace) {
    return (struct traffic){.rows = ROWS,
                            .keys_per_step = KEYS_PER_STEP,
                            .exponent = 1.05,
                            .drift = drift,
                            .pace = pace};
}

static double count_of_uses(const struct policy *policy, uint32_t heat) {
    return exp2((double)policy_rank(policy, heat) / POLICY_HALF_LIFE);
}

static uint32_t used(const struct policy *policy, uint32_t uses) {
    return policy_touch(policy, policy_fresh(policy), uses);
}

static void pass_half_lives(struct policy *policy, uint32_t count) {
    for (uint32_t turn = 0; turn < count * policy->half_life; turn++)
        policy_advance(policy, MIB, MIB);
}

static void uses_add_up_and_halve_with_each_half_life(void **state) {
    (void)state;
    struct policy policy;
    policy_init(&policy);
    uint32_t heat = policy_fresh(&policy);
    for (int i = 0; i < 64; i++)
        heat = policy_touch(&policy, heat, 1);
    assert_true(fabs(count_of_uses(&policy, heat) - 64) < 1);
    assert_true(fabs(count_of_uses(&policy, used(&policy, 64)) - 64) < 1);
    pass_half_lives(&policy, 3);
    assert_true(fabs(count_of_uses(&policy, heat) - 8) < 0.2);
}

static void a_touch_keeps_the_order_and_never_cools_a_row(void **state) {
    (void)state;
    struct policy policy;
    policy_init(&policy);
    int32_t previous = INT32_MIN;
    for (int32_t rank = -40 * POLICY_HALF_LIFE; rank <= POLICY_HOTTEST; rank += 61) {
        uint32_t heat = policy.clock + (uint32_t)rank;
        int32_t touched = policy_rank(&policy, policy_touch(&policy, heat, 1));
        assert_true(touched >= rank && touched >= previous && touched >= 0);
        previous = touched;
    }
    assert_int_equal(policy_rank(&policy, used(&policy, UINT32_MAX)), POLICY_HOTTEST);
}

static void an_old_row_stays_cold_when_the_clock_wraps(void **state) {
    (void)state;
    struct policy policy;
    policy_init(&policy);
    policy.half_life = 1;
    policy.clock = UINT32_MAX - 5;
    uint32_t old = used(&policy, 200);
    pass_half_lives(&policy, 12);
    for (uint32_t age = 12; age < 65000; age++) {
        assert_true(policy_rank(&policy, old) < policy_rank(&policy, policy_fresh(&policy)));
        assert_true(count_of_uses(&policy, policy_touch(&policy, old, 1)) < 1.1);
        pass_half_lives(&policy, 1);
    }
}

static void tiny_lookups_move_the_clock_of_a_huge_cache(void **state) {
    (void)state;
    struct policy small_steps, one_step;
    policy_init(&small_steps);
    policy_init(&one_step);
    for (int i = 0; i < 1 << 20; i++)
        policy_advance(&small_steps, KIB, 64 * GIB);
    policy_advance(&one_step, GIB, 64 * GIB);
    assert_true(one_step.clock > 0);
    assert_int_equal(small_steps.clock, one_step.clock);
}

struct rivals {
    struct simulated_cache caches[2]; /* by enum eviction */
};

static struct rivals rivals_new(void) {
    return (struct rivals){{simulated_cache_new(EVICT_LRU, ROWS, CAPACITY, SLOT_BYTES),
                            simulated_cache_new(EVICT_POLICY, ROWS, CAPACITY, SLOT_BYTES)}};
}

static void rivals_free(struct rivals *rivals) {
    simulated_cache_free(&rivals->caches[EVICT_LRU]);
    simulated_cache_free(&rivals->caches[EVICT_POLICY]);
}

static double misses_against_lru(struct rivals *rivals, struct traffic *traffic, uint32_t steps) {
    simulate(traffic, steps, rivals->caches, 2);
    return (double)rivals->caches[EVICT_POLICY].misses / (double)rivals->caches[EVICT_LRU].misses;
}

static void steady_popularity_misses_15_percent_less_than_lru(void **state) {
    (void)state;
    struct rivals rivals = rivals_new();
    struct traffic traffic = zipf(DRIFT_NONE, 0);
    simulate(&traffic, 200, rivals.caches, 2);
    assert_true(misses_against_lru(&rivals, &traffic, 200) < 0.85);
    rivals_free(&rivals);
}

static void drifting_popularity_misses_no_more_than_lru(void **state) {
    (void)state;
    /* Under fast or sudden drift only recency helps, so the two are equal but for chance. */
    struct {
        struct traffic traffic;
        double most;
    } cases[] = {{zipf(DRIFT_AGEING, 25), 1},
                 {zipf(DRIFT_CHURN, 300), 1},
                 {zipf(DRIFT_JUMP, 100), 1.005},
                 {zipf(DRIFT_CHURN, 10), 1.005},
                 {zipf(DRIFT_AGEING, 250), 1.005}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct rivals rivals = rivals_new();
        simulate(&cases[i].traffic, 100, rivals.caches, 2);
        double ratio = misses_against_lru(&rivals, &cases[i].traffic, 200);
        if (!(ratio <= cases[i].most))
            fail_msg("case %zu has %.3f times the misses of LRU", i, ratio);
        rivals_free(&rivals);
    }
}

static void frequency_counts_again_once_drift_stops(void **state) {
    (void)state;
    struct rivals rivals = rivals_new();
    struct traffic traffic = zipf(DRIFT_CHURN, 20);
    simulate(&traffic, 150, rivals.caches, 2);
    assert_true(rivals.caches[EVICT_POLICY].policy.half_life <= 1);
    traffic.drift = DRIFT_NONE;
    simulate(&traffic, 600, rivals.caches, 2);
    assert_true(misses_against_lru(&rivals, &traffic, 100) < 0.87);
    rivals_free(&rivals);
}

static void a_scan_of_the_whole_table_does_not_flush_the_cache(void **state) {
    (void)state;
    struct rivals rivals = rivals_new();
    struct traffic traffic = zipf(DRIFT_NONE, 0);
    simulate(&traffic, 300, rivals.caches, 2);
    simulate(&traffic, 5, rivals.caches, 2);
    uint64_t lru_before = rivals.caches[EVICT_LRU].misses;
    for (uint32_t first = 0; first < ROWS; first += 500) {
        struct distinct_keys batch = consecutive_keys(first, 500);
        simulated_lookup(&rivals.caches[EVICT_LRU], &batch);
        simulated_lookup(&rivals.caches[EVICT_POLICY], &batch);
        distinct_keys_free(&batch);
    }
    simulate(&traffic, 5, rivals.caches, 2);
    assert_true(rivals.caches[EVICT_LRU].misses > lru_before * 1.3);
    assert_true(rivals.caches[EVICT_POLICY].misses < lru_before);
    rivals_free(&rivals);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(uses_add_up_and_halve_with_each_half_life),
        cmocka_unit_test(a_touch_keeps_the_order_and_never_cools_a_row),
        cmocka_unit_test(an_old_row_stays_cold_when_the_clock_wraps),
        cmocka_unit_test(tiny_lookups_move_the_clock_of_a_huge_cache),
        cmocka_unit_test(steady_popularity_misses_15_percent_less_than_lru),
        cmocka_unit_test(drifting_popularity_misses_no_more_than_lru),
        cmocka_unit_test(frequency_counts_again_once_drift_stops),
        cmocka_unit_test(a_scan_of_the_whole_table_does_not_flush_the_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
