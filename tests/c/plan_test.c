#include "daemon/cache/hash.h"
#include "daemon/plan/plan.h"
#include "protocol/base/util.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>

enum { TABLES = 3, FEATURES = 5, MOST_KEYS = 90000 };

struct plan_rig {
    struct budget budget;
    struct account account;
    struct table tables[TABLES];
    struct plan_source sources[FEATURES];
    uint64_t keys[FEATURES][MOST_KEYS];
    int64_t offsets[FEATURES][2 * MOST_KEYS + 2];
    float weights[FEATURES][MOST_KEYS];
    uint64_t random;
};

static bool shed_nothing(void *context, bool optional) {
    (void)context, (void)optional;
    return false;
}

static int set_up(void **state) {
    struct plan_rig *rig = *state = calloc(1, sizeof *rig);
    rig->budget = (struct budget){.limit = GIB, .shed = shed_nothing};
    rig->account.budget = &rig->budget;
    for (int i = 0; i < TABLES; i++)
        rig->tables[i].references = 1;
    return 0;
}

static int tear_down(void **state) {
    struct plan_rig *rig = *state;
    assert_int_equal(rig->budget.used, 0);
    for (int i = 0; i < TABLES; i++)
        assert_int_equal(rig->tables[i].references, 1);
    budget_free_idle(&rig->budget);
    free(rig);
    return 0;
}

static uint32_t random_below(struct plan_rig *rig, uint32_t bound) {
    return (uint32_t)(hash_key(++rig->random, 1) >> 32) % bound;
}

static void make_features(struct plan_rig *rig, uint32_t most_keys) {
    for (int f = 0; f < FEATURES; f++) {
        uint32_t count = random_below(rig, most_keys);
        uint32_t spread_of_keys = 1U << random_below(rig, 20);
        for (uint32_t i = 0; i < count; i++) {
            rig->keys[f][i] = (random_below(rig, spread_of_keys) - UINT64_C(2)) << (f % 2 * 32);
            rig->weights[f][i] = (float)random_below(rig, 100) - 50;
        }
        uint32_t bags = 0;
        for (uint32_t longest = 2U << random_below(rig, 8); rig->offsets[f][bags] < count; bags++) {
            uint32_t length = (bags % 2) + random_below(rig, longest);
            rig->offsets[f][bags + 1] = (int64_t)min_u64(rig->offsets[f][bags] + length, count);
        }
        embc_pooling pooling = random_below(rig, 3);
        rig->sources[f] = (struct plan_source){
            .table = &rig->tables[random_below(rig, TABLES)],
            .pooling = pooling,
            .key_count = count,
            .bag_count = pooling == EMBC_NONE ? count : bags,
            .keys = rig->keys[f],
            .offsets = pooling == EMBC_NONE ? NULL : rig->offsets[f],
            .weights = random_below(rig, 3) ? NULL : rig->weights[f],
        };
    }
}

static embc_status try_plan(struct plan_rig *rig, uint32_t threads, struct plan **plan,
                            embc_error *error) {
    struct planner planner = {.seed = hash_key(++rig->random, 2)};
    assert_int_equal(pool_create(threads, &planner.pool, NULL), EMBC_OK);
    embc_status status =
        plan_make(&planner, &rig->account, rig->sources, FEATURES, PLAN_TRANSPOSE, plan, error);
    pool_destroy(planner.pool);
    return status;
}

static struct plan *make_plan(struct plan_rig *rig, uint32_t threads) {
    struct plan *plan = NULL;
    assert_int_equal(try_plan(rig, threads, &plan, NULL), EMBC_OK);
    return plan;
}

static int compare_keys(const void *a, const void *b) {
    return memcmp(a, b, sizeof(uint64_t));
}

static void assert_rows_distinct(const struct batch *batch) {
    uint64_t *keys = calloc(batch->row_count + 1, sizeof *keys);
    memcpy(keys, batch->row_keys, batch->row_count * sizeof *keys);
    for (const struct batch_table *t = batch->tables; t < batch->tables + batch->table_count; t++) {
        qsort(keys + t->first_row, t->row_count, sizeof *keys, compare_keys);
        for (uint32_t i = 1; i < t->row_count; i++)
            assert_true(keys[t->first_row + i] != keys[t->first_row + i - 1]);
    }
    free(keys);
}

/* Walks the request in order, and expects each key to be the next use of its row. */
static void assert_feature_planned(const struct plan_rig *rig, const struct plan *plan, uint32_t f,
                                   uint32_t *seen) {
    const struct batch *batch = &plan->batch;
    const struct plan_source *source = &rig->sources[f];
    const struct batch_feature *feature = &batch->features[f];
    const struct batch_table *table = &batch->tables[feature->table];
    assert_ptr_equal(plan->tables[feature->table].table, source->table);
    for (uint32_t i = 0, bag = 0; i < source->key_count; i++) {
        while (source->offsets ? source->offsets[bag + 1] <= i : bag < i)
            bag++;
        uint32_t row = batch->key_rows[feature->first_key + i];
        assert_true(row - table->first_row < table->row_count);
        assert_true(batch->row_keys[row] == source->keys[i]);
        uint32_t use = batch->row_uses[row] + seen[row]++;
        assert_true(seen[row] <= plan->tables[feature->table].most_uses);
        assert_true(batch->use_bags[use] == bag);
        assert_true(table->feature_count == 1 || batch->use_features[use] == f);
        float scale = source->weights ? source->weights[i] : 1;
        if (source->offsets && source->pooling == EMBC_MEAN)
            scale /= (float)(source->offsets[bag + 1] - source->offsets[bag]);
        assert_true((table->scaled ? batch->use_scales[use] : 1) == scale);
    }
}

static void a_plan_lists_each_row_once_with_its_uses_in_order(void **state) {
    struct plan_rig *rig = *state;
    for (int round = 0; round < 60; round++) {
        make_features(rig, round < 3 ? MOST_KEYS : 1U << (round % 12));
        struct plan *plan = make_plan(rig, 2);
        uint32_t *seen = calloc(plan->batch.row_count + 1, sizeof *seen);
        assert_rows_distinct(&plan->batch);
        for (uint32_t f = 0; f < FEATURES; f++)
            assert_feature_planned(rig, plan, f, seen);
        for (uint32_t row = 0; row < plan->batch.row_count; row++)
            assert_true(seen[row] && seen[row] == plan->uses[row + 1] - plan->uses[row]);
        free(seen);
        plan_free(plan);
    }
}

static void a_plan_does_not_depend_on_threads_or_the_seed(void **state) {
    struct plan_rig *rig = *state;
    make_features(rig, MOST_KEYS);
    struct plan *one = make_plan(rig, 1);
    struct plan *five = make_plan(rig, 5);
    assert_int_equal(one->batch.row_count, five->batch.row_count);
    assert_memory_equal(one->batch.row_keys, five->batch.row_keys,
                        one->batch.row_count * sizeof(uint64_t));
    assert_memory_equal(one->batch.use_bags, five->batch.use_bags,
                        one->batch.key_count * sizeof(uint32_t));
    plan_free(one);
    plan_free(five);
}

static void joined_plans_of_other_tables_equal_one_plan_of_them_all(void **state) {
    struct plan_rig *rig = *state;
    static const uint32_t firsts[] = {0, 2, 3, FEATURES};
    struct planner planner = {0};
    assert_int_equal(pool_create(3, &planner.pool, NULL), EMBC_OK);
    for (int round = 0; round < 20; round++) {
        make_features(rig, 9000);
        struct plan *parts[TABLES], *joined;
        for (int t = 0; t < TABLES; t++) {
            for (uint32_t f = firsts[t]; f < firsts[t + 1]; f++)
                rig->sources[f].table = &rig->tables[t];
            assert_int_equal(plan_make(&planner, &rig->account, rig->sources + firsts[t],
                                       firsts[t + 1] - firsts[t], PLAN_TRANSPOSE, &parts[t], NULL),
                             EMBC_OK);
        }
        assert_int_equal(plan_join(planner.pool, parts, TABLES, &joined, NULL), EMBC_OK);
        struct plan *whole = make_plan(rig, 1);
        uint32_t *seen = calloc(whole->batch.row_count + 1, sizeof *seen);
        joined->batch.key_rows = whole->batch.key_rows;
        for (uint32_t f = 0; f < FEATURES; f++)
            assert_feature_planned(rig, joined, f, seen);
        free(seen);
        plan_free(whole);
        plan_free(joined);
        for (int t = 0; t < TABLES; t++)
            plan_free(parts[t]);
    }
    pool_destroy(planner.pool);
}

static void offsets_that_fall_anywhere_in_a_long_feature_are_refused(void **state) {
    struct plan_rig *rig = *state;
    enum { BAGS = 4 * 16384 };
    make_features(rig, 2);
    for (uint32_t i = 0; i <= BAGS; i++)
        rig->offsets[0][i] = i;
    rig->sources[0] = (struct plan_source){
        &rig->tables[0], EMBC_SUM, BAGS, BAGS, rig->keys[0], .offsets = rig->offsets[0]};
    static const uint32_t places[] = {0, 2, 16384, 16385, 16386, 49153, BAGS};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        struct plan *plan;
        embc_error error;
        rig->offsets[0][places[i]] -= 2;
        assert_int_equal(try_plan(rig, 2, &plan, &error), EMBC_INVALID);
        assert_non_null(strstr(error.message, "feature 0: offsets["));
        rig->offsets[0][places[i]] += 2;
    }
    plan_free(make_plan(rig, 2));
}

static void a_plan_that_is_refused_memory_holds_none(void **state) {
    struct plan_rig *rig = *state;
    make_features(rig, 20000);
    struct plan *plan;
    embc_error error;
    uint32_t refusals = 0;
    for (rig->budget.limit = 64 * KIB; try_plan(rig, 2, &plan, &error) != EMBC_OK; refusals++) {
        assert_int_equal(error.status, EMBC_LIMIT);
        assert_non_null(strstr(error.message, "server.request_memory"));
        assert_int_equal(rig->budget.used, 0);
        rig->budget.limit += 64 * KIB;
    }
    assert_true(refusals > 3);
    plan_free(plan);
}

int main(void) {
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(a_plan_lists_each_row_once_with_its_uses_in_order),
        TEST(a_plan_does_not_depend_on_threads_or_the_seed),
        TEST(joined_plans_of_other_tables_equal_one_plan_of_them_all),
        TEST(offsets_that_fall_anywhere_in_a_long_feature_are_refused),
        TEST(a_plan_that_is_refused_memory_holds_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
