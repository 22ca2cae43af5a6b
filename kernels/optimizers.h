/* Each optimizer's maths, once, for every back end. docs/optimizers.md has the formulas.
 *
 * A kernel updates a row in this order:
 *   1. g = the sum, over the row's uses, of use_scale * scaled_gradient(). See SUM_CHUNK_USES.
 *   2. g = decayed_gradient(g, w).
 *   3. If is_rowwise(): factor = rowwise_factor() of the sum of g * g over the row.
 *   4. update_element() for each element.
 *   5. If max_norm is set: w = (float)(w * max_norm_factor()), with the squares summed as doubles.
 *   6. Store, with narrow_stochastic() for 16-bit arrays.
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

/* A step_rule, worked out in doubles and rounded once. Plain data, and all finite. */
struct coefficients {
    float grad_scale;
    float max_gradient; /* FP32_MAX when off */
    float l2;           /* 0 unless the decay is l2 */
    float keep;         /* 1 unless the decay is decoupled */
    float step_size;    /* bias corrections are folded into this and eps */
    float eps;          /* a normal number */
    float beta1;
    float rest1; /* 1 - beta1 */
    float beta2;
    float rest2;
    float max_norm; /* 0 when off */
    uint64_t noise; /* for row_noise() */
};

#ifdef __cplusplus
extern "C" {
#endif
/* On the host. */
struct coefficients coefficients_of(const struct row_layout *, const struct step_rule *);
#ifdef __cplusplus
}
#endif

/* Whether the last state array is one fp32 scalar. */
SHARED bool is_rowwise(embc_optimizer optimizer) {
    return optimizer == EMBC_ROWWISE_ADAGRAD || optimizer == EMBC_PARTIAL_ROWWISE_ADAM;
}

/* How many state arrays, from the first, have a value for each element. */
SHARED uint32_t elementwise_states(embc_optimizer optimizer) {
    if (optimizer == EMBC_ADAM || optimizer == EMBC_SPARSE_ADAM)
        return 2;
    return optimizer == EMBC_ADAGRAD || optimizer == EMBC_PARTIAL_ROWWISE_ADAM;
}

SHARED lanes scaled_gradient(const struct coefficients *c, lanes output_gradient) {
    return lanes_clamp(output_gradient * c->grad_scale, c->max_gradient);
}

SHARED lanes decayed_gradient(const struct coefficients *c, lanes g, lanes weight) {
    return lanes_clamp(g + weight * c->l2, GRADIENT_LIMIT);
}

/* Advances a row-wise optimizer's scalar, and gives what multiplies the row's direction. */
SHARED float rowwise_factor(embc_optimizer optimizer, const struct coefficients *c,
                            float sum_of_squares, uint32_t dim, float *scalar) {
    float mean = sum_of_squares / (float)dim;
    float next =
        optimizer == EMBC_ROWWISE_ADAGRAD ? *scalar + mean : c->beta2 * *scalar + c->rest2 * mean;
    *scalar = next < FP32_MAX ? next : FP32_MAX;
    float factor = c->step_size / (sqrtf(*scalar) + c->eps);
    return factor < FP32_MAX ? factor : FP32_MAX;
}

/* One element of a row. States beyond elementwise_states() are neither read nor written. */
struct element {
    lanes weight;
    lanes states[EMBC_MAX_STATES];
};

/* `factor` matters to the row-wise optimizers alone. */
SHARED void update_element(embc_optimizer optimizer, const struct coefficients *c, lanes g,
                           float factor, struct element *e) {
    lanes change;
    if (optimizer == EMBC_SGD) {
        change = g * c->step_size;
    } else if (optimizer == EMBC_ROWWISE_ADAGRAD) {
        change = g * factor;
    } else if (optimizer == EMBC_ADAGRAD) {
        e->states[0] = lanes_min(e->states[0] + g * g, lanes_of(FP32_MAX));
        change = g * c->step_size / (lanes_sqrt(e->states[0]) + c->eps);
    } else {
        /* Both moments are averages, so they stay within the range of their inputs. */
        e->states[0] = e->states[0] * c->beta1 + g * c->rest1;
        if (optimizer == EMBC_PARTIAL_ROWWISE_ADAM) {
            change = e->states[0] * factor;
        } else {
            e->states[1] = e->states[1] * c->beta2 + g * g * c->rest2;
            change = e->states[0] * c->step_size / (lanes_sqrt(e->states[1]) + c->eps);
        }
    }
    e->weight = lanes_clamp(e->weight * c->keep - change, FP32_MAX);
}

/* In doubles, since the square of a large weight overflows fp32. */
SHARED double max_norm_factor(const struct coefficients *c, double squared_norm) {
    double norm = sqrt(squared_norm);
    return norm > c->max_norm ? c->max_norm / norm : 1.0;
}

#endif
