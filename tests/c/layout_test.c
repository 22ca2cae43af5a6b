/* Pins what stores depend on: where a row's arrays lie, initial values, and 16-bit rounding.
 * The golden vectors come from tests/harness/initial.py, which shares no code with the daemon. */
#include "kernels/layout.h"

#include "kernels/rounding.h"
#include "protocol/base/optimizer.h"
#include "protocol/base/util.h"

#include <setjmp.h>
#include <stdarg.h>
#include <xxhash.h>

#include <cmocka.h>

enum { GOLDEN_DIM = 6, SAMPLE_DIM = 64, SAMPLE_KEYS = 16384 };

static float sample[SAMPLE_KEYS * SAMPLE_DIM];

static void arrays_lie_where_stores_have_them(void **state) {
    (void)state;
    static const struct {
        struct table_spec spec;
        uint32_t offsets[MAX_STATES];
        uint32_t row_bytes;
        uint32_t slot_bytes;
    } cases[] = {
        {{1, .optimizer = EMBC_SGD}, {4, 4}, 4, 16},
        {{64, .optimizer = EMBC_ADAM}, {256, 512}, 768, 768},
        {{64, .optimizer = EMBC_ROWWISE_ADAGRAD}, {256, 260}, 260, 320},
        {{16, .optimizer = EMBC_ROWWISE_ADAGRAD}, {64, 68}, 68, 80},
        {{3, EMBC_ADAGRAD, .dtype = EMBC_FP16}, {8, 20}, 20, 32},
        {{4, EMBC_ADAM, .dtype = EMBC_BF16}, {16, 32}, 48, 48},
        {{5, EMBC_PARTIAL_ROWWISE_ADAM, .state_dtype = EMBC_BF16}, {20, 32}, 36, 48},
        {{EMBC_MAX_DIM, .optimizer = EMBC_ADAM}, {16384, 32768}, 49152, 49152},
        {{EMBC_MAX_DIM, EMBC_ADAM, .per_row_step = true}, {16384, 32768}, 49156, MAX_SLOT_BYTES},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct row_layout layout = row_layout_of("", &cases[i].spec);
        assert_int_equal(layout.weight.offset, 0);
        assert_int_equal(layout.states[0].offset, cases[i].offsets[0]);
        assert_int_equal(layout.states[1].offset, cases[i].offsets[1]);
        assert_int_equal(layout.row_bytes, cases[i].row_bytes);
        assert_int_equal(layout.slot_bytes, cases[i].slot_bytes);
    }
}

static void initial_weights_match_the_golden_vectors(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint64_t seed;
        embc_init init;
        double scale;
        uint64_t key;
    } rows[] = {
        {"users", 0, EMBC_UNIFORM, 0.01, 0},
        {"users", 0, EMBC_UNIFORM, 0.01, UINT64_MAX},
        {"", UINT64_MAX, EMBC_UNIFORM, 1, UINT64_C(1) << 32},
        {"users", 0, EMBC_NORMAL, 0.01, 0},
        {"größe", 7, EMBC_NORMAL, 1, UINT64_C(1) << 63},
        {"users", 0, EMBC_ZEROS, 0.01, 0},
    };
    static const uint32_t golden[][GOLDEN_DIM] = {
        {0xBBD18FE5, 0x3BF82E41, 0xBBBA0850, 0x3BE9FBC6, 0x39B51DAE, 0xBB122E26},
        {0x3C072463, 0xBC127A07, 0xBA3E4DCD, 0x3B55C402, 0xBB952037, 0x3C1921B5},
        {0xBD1C7230, 0xBEF2CB0A, 0x3F3D6A07, 0xBF724F85, 0xBEEC009A, 0xBE227CD4},
        {0x3C29F776, 0x3C7B34A0, 0x3C1887E9, 0x3C72D8C0, 0x3B0326D2, 0xBC393E05},
        {0x3F4CB974, 0xBFA89014, 0x3D729E86, 0xBFA266A8, 0x3FE26B3A, 0xBE3C65D6},
        {0},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        struct table_spec spec = {GOLDEN_DIM, .init = rows[i].init, rows[i].scale, rows[i].seed};
        struct row_layout layout = row_layout_of(rows[i].name, &spec);
        uint32_t row[GOLDEN_DIM];
        row_initialize(&layout, rows[i].key, row);
        assert_memory_equal(row, golden[i], sizeof row);
    }
}

/* Draws a million weights, and holds them to a golden hash and to their distribution's moments. */
static void expect_sample(embc_init init, uint64_t hash, double variance, double fourth) {
    struct row_layout layout =
        row_layout_of("users", &(struct table_spec){SAMPLE_DIM, .init = init, 1, .seed = 1});
    for (uint64_t key = 0; key < SAMPLE_KEYS; key++)
        row_initialize(&layout, key, &sample[key * SAMPLE_DIM]);
    assert_int_equal(XXH64(sample, sizeof sample, 0), hash);
    double moments[3] = {0};
    size_t count = COUNT_OF(sample);
    for (size_t i = 0; i < count; i++) {
        double square = (double)sample[i] * sample[i];
        moments[0] += sample[i] / (double)count;
        moments[1] += square / (double)count;
        moments[2] += square * square / (double)count;
    }
    assert_true(fabs(moments[0]) < 0.005);
    assert_true(fabs(moments[1] / variance - 1) < 0.005);
    assert_true(fabs(moments[2] / fourth - 1) < 0.015);
}

static void a_million_weights_have_their_hash_and_their_distribution(void **state) {
    (void)state;
    expect_sample(EMBC_UNIFORM, 0x359c2fa23f3d71d1, 1.0 / 3, 1.0 / 5);
    expect_sample(EMBC_NORMAL, 0x54b061f0d24edeb1, 1, 3);
}

/* The kernels rely on this order, and advance one row-wise scalar at most. */
static void every_optimizer_is_described_with_its_rowwise_state_last(void **state) {
    (void)state;
    for (uint32_t optimizer = 0; optimizer < OPTIMIZER_COUNT; optimizer++) {
        const struct optimizer_traits *traits = &optimizer_traits[optimizer];
        assert_non_null(traits->name);
        assert_true(traits->default_eps > 0);
        for (uint32_t s = 0; s + 1 < traits->state_count; s++)
            assert_false(traits->states[s].rowwise);
    }
}

static void only_the_adagrads_start_from_the_accumulator(void **state) {
    (void)state;
    for (embc_optimizer optimizer = EMBC_ADAGRAD; optimizer <= EMBC_SPARSE_ADAM; optimizer++) {
        struct table_spec spec = {3, optimizer, .state_dtype = EMBC_BF16,
                                  .initial_accumulator = 0.1};
        struct row_layout layout = row_layout_of("users", &spec);
        float row[9];
        float states[MAX_STATES][3] = {{1, 1, 1}, {0}};
        memset(row, 0xFF, sizeof row);
        row_initialize(&layout, 1, row);
        row_unpack(&layout, row, NULL, (float *const[]){states[0], states[1], NULL});
        float expected = optimizer == EMBC_ADAGRAD           ? 0x1.9ap-4F
                         : optimizer == EMBC_ROWWISE_ADAGRAD ? 0.1F
                                                             : 0;
        assert_true(states[0][layout.states[0].width - 1] == expected && states[1][0] == 0);
    }
}

/* From the definition of the format. */
static float value_of(embc_dtype dtype, uint32_t half) {
    int fraction_bits = dtype == EMBC_FP16 ? 10 : 7;
    int bias = dtype == EMBC_FP16 ? 15 : 127;
    int exponent = (int)(half >> fraction_bits);
    uint32_t fraction = half & ((1U << fraction_bits) - 1);
    return ldexpf((float)(fraction + (exponent ? 1U << fraction_bits : 0)),
                  (exponent ? exponent : 1) - bias - fraction_bits);
}

static void expect_rounding_above(embc_dtype dtype, uint32_t half, uint32_t sign_bit) {
    float sign = sign_bit ? -1 : 1;
    float low = sign * value_of(dtype, half);
    float high = sign * value_of(dtype, half + 1);
    float middle = low + (high - low) / 2;
    half |= sign_bit;
    assert_int_equal(float_bits(widen(dtype, half)), float_bits(low));
    assert_int_equal(narrow_nearest(dtype, low), half);
    assert_int_equal(narrow_nearest(dtype, nextafterf(middle, low)), half);
    assert_int_equal(narrow_nearest(dtype, middle), half + half % 2);
    assert_int_equal(narrow_nearest(dtype, nextafterf(middle, high)), half + 1);
    assert_int_equal(narrow_stochastic(dtype, low, UINT32_MAX), half);
    assert_int_equal(narrow_stochastic(dtype, middle, INT32_MAX), half);
    assert_int_equal(narrow_stochastic(dtype, middle, 1U << 31), half + 1);
}

static void every_16_bit_value_and_tie_rounds_rightly(void **state) {
    (void)state;
    for (embc_dtype dtype = EMBC_FP16; dtype <= EMBC_BF16; dtype++) {
        uint32_t largest = dtype == EMBC_FP16 ? 0x7BFF : 0x7F7F;
        for (uint32_t half = 0; half < largest; half++) {
            expect_rounding_above(dtype, half, 0);
            expect_rounding_above(dtype, half, 0x8000);
        }
        assert_int_equal(narrow_nearest(dtype, FP32_MAX), largest);
        assert_int_equal(narrow_stochastic(dtype, -FP32_MAX, UINT32_MAX), largest | 0x8000);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(arrays_lie_where_stores_have_them),
        cmocka_unit_test(initial_weights_match_the_golden_vectors),
        cmocka_unit_test(a_million_weights_have_their_hash_and_their_distribution),
        cmocka_unit_test(every_optimizer_is_described_with_its_rowwise_state_last),
        cmocka_unit_test(only_the_adagrads_start_from_the_accumulator),
        cmocka_unit_test(every_16_bit_value_and_tie_rounds_rightly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
