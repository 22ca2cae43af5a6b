/* Each optimizer's maths, once, for every back end. docs/optimizers.md has the formulas, and
 * protocol/base/optimizer.h the states. No switch over optimizers has a default, so that the
 * compiler reports one that is left out.
 *
 * A kernel updates a row in this order:
 *   1. g = the sum, over the row's uses, of use_scale * scaled_gradient(). See SUM_CHUNK_USES.
 *   2. g = decayed_gradient(g, w).
 *   3. With per_row_step: rate = advance_row_step(). Otherwise it is that of the coefficients.
 *   4. With a row-wise state: factor = rowwise_factor() of the sum of g * g over the row.
 *   5. update_element() for each element.
 *   6. If max_norm is set: w = (float)(w * max_norm_factor()), with the squares summed as doubles.
 *   7. Store, with narrow_stochastic() for 16-bit arrays.
 * Whatever the inputs, every value that comes out is finite. */
#ifndef EMBC_OPTIMIZERS_H
#define EMBC_OPTIMIZERS_H

#include "kernels/backend.h"
#include "kernels/rounding.h"

/* A row's uses are summed in chunks of this many, each in order and from zero, and then the chunks
 * in order. So a hot row can be shared out without its bits depending on who took which part. */
enum { SUM_CHUNK_USES = 64 };

/* 2^57: the squares of EMBC_MAX_DIM such values still have a finite sum. */
#define GRADIENT_LIMIT 1.44115188e+17F

#define FP32_MIN 1.17549435e-38F

/* Bias corrections are folded into both. */
struct update_rate {
    float step_size;
    float eps; /* never 0 or subnormal */
};

/* A step_rule, worked out in doubles and rounded once. Plain data, and all finite. */
struct coefficients {
    float grad_scale;
    float max_gradient;      /* FP32_MAX when off */
    float l2;                /* 0 unless the decay is l2 */
    float keep;              /* the share of a weight that decoupled decay leaves; else 1 */
    struct update_rate rate; /* with per_row_step, before the corrections */
    float beta1;
    float rest1; /* 1 - beta1 */
    float beta2;
    float rest2;
    float max_norm; /* 0 when off */
    uint64_t noise; /* for row_noise() */

    /* For per_row_step. Without bias correction the logarithms are so low that c1 and c2 are 1. */
    float log_beta1;
    float log_beta2;
    uint32_t corrects_eps;

    /* For FTRL. */
    float l1;
    float inverse_rate;
    float quadratic; /* ftrl_beta / rate + 2 * l2 */
};

#ifdef __cplusplus
extern "C" {
#endif
/* On the host. */
struct coefficients coefficients_of(const struct row_layout *, const struct step_rule *);
#ifdef __cplusplus
}
#endif

SHARED lanes scaled_gradient(const struct coefficients *c, lanes output_gradient) {
    return lanes_clamp(output_gradient * c->grad_scale, c->max_gradient);
}

SHARED lanes decayed_gradient(const struct coefficients *c, lanes g, lanes weight) {
    return lanes_clamp(g + weight * c->l2, GRADIENT_LIMIT);
}

/* 1 - e^y for y <= 0, good to a few units in the last place also where it is tiny. It is a series,
 * since libm's is slower and differs between machines. */
SHARED float one_minus_exp(float y) {
    y = y > -20 ? y : -20;
    int32_t k = (int32_t)(y * 1.44269504F - 0.5F);
    float r = y - (float)k * 0.693147181F;
    float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
    float expm1_r = r + r * r * (0.5F + r * (1.0F / 6 + r * tail));
    float scale = bits_float((uint32_t)(127 + k) << 23);
    return (1 - scale) - scale * expm1_r;
}

/* Counts an update of the row, and gives the rate for that count. The count stops at 2^24. */
SHARED struct update_rate advance_row_step(const struct coefficients *c, float *step) {
    *step += 1;
    float root = sqrtf(one_minus_exp(*step * c->log_beta2));
    float step_size = c->rate.step_size * (root / one_minus_exp(*step * c->log_beta1));
    float eps = c->corrects_eps ? c->rate.eps * root : c->rate.eps;
    struct update_rate rate = {step_size < FP32_MAX ? step_size : FP32_MAX,
                               eps > FP32_MIN ? eps : FP32_MIN};
    return rate;
}

/* Advances a row-wise optimizer's scalar, and gives what multiplies the row's direction. */
SHARED float rowwise_factor(embc_optimizer optimizer, const struct coefficients *c,
                            struct update_rate rate, float sum_of_squares, uint32_t dim,
                            float *scalar) {
    float mean = sum_of_squares / (float)dim;
    float next = 0;
    switch (optimizer) {
    case EMBC_ROWWISE_ADAGRAD:
        next = *scalar + mean;
        break;
    case EMBC_PARTIAL_ROWWISE_ADAM:
        next = c->beta2 * *scalar + c->rest2 * mean;
        break;
    case EMBC_SGD:
    case EMBC_ADAGRAD:
    case EMBC_ADAM:
    case EMBC_SPARSE_ADAM:
    case EMBC_FTRL:
        __builtin_unreachable(); /* they have no row-wise state */
    }
    *scalar = next < FP32_MAX ? next : FP32_MAX;
    float factor = rate.step_size / (sqrtf(*scalar) + rate.eps);
    return factor < FP32_MAX ? factor : FP32_MAX;
}

/* One element of a row. Only the optimizer's element-wise states are read and written. */
struct element {
    lanes weight;
    lanes states[MAX_ELEMENTWISE_STATES];
};

/* FTRL-Proximal. Its states are n and z, and the new weight follows from them alone. */
SHARED void update_ftrl(const struct coefficients *c, lanes g, struct element *e) {
    lanes sum = lanes_min(e->states[0] + g * g, lanes_of(FP32_MAX));
    lanes root = lanes_sqrt(sum);
    lanes sigma =
        lanes_min((root - lanes_sqrt(e->states[0])) * c->inverse_rate, lanes_of(FP32_MAX));
    lanes weight = lanes_clamp(e->weight * c->keep, FP32_MAX);
    lanes linear = lanes_clamp(e->states[1] + (g - sigma * weight), FP32_MAX);
    lanes quadratic = root * c->inverse_rate + c->quadratic;
    /* 1, or 0 where the divisor is: a gradient can be so small that its square is lost. */
    lanes defined = lanes_min(quadratic * FP32_MAX, lanes_of(1));
    lanes excess = lanes_clamp(linear, c->l1) - linear;
    e->weight = lanes_clamp(excess * defined / lanes_max(quadratic, lanes_of(FP32_MIN)), FP32_MAX);
    e->states[0] = sum;
    e->states[1] = linear;
}

/* `rowwise` is whether the optimizer has a row-wise state; only then is `factor` used. Optimizers
 * share a case by family, because ptxas turns a switch with more targets into an indirect jump. */
SHARED void update_element(embc_optimizer optimizer, bool rowwise, const struct coefficients *c,
                           struct update_rate rate, lanes g, float factor, struct element *e) {
    if (optimizer == EMBC_FTRL) {
        if (rate.step_size != 0)
            update_ftrl(c, g, e);
        return;
    }
    lanes change = {0};
    switch (optimizer) {
    case EMBC_SGD:
        change = g * rate.step_size;
        break;
    case EMBC_ADAGRAD:
    case EMBC_ROWWISE_ADAGRAD:
        if (rowwise) {
            change = g * factor;
        } else {
            e->states[0] = lanes_min(e->states[0] + g * g, lanes_of(FP32_MAX));
            change = g * rate.step_size / (lanes_sqrt(e->states[0]) + rate.eps);
        }
        break;
    case EMBC_ADAM:
    case EMBC_PARTIAL_ROWWISE_ADAM:
    case EMBC_SPARSE_ADAM:
        /* Both moments are averages, so they stay within the range of their inputs. */
        e->states[0] = e->states[0] * c->beta1 + g * c->rest1;
        if (rowwise) {
            change = e->states[0] * factor;
        } else {
            e->states[1] = e->states[1] * c->beta2 + g * g * c->rest2;
            change = e->states[0] * rate.step_size / (lanes_sqrt(e->states[1]) + rate.eps);
        }
        break;
    case EMBC_FTRL:
        __builtin_unreachable();
    }
    e->weight = lanes_clamp(e->weight * c->keep - change, FP32_MAX);
}

/* In doubles, since the square of a large weight overflows fp32. */
SHARED double max_norm_factor(const struct coefficients *c, double squared_norm) {
    double norm = sqrt(squared_norm);
    return norm > c->max_norm ? c->max_norm / norm : 1.0;
}

#endif
