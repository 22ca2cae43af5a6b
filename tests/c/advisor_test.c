#include "protocol/base/util.h"
#include "tests/c/simulation.h"
#include "tests/faults/faults.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>

static double advised_hit_rate(const struct advisor *advisor, uint64_t cache_bytes) {
    embc_advice points[ADVISOR_POINTS];
    uint32_t count = advisor_curve(advisor, points, ADVISOR_POINTS);
    for (uint32_t i = 0; i < count; i++)
        if (points[i].cache_bytes == cache_bytes)
            return points[i].hit_rate;
    return NAN;
}

static void assert_within_3_points(double advised, double measured) {
    if (!(fabs(advised - measured) < 0.03))
        fail_msg("the advice is %.3f, and the hit rate %.3f", advised, measured);
}

static void check_advice(struct traffic traffic, uint32_t capacity, uint32_t slot_bytes,
                         uint32_t steps) {
    struct simulated_cache caches[3];
    for (unsigned i = 0; i < 3; i++)
        caches[i] =
            simulated_cache_new(EVICT_POLICY, traffic.rows, capacity / 4 << 2 * i, slot_bytes);
    simulate(&traffic, steps, caches, 3);
    simulate(&traffic, steps / 2, caches, 3);
    for (unsigned i = 0; i < 3; i++)
        assert_within_3_points(
            advised_hit_rate(caches[1].advisor, (uint64_t)caches[i].capacity * slot_bytes),
            (double)caches[i].hits / (double)(caches[i].hits + caches[i].misses));
    for (unsigned i = 0; i < 3; i++)
        simulated_cache_free(&caches[i]);
}

static void advice_holds_for_the_smallest_cache(void **state) {
    (void)state;
    check_advice((struct traffic){.rows = 40000, .keys_per_step = 300, .exponent = 1.05}, 1364, 768,
                 300);
}

static void advice_holds_where_rows_are_sampled(void **state) {
    (void)state;
    check_advice((struct traffic){.rows = 500000, .keys_per_step = 8000, .exponent = 1.05}, 32768,
                 16, 150);
}

static void advice_holds_for_uniform_keys(void **state) {
    (void)state;
    check_advice((struct traffic){.rows = 20000, .keys_per_step = 1500}, 8192, 48 * KIB, 200);
}

static void advice_holds_under_drift(void **state) {
    (void)state;
    struct traffic traffic = {
        .rows = 200000, .keys_per_step = 1500, .exponent = 1.05, .drift = DRIFT_CHURN, .pace = 50};
    check_advice(traffic, 8192, 256, 200);
}

static void look_up_range(struct advisor *advisor, uint32_t table, uint32_t slot_bytes,
                          uint32_t count) {
    struct distinct_keys batch = consecutive_keys(0, count);
    advisor_observe(advisor, table, slot_bytes, batch.keys, batch.uses, count);
    distinct_keys_free(&batch);
}

static void tables_with_the_same_keys_have_separate_rows_of_their_own_size(void **state) {
    (void)state;
    struct advisor *advisor = advisor_create(64 * GIB);
    struct policy policy;
    policy_init(&policy);
    /* 38 GiB of large rows in the one, and little in the other, which has as many. */
    for (int lookup = 0; lookup < 2; lookup++) {
        look_up_range(advisor, 1, 40 * KIB, 1000000);
        look_up_range(advisor, 2, KIB, 1000000);
        advisor_end_lookup(advisor, &policy);
    }
    assert_within_3_points(advised_hit_rate(advisor, 64 * GIB), 0.5);
    assert_true(advised_hit_rate(advisor, 16 * GIB) < 0.3);
    advisor_destroy(advisor);
}

static void lookups_of_any_size_stay_within_the_advisors_memory(void **state) {
    (void)state;
    struct advisor *advisor = advisor_create(MIB);
    struct policy policy;
    policy_init(&policy);
    for (uint32_t table = 0; table < 30; table++) {
        look_up_range(advisor, table, table % 8 == 7 ? 48 * KIB : 256, table % 2 ? 20000 : 4000);
        advisor_end_lookup(advisor, &policy);
    }
    assert_true(advised_hit_rate(advisor, 8 * MIB) < 1);
    advisor_destroy(advisor);
}

static void there_is_no_advice_before_any_traffic(void **state) {
    (void)state;
    struct advisor *advisor = advisor_create(MIB);
    struct policy policy;
    policy_init(&policy);
    double half_life = policy.half_life;
    embc_advice points[2];
    advisor_end_lookup(advisor, &policy);
    assert_int_equal(advisor_curve(advisor, points, 2), 0);
    assert_true(policy.half_life == half_life);
    look_up_range(advisor, 1, 256, 100);
    advisor_end_lookup(advisor, &policy);
    assert_int_equal(advisor_curve(advisor, points, 2), 2);
    assert_true(points[0].cache_bytes < points[1].cache_bytes && points[1].hit_rate < 1e-9);
    advisor_destroy(advisor);
}

static void creation_fails_cleanly_without_memory(void **state) {
    (void)state;
    for (uint64_t nth = 1; nth <= 3; nth++) {
        faults_fail(FAULT_ALLOC, nth, 1);
        struct advisor *advisor = advisor_create(MIB);
        faults_clear();
        assert_null(advisor);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(advice_holds_for_the_smallest_cache),
        cmocka_unit_test(advice_holds_where_rows_are_sampled),
        cmocka_unit_test(advice_holds_for_uniform_keys),
        cmocka_unit_test(advice_holds_under_drift),
        cmocka_unit_test(tables_with_the_same_keys_have_separate_rows_of_their_own_size),
        cmocka_unit_test(lookups_of_any_size_stay_within_the_advisors_memory),
        cmocka_unit_test(there_is_no_advice_before_any_traffic),
        cmocka_unit_test(creation_fails_cleanly_without_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
