#include "protocol/base/util.h"
#include "protocol/limits.h"
#include "protocol/validate.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static embc_error error;

static void assert_refused(embc_status actual, embc_status expected, const char *why) {
    assert_int_equal(actual, expected);
    if (!strstr(error.message, why))
        fail_msg("\"%s\" lacks \"%s\"", error.message, why);
}

/* Makes one change to a valid `request`, expects it to be refused, and takes it back. */
#define BREAKS(field, value, status, why)                                                          \
    do {                                                                                           \
        assert_int_equal(validate_request(&request, &error), EMBC_OK);                             \
        __typeof__(field) before = (field);                                                        \
        (field) = (value);                                                                         \
        assert_refused(validate_request(&request, &error), status, why);                           \
        (field) = before;                                                                          \
    } while (0)

static void a_name_cannot_leave_its_directory_or_drive_a_terminal(void **state) {
    (void)state;
    const char *bad[] = {".", "..", "../x", "a/b", "-rf", "a b", "caf\xc3\xa9", "a\n"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_refused(validate_name("model", bad[i], &error), EMBC_INVALID, "valid model name");
    assert_refused(validate_name("model", "\33[2J", &error), EMBC_INVALID, "\"?[2J\"");
    assert_refused(validate_name("snapshot", "", &error), EMBC_INVALID, "from 1 to 128");
    assert_int_equal(validate_name("model", "_a.b-C9..", &error), EMBC_OK);
}

static void a_table_name_is_well_formed_utf8(void **state) {
    (void)state;
    const struct table_spec spec = {.dim = 1};
    const char *good[] = {"", "\xc2\x80", "\xed\x9f\xbf", "\xee\x80\x80", "\xf4\x8f\xbf\xbf"};
    const char *bad[] = {"\x80",         "\xc3",         "\xc0\xaf",         "\xe0\x9f\xbf",
                         "\xed\xa0\x80", "\xf0\x9f\x98", "\xf4\x90\x80\x80", "\xff"};
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_int_equal(validate_table(good[i], &spec, &error), EMBC_OK);
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_refused(validate_table(bad[i], &spec, &error), EMBC_INVALID, "UTF-8");
}

static void each_rule_of_a_declaration_is_named(void **state) {
    (void)state;
    struct request request = {.type = MESSAGE_DECLARE_TABLE, .declare = {"t", {.dim = 4096}}};
    struct table_spec *spec = &request.declare.spec;
    BREAKS(spec->dim, 0, EMBC_INVALID, "table \"t\": dim");
    BREAKS(spec->dim, 4097, EMBC_INVALID, "dim");
    BREAKS(spec->optimizer, EMBC_FTRL + 1, EMBC_INVALID, "optimizer");
    BREAKS(spec->dtype, 3, EMBC_INVALID, "dtype");
    BREAKS(spec->state_dtype, EMBC_FP16, EMBC_INVALID, "state_dtype");
    BREAKS(spec->init, 3, EMBC_INVALID, "init");
    BREAKS(spec->init_scale, NAN, EMBC_INVALID, "init_scale");
    BREAKS(spec->initial_accumulator, -1, EMBC_INVALID, "initial_accumulator");
}

static void declarations_one_ulp_apart_differ_and_the_two_zeros_do_not(void **state) {
    (void)state;
    struct table_spec has = {.dim = 1, .init_scale = 0.1};
    struct table_spec asked = {.dim = 1, .init_scale = 0.1, .initial_accumulator = -0.0};
    assert_int_equal(validate_same_table("t", &has, &asked, &error), EMBC_OK);
    asked.init_scale = nextafter(0.1, 1);
    assert_refused(validate_same_table("t", &has, &asked, &error), EMBC_CONFLICT,
                   "has init_scale 0.1, but 0.10000000000000002 was");
}

static void each_rule_of_a_lookup_is_named_with_its_feature(void **state) {
    (void)state;
    struct feature_request features[] = {
        {1, EMBC_NONE, 4, 4, {1, 0}, {0, 0}, {0, 0}, {1, 64}},
        {1, EMBC_SUM, MAX_KEYS - 4, MAX_BAGS - 4, {1, 8}, {1, 16}, {1, 4}, {1, 12}},
    };
    struct request request = {.type = MESSAGE_LOOKUP, .lookup = {true, 2, features}};
    BREAKS(features[0].offsets.buffer, 1, EMBC_INVALID, "feature 0: pooling \"none\" takes no");
    BREAKS(features[0].bag_count, 3, EMBC_INVALID, "a bag for each of 4 keys");
    BREAKS(features[1].pooling, 3, EMBC_INVALID, "feature 1: pooling");
    BREAKS(features[1].keys.buffer, 0, EMBC_INVALID, "keys must be given");
    BREAKS(features[1].keys.offset, 4, EMBC_INVALID, "keys must be aligned to 8");
    BREAKS(features[1].keys.offset, UINT64_MAX - 7, EMBC_INVALID, "keys cannot lie");
    BREAKS(features[1].offsets.buffer, 0, EMBC_INVALID, "offsets must be given");
    BREAKS(features[1].weights.offset, 2, EMBC_INVALID, "weights must be aligned to 4");
    BREAKS(features[1].output.buffer, 0, EMBC_INVALID, "output must be given");
    BREAKS(features[1].key_count, MAX_KEYS - 3, EMBC_LIMIT, "268435457 keys");
    BREAKS(features[1].key_count, UINT32_MAX, EMBC_LIMIT, "4294967299 keys");
    BREAKS(features[1].bag_count, MAX_BAGS - 3, EMBC_LIMIT, "bags");
    BREAKS(request.lookup.feature_count, MAX_FEATURES + 1, EMBC_LIMIT, "features");
    request.type = MESSAGE_PREFETCH;
    features[1].output.buffer = 0;
    assert_int_equal(validate_request(&request, &error), EMBC_OK);
}

static void each_rule_of_a_step_is_named(void **state) {
    (void)state;
    struct ticket_request tickets[] = {{7, 1}, {8, 1}};
    struct gradient_request gradients[] = {{false, {0, 0}}, {true, {1, 4}}};
    struct table_request tables[] = {{1, {.eps = 1e-8}}, {2, {.eps = 1e-8}}};
    struct hyperparameters *second = &tables[1].hyperparameters;
    struct request request = {.type = MESSAGE_STEP, .step = {2, tickets, 2, gradients, 2, tables}};
    BREAKS(request.step.ticket_count, 0, EMBC_INVALID, "one ticket or more");
    BREAKS(tickets[1].ticket, 7, EMBC_INVALID, "ticket 7 is listed twice");
    BREAKS(tickets[1].feature_count, 2, EMBC_INVALID, "3 features, but there are 2 gradients");
    BREAKS(gradients[1].values.offset, 2, EMBC_INVALID, "feature 1: the gradient must be aligned");
    BREAKS(tables[1].table, 1, EMBC_INVALID, "table 1 is listed twice");
    BREAKS(second->lr, -1, EMBC_INVALID, "lr ");
    BREAKS(second->lr, 1e39, EMBC_INVALID, "lr ");
    BREAKS(second->lr_decay, NAN, EMBC_INVALID, "lr_decay");
    BREAKS(second->beta1, 1, EMBC_INVALID, "beta1");
    BREAKS(second->beta2, NAN, EMBC_INVALID, "beta2");
    BREAKS(second->eps, 1e-50, EMBC_INVALID, "eps");
    BREAKS(second->weight_decay, -1, EMBC_INVALID, "weight_decay");
    BREAKS(second->grad_scale, INFINITY, EMBC_INVALID, "grad_scale");
    BREAKS(second->max_gradient, -1, EMBC_INVALID, "max_gradient");
    BREAKS(second->max_norm, -1, EMBC_INVALID, "max_norm");
    BREAKS(second->decay_mode, 2, EMBC_INVALID, "decay_mode");
}

static void each_rule_of_whole_rows_is_named(void **state) {
    (void)state;
    struct request request = {.type = MESSAGE_WRITE,
                              .rows = {.count = 1, .keys = {1, 0}, .weight = {1, 8}}};
    BREAKS(request.rows.count, MAX_KEYS + 1, EMBC_LIMIT, "keys");
    BREAKS(request.rows.keys.buffer, 0, EMBC_INVALID, "keys must be given");
    BREAKS(request.rows.weight.buffer, 0, EMBC_INVALID, "weight must be given");
    BREAKS(request.rows.stamps, ((struct extent){1, 4}), EMBC_INVALID, "stamps must be aligned");
    BREAKS(request.rows.states[1], ((struct extent){1, 1}), EMBC_INVALID, "state must be aligned");
    request.type = MESSAGE_SCAN;
    BREAKS(request.rows.count, 0, EMBC_INVALID, "room for one row");
}

static void offsets_that_agree_only_in_their_low_32_bits_are_refused(void **state) {
    (void)state;
    uint32_t copy[3];
    const int64_t far = INT64_C(1) << 32;
    assert_int_equal(validate_offsets(0, (int64_t[]){0, 2, 2}, 2, 2, copy, &error), EMBC_OK);
    assert_memory_equal(copy, ((uint32_t[]){0, 2, 2}), sizeof copy);
    assert_refused(validate_offsets(5, (int64_t[]){far, far, far}, 2, 0, copy, &error),
                   EMBC_INVALID, "feature 5: offsets[0]");
    assert_refused(validate_offsets(5, (int64_t[]){0, far + 1, 2}, 2, 2, copy, &error),
                   EMBC_INVALID, "must not decrease");
    assert_refused(validate_offsets(5, (int64_t[]){0, 1, far + 2}, 2, 2, copy, &error),
                   EMBC_INVALID, "the key count, 2");
}

static void a_bad_value_is_found_at_the_edge_of_every_block(void **state) {
    (void)state;
    enum { WIDTH = 3, ROWS = 43697 };
    static float values[ROWS * WIDTH];
    const size_t places[] = {0, 15, 16, 65535, 65536, 131071, 131072, ROWS * WIDTH - 1};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        char place[32];
        snprintf(place, sizeof place, "v[%zu, %zu]", 10 + places[i] / WIDTH, places[i] % WIDTH);
        values[places[i]] = i % 2 ? NAN : -INFINITY;
        assert_refused(validate_values("v", values, 10, ROWS, WIDTH, false, &error),
                       EMBC_NOT_FINITE, place);
        values[places[i]] = -1;
        assert_int_equal(validate_values("v", values, 10, ROWS, WIDTH, false, &error), EMBC_OK);
        assert_refused(validate_values("v", values, 10, ROWS, WIDTH, true, &error), EMBC_INVALID,
                       place);
        values[places[i]] = 0;
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_name_cannot_leave_its_directory_or_drive_a_terminal),
        cmocka_unit_test(a_table_name_is_well_formed_utf8),
        cmocka_unit_test(each_rule_of_a_declaration_is_named),
        cmocka_unit_test(declarations_one_ulp_apart_differ_and_the_two_zeros_do_not),
        cmocka_unit_test(each_rule_of_a_lookup_is_named_with_its_feature),
        cmocka_unit_test(each_rule_of_a_step_is_named),
        cmocka_unit_test(each_rule_of_whole_rows_is_named),
        cmocka_unit_test(offsets_that_agree_only_in_their_low_32_bits_are_refused),
        cmocka_unit_test(a_bad_value_is_found_at_the_edge_of_every_block),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
