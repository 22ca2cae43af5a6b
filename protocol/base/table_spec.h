/* A table's declaration and a step's settings, as all code behind the library's public calls has
 * them. Each is the public struct of a like name, which the ABI fixes, and the fields that have
 * been added since. Callers give those as named options: see protocol/options.h. */
#ifndef EMBC_TABLE_SPEC_H
#define EMBC_TABLE_SPEC_H

#include "protocol/base/expiry.h"
#include "protocol/base/types.h"

enum { MAX_STATES = 3, MAX_ELEMENTWISE_STATES = 2 };

/* The state that per_row_step adds, after those of the optimizer. */
enum { STEP_STATE = EMBC_MAX_STATES };

struct table_spec {
    uint32_t dim;
    embc_optimizer optimizer;
    embc_dtype dtype;
    embc_dtype state_dtype;
    embc_init init;
    double init_scale;
    uint64_t seed;
    double initial_accumulator;
    uint64_t ttl_steps;

    uint64_t admit_after; /* 0 stands for the default, which is 1; it is never 1 */
    uint64_t max_rows;    /* 0: no bound */
    bool per_row_step;
};

/* The part of a spec that may be altered. */
struct retention {
    uint64_t ttl_steps, admit_after, max_rows;
};

static inline struct retention retention_of(const struct table_spec *spec) {
    return (struct retention){spec->ttl_steps, spec->admit_after, spec->max_rows};
}

static inline struct table_spec with_retention(const struct table_spec *spec,
                                               struct retention retention) {
    struct table_spec changed = *spec;
    changed.ttl_steps = retention.ttl_steps;
    changed.admit_after = retention.admit_after;
    changed.max_rows = retention.max_rows;
    return changed;
}

struct table_info {
    uint32_t id;
    char name[EMBC_MAX_TABLE_NAME + 1];
    struct table_spec spec;
    uint64_t step;
    uint64_t rows;

    uint64_t waiting;   /* keys that have a count and no row */
    uint64_t deletions; /* the serial number of the last */
    struct expiry expiry;
    bool altered;
    struct retention first; /* as it was declared, if it has been altered; else zeros */
};

/* The spec that it was declared with. */
static inline struct table_spec first_spec(const struct table_info *table) {
    return table->altered ? with_retention(&table->spec, table->first) : table->spec;
}

/* What an import does to a table. The first two declare one that is missing. */
enum table_action {
    TABLE_MERGE = 0,   /* its rows go over those that the table has */
    TABLE_REPLACE = 1, /* the table gets its rows, declaration and step count, and keeps none */
    TABLE_DROP = 2,
    TABLE_FOLLOW = 3, /* a merge that also brings its ttl_steps, admit_after and max_rows */
};

struct hyperparameters {
    double lr;
    double lr_decay;
    double beta1;
    double beta2;
    double eps;
    double weight_decay;
    double grad_scale;
    double max_gradient;
    double max_norm;
    embc_decay_mode decay_mode;
    bool bias_correction;

    double l1;
    double l2;
    double ftrl_beta;
};

#endif
