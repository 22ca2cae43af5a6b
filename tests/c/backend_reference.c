/* The formulas of docs/optimizers.md as they are written there. It shares no maths with the
 * kernels, and goes by the keys, not by the transpose. */
#include "tests/c/backend_trial.h"

#include "protocol/base/util.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A few fp32 roundings, relative to the terms that went into a value. */
#define ROUNDING 2e-6

static void expect_near(const char *what, uint32_t table, size_t index, double found,
                        double expected, double tolerance) {
    if (!(fabs(found - expected) <= tolerance))
        fail_msg("table %u, %s[%zu]: %.9g, expected %.9g within %.3g", table, what, index, found,
                 expected, tolerance);
}

struct bag_keys {
    uint32_t first;
    uint32_t end;
};

static struct bag_keys keys_of_bag(const struct batch *batch, uint32_t f, uint32_t bag) {
    const struct batch_feature *feature = &batch->features[f];
    const uint32_t *offsets = batch->offsets + feature->first_offset;
    if (feature->pooling == EMBC_NONE)
        return (struct bag_keys){feature->first_key + bag, feature->first_key + bag + 1};
    return (struct bag_keys){feature->first_key + offsets[bag],
                             feature->first_key + offsets[bag + 1]};
}

static double key_scale(const struct batch *batch, uint32_t f, struct bag_keys bag, uint32_t key) {
    double weight = batch->features[f].weighted ? batch->key_weights[key] : 1;
    return batch->features[f].pooling == EMBC_MEAN ? weight / (bag.end - bag.first) : weight;
}

/* A sum, and the sum of its terms' magnitudes, which bounds what rounding can do to it. */
struct sum {
    double value;
    double size;
};

static void add_term(struct sum *sum, double term) {
    sum->value += term;
    sum->size += fabs(term);
}

static void check_bag(const struct trial *trial, uint32_t f, uint32_t bag) {
    static struct row_values row;
    static struct sum sums[EMBC_MAX_DIM];
    const struct batch *batch = &trial->batch;
    uint32_t table = batch->features[f].table;
    size_t dim = trial->specs[table].dim;
    memset(sums, 0, dim * sizeof sums[0]);
    struct bag_keys keys = keys_of_bag(batch, f, bag);
    for (uint32_t key = keys.first; key < keys.end; key++) {
        trial_row(trial, batch->key_rows[key], &row);
        double scale = key_scale(batch, f, keys, key);
        for (size_t i = 0; i < dim; i++)
            add_term(&sums[i], scale * row.arrays[0][i]);
    }
    const float *output = trial_floats(trial, trial->outputs[f]);
    bool exact = keys.end - keys.first <= 1 && !batch->features[f].weighted;
    /* Each addition rounds, and those of a repeated key may all go one way. */
    double rounding = exact ? 0 : ROUNDING + (keys.end - keys.first) * 0x1p-25;
    for (size_t i = 0; i < dim; i++)
        expect_near("output", table, bag * dim + i, output[bag * dim + i], sums[i].value,
                    rounding * sums[i].size);
}

void check_lookup(struct trial *trial) {
    struct backend *backend = trial->rig->backend;
    for (uint32_t f = 0; f < trial->feature_count; f++)
        memset(trial_floats(trial, trial->outputs[f]), 0xFF,
               trial_float_count(trial, f) * sizeof(float));
    backend->ops->lookup(backend, &trial->batch, trial->places, trial->outputs, NULL);
    rig_finish(trial->rig);
    for (uint32_t f = 0; f < trial->feature_count; f++) {
        for (uint32_t bag = 0; bag < trial->features[f].bags; bag++)
            check_bag(trial, f, bag);
        const float *output = trial_floats(trial, trial->outputs[f]);
        assert_true(isnan(output[-1]) && isnan(output[trial_float_count(trial, f)]));
    }
}

/* Adds one feature's part to its table's g, [row_count, dim]. Gives its largest magnitude. */
static double add_gradients(const struct trial *trial, uint32_t f, struct sum *g) {
    const struct batch *batch = &trial->batch;
    uint32_t table = batch->features[f].table;
    const struct hyperparameters *h = &trial->rules[table].hyperparameters;
    double limit = h->max_gradient > 0 ? h->max_gradient : INFINITY;
    size_t dim = trial->specs[table].dim;
    const float *gradient = trial_floats(trial, trial->gradients[f]);
    double largest = 0;
    for (size_t i = 0; i < trial_float_count(trial, f); i++) {
        largest = fmax(largest, fabsf(gradient[i]));
        double clamped = fmin(fmax(h->grad_scale * gradient[i], -limit), limit);
        struct bag_keys keys = keys_of_bag(batch, f, i / dim);
        for (uint32_t key = keys.first; key < keys.end; key++) {
            size_t row = batch->key_rows[key] - batch->tables[table].first_row;
            add_term(&g[row * dim + i % dim], key_scale(batch, f, keys, key) * clamped);
        }
    }
    return largest;
}

struct exact_row {
    double arrays[1 + MAX_STATES][EMBC_MAX_DIM];
};

/* What the learning rate multiplies, for element i. Advances the state. */
static double direction(embc_optimizer optimizer, const struct step_rule *rule, size_t i, double g,
                        double mean_square, struct exact_row *row) {
    const struct hyperparameters *h = &rule->hyperparameters;
    double c1 = h->bias_correction ? 1 - pow(h->beta1, (double)rule->step) : 1;
    double c2 = h->bias_correction ? 1 - pow(h->beta2, (double)rule->step) : 1;
    double *first = row->arrays[1];
    double *second = row->arrays[2];
    switch (optimizer) {
    case EMBC_SGD:
        return g;
    case EMBC_ADAGRAD:
        first[i] += g * g;
        return g / (sqrt(first[i]) + h->eps);
    case EMBC_ROWWISE_ADAGRAD:
        first[0] += i == 0 ? mean_square : 0;
        return g / (sqrt(first[0]) + h->eps);
    case EMBC_PARTIAL_ROWWISE_ADAM:
        first[i] = h->beta1 * first[i] + (1 - h->beta1) * g;
        second[0] = i == 0 ? h->beta2 * second[0] + (1 - h->beta2) * mean_square : second[0];
        return first[i] / c1 / (sqrt(second[0] / c2) + h->eps);
    case EMBC_ADAM:
    case EMBC_SPARSE_ADAM:
        first[i] = h->beta1 * first[i] + (1 - h->beta1) * g;
        second[i] = h->beta2 * second[i] + (1 - h->beta2) * g * g;
        if (optimizer == EMBC_ADAM)
            return first[i] / c1 / (sqrt(second[i] / c2) + h->eps);
        return sqrt(c2) / c1 * first[i] / (sqrt(second[i]) + h->eps);
    case EMBC_FTRL:
        break;
    }
    return NAN;
}

static void follow_leader(const struct hyperparameters *h, double rate, double g, double *w,
                          double *n, double *z) {
    *z += g - (sqrt(*n + g * g) - sqrt(*n)) / rate * *w;
    *n += g * g;
    *w = (fmin(fmax(*z, -h->l1), h->l1) - *z) / ((sqrt(*n) + h->ftrl_beta) / rate + 2 * h->l2);
}

static void update_exactly(const struct table_spec *spec, const struct step_rule *rule,
                           struct sum *g, struct exact_row *row) {
    const struct hyperparameters *h = &rule->hyperparameters;
    double rate = h->lr / (1 + (double)(rule->step - 1) * h->lr_decay);
    double *w = row->arrays[0];
    if (spec->optimizer == EMBC_FTRL && rate == 0)
        return;
    struct step_rule own = {*h, spec->per_row_step ? (uint64_t)++row->arrays[3][0] : rule->step};
    double mean_square = 0;
    for (size_t i = 0; i < spec->dim; i++) {
        g[i].value += h->decay_mode == EMBC_L2 ? h->weight_decay * w[i] : 0;
        mean_square += g[i].value * g[i].value / spec->dim;
    }
    double squares = 0;
    for (size_t i = 0; i < spec->dim; i++) {
        w[i] *= h->decay_mode == EMBC_DECOUPLED ? 1 - rate * h->weight_decay : 1;
        if (spec->optimizer == EMBC_FTRL)
            follow_leader(h, rate, g[i].value, &w[i], &row->arrays[1][i], &row->arrays[2][i]);
        else
            w[i] -= rate * direction(spec->optimizer, &own, i, g[i].value, mean_square, row);
        squares += w[i] * w[i];
    }
    for (size_t i = 0; h->max_norm > 0 && sqrt(squares) > h->max_norm && i < spec->dim; i++)
        w[i] *= h->max_norm / sqrt(squares);
}

/* The distance between the two values of a dtype that lie around `value`. */
static double spacing(embc_dtype dtype, double value) {
    if (dtype == EMBC_FP32 || value == 0)
        return 0;
    return dtype == EMBC_BF16 ? ldexp(1, ilogb(value) - 7)
                              : fmax(ldexp(1, ilogb(value) - 10), 0x1p-24);
}

static void check_row(const struct trial *trial, uint32_t row, const char *before, struct sum *g) {
    static struct row_values values;
    static struct exact_row exact;
    uint32_t t = trial_table_of(trial, row);
    const struct row_layout *layout = &trial->layouts[t];
    const struct row_array arrays[] = {layout->weight, layout->states[0], layout->states[1],
                                       layout->states[2]};
    row_unpack(layout, before + trial->moves[2 * row].offset, values.arrays[0],
               (float *[]){values.arrays[1], values.arrays[2], values.arrays[3]});
    for (size_t a = 0; a < COUNT_OF(arrays); a++)
        for (size_t i = 0; i < arrays[a].width; i++)
            exact.arrays[a][i] = values.arrays[a][i];
    update_exactly(&trial->specs[t], &trial->rules[t], g, &exact);
    trial_row(trial, row, &values);
    for (size_t a = 0; a < COUNT_OF(arrays); a++) {
        for (size_t i = 0; i < arrays[a].width; i++) {
            double expected = exact.arrays[a][i];
            double size = 1 + fabs(expected) + g[i].size * (1 + (a ? fabs(g[i].value) : 0));
            if (layout->optimizer == EMBC_FTRL && a == 2) /* its terms are divided by the rate */
                size *= 10;
            expect_near(a ? "state" : "weight", t, i, values.arrays[a][i], expected,
                        ROUNDING * size + spacing(arrays[a].dtype, expected));
        }
    }
}

static void check_table(const struct trial *trial, uint32_t t, const char *before,
                        double squared_norm) {
    const struct batch_table *table = &trial->batch.tables[t];
    size_t dim = trial->specs[t].dim;
    struct sum *g = test_calloc(table->row_count * dim + 1, sizeof *g);
    double largest = 0;
    for (uint32_t f = 0; f < trial->feature_count; f++)
        if (trial->features[f].table == t)
            largest = fmax(largest, add_gradients(trial, f, g));
    expect_near("largest", t, 0, trial->largest[t], largest, 0);
    struct sum norm = {0};
    for (size_t i = 0; i < table->row_count * dim; i++) {
        norm.value += g[i].value * g[i].value;
        norm.size += 2 * fabs(g[i].value) * g[i].size;
    }
    expect_near("squared norm", t, 0, squared_norm, norm.value, ROUNDING * norm.size);
    for (uint32_t row = 0; row < table->row_count; row++)
        check_row(trial, table->first_row + row, before, g + row * dim);
    test_free(g);
}

void check_step(struct trial *trial) {
    struct backend *backend = trial->rig->backend;
    char *before = test_malloc(trial->staging.bytes);
    memcpy(before, trial->staging.host, trial->staging.bytes);
    double squared_norms[TRIAL_TABLES];
    backend->ops->inspect(backend, &trial->batch, trial->gradients, trial->largest, NULL);
    backend->ops->measure(backend, &trial->batch, trial->gradients, trial->rules, squared_norms,
                          NULL);
    trial_step(trial);
    for (uint32_t t = 0; t < trial->table_count; t++)
        check_table(trial, t, before, squared_norms[t]);
    test_free(before);
}
