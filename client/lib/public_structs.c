#include "client/lib/public_structs.h"

#include "protocol/options.h"

#include <stdlib.h>

#define SPEC_MEMBERS(from)                                                                         \
    .dim = (from)->dim, .optimizer = (from)->optimizer, .dtype = (from)->dtype,                    \
    .state_dtype = (from)->state_dtype, .init = (from)->init, .init_scale = (from)->init_scale,    \
    .seed = (from)->seed, .initial_accumulator = (from)->initial_accumulator,                      \
    .ttl_steps = (from)->ttl_steps

struct table_spec table_spec_of(const embc_table_spec *spec) {
    return (struct table_spec){SPEC_MEMBERS(spec)};
}

embc_table_spec public_spec(const struct table_spec *spec) {
    return (embc_table_spec){SPEC_MEMBERS(spec)};
}

struct hyperparameters hyperparameters_of(const embc_hyperparameters *h) {
    return (struct hyperparameters){.lr = h->lr,
                                    .lr_decay = h->lr_decay,
                                    .beta1 = h->beta1,
                                    .beta2 = h->beta2,
                                    .eps = h->eps,
                                    .weight_decay = h->weight_decay,
                                    .grad_scale = h->grad_scale,
                                    .max_gradient = h->max_gradient,
                                    .max_norm = h->max_norm,
                                    .decay_mode = h->decay_mode,
                                    .bias_correction = h->bias_correction};
}

embc_table_info public_info(const struct table_info *table) {
    embc_table_info info = {table->id, "", public_spec(&table->spec), table->step, table->rows};
    memcpy(info.name, table->name, sizeof info.name);
    return info;
}

embc_table_info *public_infos(const struct table_info *tables, size_t count) {
    embc_table_info *infos = calloc(count + 1, sizeof *infos);
    for (size_t i = 0; infos && i < count; i++)
        infos[i] = public_info(&tables[i]);
    return infos;
}

/* The options follow the list, in the same allocation. */
embc_table_details *public_details(const struct table_info *tables, size_t count) {
    embc_table_details *details =
        calloc(count + 1, sizeof *details + 2 * MOST_OPTIONS * sizeof(embc_option));
    for (size_t i = 0; details && i < count; i++) {
        embc_option *options = (embc_option *)(details + count) + 2 * i * MOST_OPTIONS;
        embc_option *first = options + MOST_OPTIONS;
        details[i] = (embc_table_details){
            .info = public_info(&tables[i]),
            .options = options,
            .option_count = options_list_all(&table_options, &tables[i].spec, options),
            .waiting = tables[i].waiting,
            .first_options = first,
            .first_option_count =
                tables[i].altered ? options_list_all(&retention_options, &tables[i].first, first)
                                  : 0};
    }
    return details;
}
