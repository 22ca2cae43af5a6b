/* Holds every back end to the same answers. Arguments, if any, name the ones to run: avx512, avx2,
 * portable, cuda. EMBCACHE_TEST_FILTER is a pattern for the names of the tests to run. */
#include "tests/c/backend_trial.h"

#include "kernels/optimizers.h"
#include "protocol/base/optimizer.h"
#include "protocol/base/util.h"

#include <stdlib.h>
#include <unistd.h>

static const char *backend_name;
static struct backend_rig rig;
static bool available;
static struct trial trial;
static struct row_values values;

static const struct hyperparameters plain = {
    .lr = 0.1, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .grad_scale = 1, .bias_correction = true};

static int open_backend(void **state) {
    (void)state;
    available = rig_open(&rig, backend_name, 3);
    return 0;
}

static int close_backend(void **state) {
    (void)state;
    if (available)
        rig_close(&rig);
    return 0;
}

static void new_trial(void) {
    if (!available)
        skip();
    memset(&trial, 0, sizeof trial);
}

/* Kinds of table: each optimizer, and then the three Adams with per_row_step. */
enum { RULE_COUNT = OPTIMIZER_COUNT + 3 };

static struct table_spec with_rule(struct table_spec spec, uint32_t rule) {
    spec.per_row_step = rule >= OPTIMIZER_COUNT;
    spec.optimizer = spec.per_row_step ? EMBC_ADAM + rule - OPTIMIZER_COUNT : rule;
    return spec;
}

static void add_feature(struct trial_feature feature) {
    feature.table = trial.table_count - 1;
    trial.features[trial.feature_count++] = feature;
}

static struct hyperparameters *add_table(struct table_spec spec, struct trial_feature feature) {
    trial.specs[trial.table_count] = spec;
    trial.rules[trial.table_count] = (struct step_rule){plain, 3};
    trial.table_count++;
    add_feature(feature);
    return &trial.rules[trial.table_count - 1].hyperparameters;
}

static struct trial_feature bags(embc_pooling pooling, uint32_t count, uint32_t longest,
                                 uint32_t keys) {
    return (struct trial_feature){
        .pooling = pooling, .bags = count, .longest = longest, .keys = keys};
}

static void check_trial(void) {
    trial_start(&trial, &rig);
    check_lookup(&trial);
    check_step(&trial);
    trial_end(&trial);
}

static void every_optimizer_and_dtype_matches_the_reference(void **state) {
    (void)state;
    static const uint32_t dims[] = {1,  2,  3,  4,  7,   8,   12,  16, 17,
                                    31, 32, 48, 64, 100, 128, 130, 260};
    for (int kind = 0; kind < RULE_COUNT * 6; kind++) {
        new_trial();
        for (size_t d = 0; d < COUNT_OF(dims); d++)
            add_table(with_rule((struct table_spec){dims[d], .dtype = kind % 3,
                                                    .state_dtype = kind % 2 * 2},
                                kind / 6),
                      bags(EMBC_SUM, 5, 4, 8));
        check_trial();
    }
}

static void the_widest_rows_match_the_reference(void **state) {
    (void)state;
    new_trial();
    for (uint32_t i = 0; i < 2 * RULE_COUNT; i++)
        add_table(with_rule((struct table_spec){EMBC_MAX_DIM - i % 2, .dtype = i % 3}, i / 2),
                  bags(EMBC_SUM, 3, 4, 3))
            ->max_norm = i % 4 == 0;
    check_trial();
}

static void every_dim_up_to_a_few_vectors_matches_the_reference(void **state) {
    (void)state;
    for (uint32_t first = 1; first < 160; first += TRIAL_TABLES) {
        new_trial();
        for (uint32_t dim = first; dim < first + TRIAL_TABLES; dim++)
            add_table((struct table_spec){dim, dim % 5, .dtype = dim % 3}, bags(EMBC_SUM, 3, 4, 4));
        check_trial();
    }
}

static void every_pooling_matches_alone_and_on_a_shared_table(void **state) {
    (void)state;
    static const uint32_t dims[] = {3, 20, 64, 128};
    for (uint32_t round = 0; round < 2 * COUNT_OF(dims); round++) {
        new_trial();
        trial.misalignment = round % 2;
        struct table_spec spec = {dims[round / 2], .optimizer = EMBC_ADAGRAD};
        for (uint32_t kind = 0; kind < 12; kind++) {
            struct trial_feature feature = bags(kind % 3, 9 + kind, 5, 20);
            feature.weighted = kind % 2;
            if (kind <= 6)
                add_table(spec, feature);
            else
                add_feature(feature);
        }
        add_table(spec, bags(EMBC_SUM, 7, 3, 9));
        add_feature(bags(EMBC_NONE, 12, 1, 9));
        /* A table's features need not be neighbours. */
        struct trial_feature moved = trial.features[8];
        trial.features[8] = trial.features[0];
        trial.features[0] = moved;
        check_trial();
    }
}

static void every_hyperparameter_matches_the_reference(void **state) {
    (void)state;
    for (int kind = 0; kind < RULE_COUNT * 2; kind++) {
        new_trial();
        struct table_spec spec =
            with_rule((struct table_spec){.dim = kind % 2 ? 64 : 21}, kind / 2);
        struct hyperparameters *h[14];
        for (size_t i = 0; i < COUNT_OF(h); i++)
            h[i] = add_table(spec, bags(EMBC_SUM, 6, 4, 8));
        h[0]->lr_decay = 0.5;
        h[1]->beta1 = 0.5, h[1]->beta2 = 0.75, h[1]->eps = 0.25;
        h[2]->weight_decay = 0.5;
        h[3]->weight_decay = 0.5, h[3]->decay_mode = EMBC_L2;
        h[4]->grad_scale = 0.125;
        h[5]->max_gradient = 0.5;
        h[6]->max_norm = 1;
        h[7]->max_norm = 1000;
        h[8]->bias_correction = false;
        h[9]->beta1 = h[9]->beta2 = 0, h[9]->eps = 0.5;
        *h[10] = (struct hyperparameters){
            0.3, 0.1, 0.8, 0.9, 0.01, 0.2, -2, 1.5, 2, EMBC_L2, .bias_correction = true};
        h[11]->l1 = 0.3, h[11]->l2 = 2;
        h[12]->ftrl_beta = 1.5;
        h[13]->lr = 0, h[13]->max_norm = 0.5;
        trial.specs[10].dtype = EMBC_BF16;
        trial.rules[7].step = UINT64_C(1) << 40;
        check_trial();
    }
}

static void hot_rows_and_long_bags_match_the_reference(void **state) {
    (void)state;
    new_trial();
    static const uint32_t uses[] = {SUM_CHUNK_USES - 1, SUM_CHUNK_USES, SUM_CHUNK_USES + 1,
                                    2 * SUM_CHUNK_USES, 2 * SUM_CHUNK_USES + 1};
    for (size_t i = 0; i < COUNT_OF(uses); i++)
        add_table((struct table_spec){64, .optimizer = EMBC_SGD}, bags(EMBC_NONE, uses[i], 1, 1));
    add_table((struct table_spec){64, .optimizer = EMBC_ADAM}, bags(EMBC_SUM, 600, 8, 30));
    add_table((struct table_spec){5, .optimizer = EMBC_ROWWISE_ADAGRAD},
              bags(EMBC_MEAN, 4, 900, 3));
    add_feature(bags(EMBC_SUM, 100, 3, 3));
    add_table((struct table_spec){300, .optimizer = EMBC_SGD}, bags(EMBC_SUM, 100, 9, 2));
    check_trial();
}

static void empty_bags_features_and_batches_are_harmless(void **state) {
    (void)state;
    struct table_spec spec = {8, .optimizer = EMBC_ADAM};
    for (int with_keys = 0; with_keys < 2; with_keys++) {
        new_trial();
        add_table(spec, bags(EMBC_MEAN, 5, 0, 1));
        add_table(spec, bags(EMBC_NONE, 0, 0, 1));
        add_table(spec, bags(EMBC_SUM, 0, 0, 1));
        if (with_keys)
            add_feature(bags(EMBC_MEAN, 20, 1, 5));
        check_trial();
    }
}

static void a_row_beyond_two_billion_elements_updates(void **state) {
    (void)state;
    new_trial();
    /* Untouched memory costs nothing, but a small machine may refuse to promise it. */
    trial.first_place = 8 * GIB + 4 * KIB;
    if (rig.backend->ops->resize(rig.backend, trial.first_place + MIB, NULL) != EMBC_OK)
        skip();
    add_table((struct table_spec){64, .optimizer = EMBC_ADAM}, bags(EMBC_SUM, 8, 4, 8));
    add_table((struct table_spec){3, .dtype = EMBC_FP16}, bags(EMBC_SUM, 8, 4, 8));
    check_trial();
}

static void resizing_keeps_the_rows(void **state) {
    (void)state;
    new_trial();
    add_table((struct table_spec){64, .optimizer = EMBC_ADAM}, bags(EMBC_SUM, 8, 4, 8));
    trial_start(&trial, &rig);
    static const uint64_t sizes[] = {5 * MIB, 40 * MIB + 16, MIB, 9 * MIB};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        assert_int_equal(rig.backend->ops->resize(rig.backend, sizes[i], NULL), EMBC_OK);
        check_lookup(&trial);
    }
    assert_int_not_equal(rig.backend->ops->resize(rig.backend, UINT64_C(1) << 60, NULL), EMBC_OK);
    check_step(&trial);
    trial_end(&trial);
}

static void inspection_finds_a_bad_value_anywhere(void **state) {
    (void)state;
    new_trial();
    add_table((struct table_spec){.dim = 7}, bags(EMBC_SUM, 11, 2, 4));
    add_table((struct table_spec){.dim = 7}, bags(EMBC_SUM, 11, 2, 4));
    trial_start(&trial, &rig);
    static const float bad[] = {NAN, -NAN, INFINITY, -INFINITY, -FP32_MAX};
    for (size_t i = 0; i < trial_float_count(&trial, 1); i++) {
        float *gradient = trial_floats(&trial, trial.gradients[1]);
        gradient[i] = bad[i % COUNT_OF(bad)];
        rig.backend->ops->inspect(rig.backend, &trial.batch, trial.gradients, trial.largest, NULL);
        rig_finish(&rig);
        assert_true(trial.largest[0] <= 1);
        assert_true(trial.largest[1] == (isfinite(gradient[i]) ? FP32_MAX : INFINITY));
        gradient[i] = 0;
    }
    trial_end(&trial);
}

/* Every weight and every state value of every row, and every gradient. */
static void fill_trial(float weight, float state_value, float gradient) {
    for (uint32_t i = 0; i < EMBC_MAX_DIM; i++) {
        values.arrays[0][i] = weight;
        values.arrays[1][i] = values.arrays[2][i] = values.arrays[3][i] = state_value;
    }
    for (uint32_t row = 0; row < trial.batch.row_count; row++)
        trial_set_row(&trial, row, &values);
    trial_upload(&trial);
    for (uint32_t f = 0; f < trial.feature_count; f++)
        for (size_t i = 0; i < trial_float_count(&trial, f); i++)
            trial_floats(&trial, trial.gradients[f])[i] = gradient;
}

static void expect_finite_rows(void) {
    for (uint32_t row = 0; row < trial.batch.row_count; row++) {
        const struct row_layout *layout = &trial.layouts[trial_table_of(&trial, row)];
        const struct row_array arrays[] = {layout->weight, layout->states[0], layout->states[1],
                                           layout->states[2]};
        trial_row(&trial, row, &values);
        for (size_t a = 0; a < COUNT_OF(arrays); a++)
            for (uint32_t i = 0; i < arrays[a].width; i++)
                assert_true(fabsf(values.arrays[a][i]) <=
                            (arrays[a].dtype == EMBC_FP16 ? FP16_MAX : FP32_MAX));
    }
}

static void no_step_leaves_a_row_that_is_not_finite(void **state) {
    (void)state;
    static const struct hyperparameters extremes[] = {
        {1e12, 0, 0.9, 0.999, 1e-300, 0, 1, 0, 0, EMBC_DECOUPLED, .bias_correction = true},
        {1e300, 0, 1 - 1e-15, 1 - 1e-15, 1e-300, 1e300, 1, 0, 0, EMBC_DECOUPLED,
         .bias_correction = true},
        {0, 0, 0, 0, 1e300, 1e300, 1e300, 0, 1e-300, EMBC_L2, .bias_correction = false},
        {1, 0, 0.5, 0.5, 1e-8, 1e30, 1, 1e300, 1e300, EMBC_L2, .bias_correction = true},
    };
    static const float inputs[][3] = {
        {FP32_MAX, FP32_MAX, GRADIENT_LIMIT}, {-FP32_MAX, 0, 0}, {0, 0, 1e-30F}, {1, 1, NAN}};
    for (uint32_t rule = 0; rule < RULE_COUNT; rule++) {
        new_trial();
        for (uint32_t i = 0; i < 6 * COUNT_OF(extremes); i++)
            *add_table(with_rule((struct table_spec){i % 2 ? 64 : 5, .dtype = i % 3,
                                                     .state_dtype = i % 3 ? EMBC_BF16 : EMBC_FP32},
                                 rule),
                       bags(EMBC_NONE, 1, 1, 1)) = extremes[i / 6];
        trial_start(&trial, &rig);
        for (size_t i = 0; i < 2 * COUNT_OF(inputs); i++) {
            if (i % 2 == 0)
                fill_trial(inputs[i / 2][0], inputs[i / 2][1], inputs[i / 2][2]);
            trial_step(&trial);
            expect_finite_rows();
        }
        trial_end(&trial);
    }
}

static void extreme_settings_still_give_the_right_weights(void **state) {
    (void)state;
    new_trial();
    for (int optimizer = 0; optimizer < OPTIMIZER_COUNT; optimizer++)
        add_table((struct table_spec){64, .optimizer = optimizer}, bags(EMBC_NONE, 1, 1, 1))->eps =
            1e-300;
    add_table((struct table_spec){.dim = 64}, bags(EMBC_NONE, 1, 1, 1))->max_norm = 0x1p-10;
    trial_start(&trial, &rig);
    fill_trial(0x1p127F, 0, 0);
    trial_step(&trial);
    for (uint32_t row = 0; row <= OPTIMIZER_COUNT; row++) {
        trial_row(&trial, row, &values);
        float expected = row == EMBC_FTRL ? 0 : row < OPTIMIZER_COUNT ? 0x1p127F : 0x1p-13F;
        assert_true(values.arrays[0][63] == expected);
    }
    trial_end(&trial);
}

/* Moves `start` by `fraction` of `spacing`, which rounding to nearest would lose or overstate. */
static void expect_unbiased(embc_dtype dtype, float start, float spacing, double fraction) {
    new_trial();
    enum { DIM = 256, ROWS = 40, STEPS = 4, COUNT = DIM * ROWS * STEPS };
    add_table((struct table_spec){DIM, .dtype = dtype}, bags(EMBC_NONE, ROWS, 1, 1 << 16))->lr = 1;
    trial_start(&trial, &rig);
    assert_int_equal(trial.batch.row_count, ROWS);
    static bool moved[COUNT];
    for (uint32_t step = 0, n = 0; step < STEPS; step++) {
        trial.rules[0].step = step + 1;
        fill_trial(start, 0, (float)(-spacing * fraction));
        trial_step(&trial);
        for (uint32_t row = 0; row < ROWS; row++) {
            trial_row(&trial, row, &values);
            for (uint32_t i = 0; i < DIM; i++, n++) {
                moved[n] = values.arrays[0][i] != start;
                assert_true(values.arrays[0][i] == start + (moved[n] ? spacing : 0));
            }
        }
    }
    /* The share that moved, and that moved along with the next element, row and step. */
    static const uint32_t strides[] = {0, 1, DIM, DIM * ROWS};
    for (size_t k = 0; k < COUNT_OF(strides); k++) {
        double share = 0;
        for (uint32_t n = 0; n < COUNT; n++)
            share += (double)(moved[n] && moved[(n + strides[k]) % COUNT]) / COUNT;
        double expected = k ? fraction * fraction : fraction;
        assert_true(fabs(share - expected) < 5 * sqrt(expected * (1 - expected) / COUNT));
    }
    trial_end(&trial);
}

static void stochastic_rounding_is_unbiased_and_independent(void **state) {
    (void)state;
    expect_unbiased(EMBC_BF16, 1, 0x1p-7F, 0.25);
    expect_unbiased(EMBC_BF16, -3, 0x1p-6F, 0.0625);
    expect_unbiased(EMBC_FP16, 1, 0x1p-10F, 0.625);
    expect_unbiased(EMBC_FP16, -2, 0x1p-10F, 0.125);
    expect_unbiased(EMBC_FP16, 0x5p-24F, 0x1p-24F, 0.25);
    expect_unbiased(EMBC_FP16, 0, -0x1p-24F, 0.03125);
}

/* The fp32 results are exact here, so each bit after rounding is known. */
static void rounding_follows_the_key_step_array_and_element(void **state) {
    (void)state;
    new_trial();
    const struct hyperparameters decay_alone = {.lr = 1,
                                                .beta1 = 0.5,
                                                .beta2 = 0.5,
                                                .eps = 1e30,
                                                .grad_scale = 1,
                                                .weight_decay = 0x1.4p-11};
    for (uint32_t i = 0; i < 4; i++)
        *add_table(
            (struct table_spec){i % 2 ? 64 : 19, EMBC_ADAM, 1 + i / 2, .state_dtype = EMBC_BF16},
            bags(EMBC_NONE, 1, 1, 1 << 16)) = decay_alone;
    trial_start(&trial, &rig);
    const float g = 0x1.0cp-3F;
    const float exact[] = {1 - 0x1.4p-11F, 0.5F + g / 2, 0.5F + g * g / 2};
    fill_trial(1, 1, g);
    trial_step(&trial);
    for (uint32_t row = 0; row < 4; row++) {
        uint64_t noise =
            row_noise(step_noise(trial.layouts[row].random_key, 3), trial.batch.row_keys[row]);
        trial_row(&trial, row, &values);
        for (uint32_t n = 0; n < 3 * trial.specs[row].dim; n++) {
            embc_dtype dtype = n % 3 ? EMBC_BF16 : trial.specs[row].dtype;
            uint32_t half =
                narrow_stochastic(dtype, exact[n % 3], element_noise(noise, n % 3, n / 3));
            assert_true(values.arrays[n % 3][n / 3] == widen(dtype, half));
        }
    }
    trial_end(&trial);
}

/* layout_test.c pins row_initialize() to the golden vectors. */
static void initial_rows_have_the_same_bits_as_on_the_host(void **state) {
    (void)state;
    static const uint32_t dims[] = {1, 6, 64, 131, 32, 1030};
    static const double scales[] = {0.01, 1e-39, 3e38, 1};
    for (uint32_t kind = 0; kind < 9; kind++) {
        new_trial();
        for (uint32_t i = 0; i < 12; i++)
            add_table((struct table_spec){dims[(i + kind) % 6], i / 2, kind % 3, i % 2 * 2,
                                          kind / 3, scales[i % 4], i, .initial_accumulator = 0.1},
                      bags(EMBC_NONE, 4, 1, 100));
        trial_start(&trial, &rig);
        for (uint32_t t = 0; t < trial.table_count; t++) {
            const struct batch_table *table = &trial.batch.tables[t];
            struct row_init inits[4];
            for (uint32_t i = 0, row = table->first_row; i < table->row_count; i++, row++)
                inits[i] = (struct row_init){trial.places[row], trial.batch.row_keys[row]};
            rig.backend->ops->initialize(
                rig.backend, &(struct init_list){table->layout, inits, table->row_count}, 1);
        }
        trial_download(&trial);
        for (uint32_t row = 0; row < trial.batch.row_count; row++) {
            const struct row_layout *layout = &trial.layouts[trial_table_of(&trial, row)];
            row_initialize(layout, trial.batch.row_keys[row], &values);
            assert_memory_equal(trial.staging.host + trial.moves[2 * row].offset, &values,
                                layout->row_bytes);
        }
        trial_end(&trial);
    }
}

static uint64_t digest(uint64_t sum, const void *bytes, size_t count) {
    for (size_t i = 0; i + sizeof sum <= count; i += sizeof sum) {
        uint64_t word;
        memcpy(&word, (const char *)bytes + i, sizeof word);
        sum = scramble(sum ^ word);
    }
    return sum;
}

/* Large enough for several tasks, with moments that decay into the subnormals. */
static uint64_t digest_of_a_large_run(uint32_t threads) {
    struct backend_rig own;
    assert_true(rig_open(&own, backend_name, threads));
    trial_start(&trial, &own);
    if (threads > 1) {
        check_lookup(&trial);
        check_step(&trial);
    } else {
        own.backend->ops->lookup(own.backend, &trial.batch, trial.places, trial.outputs, NULL);
        trial_step(&trial);
    }
    double norms[TRIAL_TABLES] = {0};
    own.backend->ops->measure(own.backend, &trial.batch, trial.gradients, trial.rules, norms, NULL);
    rig_finish(&own);
    uint64_t sum = digest(0, norms, sizeof norms);
    sum = digest(sum, trial.shared.host, trial.shared.bytes);
    sum = digest(sum, trial.staging.host, trial.staging.bytes);
    fill_trial(1, 1.2e-38F, 1e-39F);
    trial_step(&trial);
    sum = digest(sum, trial.staging.host, trial.staging.bytes);
    trial_end(&trial);
    rig_close(&own);
    return sum;
}

static void bits_do_not_depend_on_the_thread_count(void **state) {
    (void)state;
    new_trial();
    add_table((struct table_spec){128, .optimizer = EMBC_ADAM}, bags(EMBC_SUM, 700, 12, 2500));
    add_table((struct table_spec){250, EMBC_PARTIAL_ROWWISE_ADAM, .dtype = EMBC_BF16},
              bags(EMBC_NONE, 1800, 1, 900));
    uint64_t alone = digest_of_a_large_run(1);
    assert_int_equal(alone, digest_of_a_large_run(4));
}

static void rows_keep_their_bytes_through_any_order_of_moves(void **state) {
    (void)state;
    new_trial();
    check_random_moves(&rig, 300, 120);
    check_random_moves(&rig, 5000, 24);
}

static void a_shared_buffer_is_zeroed_and_cannot_be_resized(void **state) {
    (void)state;
    new_trial();
    struct buffer buffer;
    const struct backend_ops *ops = rig.backend->ops;
    assert_int_equal(ops->create_buffer(rig.backend, BUFFER_HOST, 5000, &buffer, NULL), EMBC_OK);
    assert_true(buffer.bytes >= 5000 && buffer.host[4999] == 0);
    assert_int_equal(ftruncate(buffer.descriptor, 0), -1);
    assert_int_equal(ftruncate(buffer.descriptor, GIB), -1);
    assert_int_equal(pwrite(buffer.descriptor, "x", 1, 4999), 1);
    assert_int_equal(buffer.host[4999], 'x');
    ops->destroy_buffer(rig.backend, &buffer);
    assert_int_not_equal(ops->create_buffer(rig.backend, BUFFER_HOST, SIZE_MAX, &buffer, NULL),
                         EMBC_OK);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_optimizer_and_dtype_matches_the_reference),
        cmocka_unit_test(the_widest_rows_match_the_reference),
        cmocka_unit_test(every_dim_up_to_a_few_vectors_matches_the_reference),
        cmocka_unit_test(every_pooling_matches_alone_and_on_a_shared_table),
        cmocka_unit_test(every_hyperparameter_matches_the_reference),
        cmocka_unit_test(hot_rows_and_long_bags_match_the_reference),
        cmocka_unit_test(empty_bags_features_and_batches_are_harmless),
        cmocka_unit_test(a_row_beyond_two_billion_elements_updates),
        cmocka_unit_test(resizing_keeps_the_rows),
        cmocka_unit_test(inspection_finds_a_bad_value_anywhere),
        cmocka_unit_test(no_step_leaves_a_row_that_is_not_finite),
        cmocka_unit_test(extreme_settings_still_give_the_right_weights),
        cmocka_unit_test(stochastic_rounding_is_unbiased_and_independent),
        cmocka_unit_test(rounding_follows_the_key_step_array_and_element),
        cmocka_unit_test(initial_rows_have_the_same_bits_as_on_the_host),
        cmocka_unit_test(bits_do_not_depend_on_the_thread_count),
        cmocka_unit_test(rows_keep_their_bytes_through_any_order_of_moves),
        cmocka_unit_test(a_shared_buffer_is_zeroed_and_cannot_be_resized),
    };
    if (getenv("EMBCACHE_TEST_FILTER"))
        cmocka_set_test_filter(getenv("EMBCACHE_TEST_FILTER"));
    static const char *const all[] = {"avx512", "avx2", "portable", "cuda"};
    int failures = 0;
    for (int i = 0; i < (argc > 1 ? argc - 1 : (int)COUNT_OF(all)); i++) {
        backend_name = argc > 1 ? argv[i + 1] : all[i];
        print_message("back end: %s\n", backend_name);
        failures += cmocka_run_group_tests_name(backend_name, tests, open_backend, close_backend);
    }
    return failures != 0;
}
