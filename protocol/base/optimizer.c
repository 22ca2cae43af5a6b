#include "protocol/base/optimizer.h"

const struct optimizer_traits optimizer_traits[OPTIMIZER_COUNT] = {
    [EMBC_SGD] = {.name = "sgd"},
    [EMBC_ADAGRAD] = {"adagrad", 1, {{"sum", false}}},
    [EMBC_ROWWISE_ADAGRAD] = {"rowwise_adagrad", 1, {{"sum", true}}},
    [EMBC_ADAM] = {"adam", 2, {{"exp_avg", false}, {"exp_avg_sq", false}}},
    [EMBC_PARTIAL_ROWWISE_ADAM] = {"partial_rowwise_adam",
                                   2,
                                   {{"exp_avg", false}, {"exp_avg_sq", true}}},
    [EMBC_SPARSE_ADAM] = {"sparse_adam", 2, {{"exp_avg", false}, {"exp_avg_sq", false}}},
};

uint32_t state_width(const embc_table_spec *spec, uint32_t state) {
    const struct optimizer_traits *traits = &optimizer_traits[spec->optimizer];
    if (state >= traits->state_count)
        return 0;
    return traits->states[state].rowwise ? 1 : spec->dim;
}
