#include "kernels/optimizers.h"

#include "protocol/base/optimizer.h"

#include <float.h>

static float finite_float(double value) {
    return (float)fmax(fmin(value, FP32_MAX), -FP32_MAX);
}

/* For settings that must not round to 0, which would divide by it or switch them off. */
static float positive_float(double value) {
    return finite_float(fmax(value, FLT_MIN));
}

static float log_of(double beta) {
    return (float)log(fmax(beta, FLT_MIN));
}

struct coefficients coefficients_of(const struct row_layout *layout, const struct step_rule *rule) {
    const struct hyperparameters *h = &rule->hyperparameters;
    double t = (double)rule->step;
    double rate = h->lr / (1 + (t - 1) * h->lr_decay);
    double step_size = rate;
    double eps = h->eps;
    const struct optimizer_traits *traits = &optimizer_traits[layout->optimizer];
    bool corrects = traits->has_betas && h->bias_correction;
    bool stays = layout->optimizer == EMBC_FTRL && rate < FLT_MIN;
    if (corrects && !layout->states[STEP_STATE].width) {
        /* (m / c1) / (sqrt(v / c2) + eps) = (sqrt(c2) / c1) m / (sqrt(v) + sqrt(c2) eps) */
        double root = sqrt(1 - pow(h->beta2, t));
        step_size *= root / (1 - pow(h->beta1, t));
        if (!traits->eps_before_correction)
            eps *= root;
    }
    return (struct coefficients){
        .grad_scale = finite_float(h->grad_scale),
        .max_gradient = h->max_gradient > 0 ? positive_float(h->max_gradient) : FP32_MAX,
        .l2 = h->decay_mode == EMBC_L2 ? finite_float(h->weight_decay) : 0,
        .keep = h->decay_mode == EMBC_L2 ? 1 : finite_float(1 - rate * h->weight_decay),
        .rate = {stays ? 0 : finite_float(step_size), positive_float(eps)},
        .beta1 = (float)h->beta1,
        .rest1 = (float)(1 - h->beta1),
        .beta2 = (float)h->beta2,
        .rest2 = (float)(1 - h->beta2),
        .max_norm = h->max_norm > 0 && !stays ? positive_float(h->max_norm) : 0,
        .noise = step_noise(layout->random_key, rule->step),
        .log_beta1 = log_of(corrects ? h->beta1 : 0),
        .log_beta2 = log_of(corrects ? h->beta2 : 0),
        .corrects_eps = !traits->eps_before_correction,
        .l1 = finite_float(h->l1),
        .inverse_rate = finite_float(1 / fmax(rate, FLT_MIN)),
        .quadratic = finite_float(h->ftrl_beta / fmax(rate, FLT_MIN) + 2 * h->l2),
    };
}
