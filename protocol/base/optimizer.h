/* The one description of each optimizer: its name, its defaults, and the state arrays that it keeps
 * beside a row's weights. The row layout, the checks of written values, the library, embctl and
 * Python all follow from it. The maths is in kernels/optimizers.h, and docs/development.md lists
 * the steps for adding an optimizer.
 *
 * The table is in a header so that the CPU kernels can fold it into their specialised loops. It is
 * C only: CUDA kernels find what they need of it in struct row_layout. */
#ifndef EMBC_OPTIMIZER_H
#define EMBC_OPTIMIZER_H

#include "protocol/base/table_spec.h"

struct optimizer_state {
    const char *name;
    bool rowwise;               /* it is one fp32 value for the whole row, not `dim` values */
    bool never_negative;        /* it is a count or a sum of squares: a negative one is refused */
    bool starts_at_accumulator; /* a new row has initial_accumulator here, not 0 */
};

struct optimizer_traits {
    const char *name;
    double default_eps;
    bool has_betas; /* it keeps moving averages, to which betas and bias_correction apply */
    /* It adds eps to the root of the second moment before bias correction, not after. */
    bool eps_before_correction;
    uint32_t state_count;
    /* In their order in a row, which stores depend on. Row-wise states come last. */
    struct optimizer_state states[EMBC_MAX_STATES];
};

/* Sets `states` and counts them. */
#define WITH_STATES(...)                                                                           \
    .states = {__VA_ARGS__}, .state_count = sizeof((struct optimizer_state[]){__VA_ARGS__}) /      \
                                            sizeof(struct optimizer_state)

/* clang-format off */
static const struct optimizer_traits optimizer_traits[] = {
    [EMBC_SGD] = {
        .name = "sgd", .default_eps = 1e-8,
    },
    [EMBC_ADAGRAD] = {
        .name = "adagrad", .default_eps = 1e-10,
        WITH_STATES({"sum", .never_negative = true, .starts_at_accumulator = true}),
    },
    [EMBC_ROWWISE_ADAGRAD] = {
        .name = "rowwise_adagrad", .default_eps = 1e-8,
        WITH_STATES({"sum", .rowwise = true, .never_negative = true, .starts_at_accumulator = true}),
    },
    [EMBC_ADAM] = {
        .name = "adam", .default_eps = 1e-8, .has_betas = true,
        WITH_STATES({.name = "exp_avg"}, {"exp_avg_sq", .never_negative = true}),
    },
    [EMBC_PARTIAL_ROWWISE_ADAM] = {
        .name = "partial_rowwise_adam", .default_eps = 1e-8, .has_betas = true,
        WITH_STATES({.name = "exp_avg"}, {"exp_avg_sq", .rowwise = true, .never_negative = true}),
    },
    [EMBC_SPARSE_ADAM] = {
        .name = "sparse_adam", .default_eps = 1e-8, .has_betas = true,
        .eps_before_correction = true,
        WITH_STATES({.name = "exp_avg"}, {"exp_avg_sq", .never_negative = true}),
    },
    [EMBC_FTRL] = {
        .name = "ftrl", .default_eps = 1e-8,
        WITH_STATES({"sum", .never_negative = true, .starts_at_accumulator = true},
                    {.name = "linear"}),
    },
};
/* clang-format on */

#undef WITH_STATES

enum { OPTIMIZER_COUNT = sizeof optimizer_traits / sizeof *optimizer_traits };

/* How many state arrays have a value for each weight. They are the first ones. */
static inline uint32_t elementwise_states(embc_optimizer optimizer) {
    const struct optimizer_traits *traits = &optimizer_traits[optimizer];
    uint32_t count = 0;
    for (uint32_t s = 0; s < EMBC_MAX_STATES; s++)
        count += s < traits->state_count && !traits->states[s].rowwise;
    return count;
}

/* Whether a row-wise state follows those arrays. */
static inline bool is_rowwise(embc_optimizer optimizer) {
    return elementwise_states(optimizer) < optimizer_traits[optimizer].state_count;
}

/* A table's states are its optimizer's, and with per_row_step one more. */
static inline uint32_t state_count(const struct table_spec *spec) {
    return optimizer_traits[spec->optimizer].state_count + spec->per_row_step;
}

/* All zeros where the table has no such state. */
static inline struct optimizer_state state_of(const struct table_spec *spec, uint32_t state) {
    if (state >= state_count(spec))
        return (struct optimizer_state){0};
    if (state == STEP_STATE)
        return (struct optimizer_state){"step", .rowwise = true, .never_negative = true};
    return optimizer_traits[spec->optimizer].states[state];
}

/* How many values a row has in state array `state`: 0 where the table has no such array. */
static inline uint32_t state_width(const struct table_spec *spec, uint32_t state) {
    if (state >= state_count(spec))
        return 0;
    return state_of(spec, state).rowwise ? 1 : spec->dim;
}

#endif
