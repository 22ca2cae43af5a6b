/* The names of the enumerations, what callers may ask about an optimizer, and the defaults. */
#include "client/lib/public_structs.h"
#include "protocol/base/optimizer.h"
#include "protocol/base/util.h"

#define NAME_AT(names, value) ((unsigned)(value) < COUNT_OF(names) ? (names)[value] : NULL)

const char *embc_status_name(embc_status status) {
    static const char *const names[] = {
        [EMBC_OK] = "ok",
        [EMBC_INVALID] = "invalid",
        [EMBC_NOT_FOUND] = "not_found",
        [EMBC_CONFLICT] = "conflict",
        [EMBC_NOT_FINITE] = "not_finite",
        [EMBC_CACHE_TOO_SMALL] = "cache_too_small",
        [EMBC_LIMIT] = "limit",
        [EMBC_NO_MEMORY] = "no_memory",
        [EMBC_IO] = "io",
        [EMBC_CORRUPT] = "corrupt",
        [EMBC_VERSION] = "version",
        [EMBC_DENIED] = "denied",
        [EMBC_STALE] = "stale",
        [EMBC_DISCONNECTED] = "disconnected",
        [EMBC_TIMEOUT] = "timeout",
        [EMBC_INTERRUPTED] = "interrupted",
        [EMBC_PROTOCOL] = "protocol",
        [EMBC_DEVICE] = "device",
    };
    return NAME_AT(names, status);
}

const char *embc_optimizer_name(embc_optimizer optimizer) {
    return (unsigned)optimizer < OPTIMIZER_COUNT ? optimizer_traits[optimizer].name : NULL;
}

const char *embc_dtype_name(embc_dtype dtype) {
    static const char *const names[] = {"fp32", "fp16", "bf16"};
    return NAME_AT(names, dtype);
}

const char *embc_init_name(embc_init init) {
    static const char *const names[] = {"uniform", "normal", "zeros"};
    return NAME_AT(names, init);
}

const char *embc_state_name(embc_optimizer optimizer, uint32_t state) {
    if (!embc_optimizer_name(optimizer) || state >= optimizer_traits[optimizer].state_count)
        return NULL;
    return optimizer_traits[optimizer].states[state].name;
}

uint32_t embc_state_width(const embc_table_spec *spec, uint32_t state) {
    struct table_spec own = table_spec_of(spec);
    return embc_optimizer_name(spec->optimizer) ? state_width(&own, state) : 0;
}

bool embc_state_is_rowwise(embc_optimizer optimizer, uint32_t state) {
    return embc_state_name(optimizer, state) && optimizer_traits[optimizer].states[state].rowwise;
}

bool embc_optimizer_has_betas(embc_optimizer optimizer) {
    return embc_optimizer_name(optimizer) && optimizer_traits[optimizer].has_betas;
}

embc_table_spec embc_default_spec(uint32_t dim, embc_optimizer optimizer) {
    return (embc_table_spec){.dim = dim, .optimizer = optimizer, .init_scale = 0.01};
}

embc_hyperparameters embc_default_hyperparameters(embc_optimizer optimizer, double lr) {
    embc_optimizer known = embc_optimizer_name(optimizer) ? optimizer : EMBC_SGD;
    return (embc_hyperparameters){.lr = lr,
                                  .beta1 = 0.9,
                                  .beta2 = 0.999,
                                  .eps = optimizer_traits[known].default_eps,
                                  .grad_scale = 1,
                                  .bias_correction = true};
}
