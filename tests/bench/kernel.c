/* The CPU back end's Adam update by itself, on consecutive rows that each have one gradient. */
#include "kernels/backend.h"
#include "tests/bench/native.h"

#include <string.h>

struct kernel {
    struct pool *pool;
    struct backend *backend;
    struct row_layout layout;
    struct batch_table table;
    struct batch_feature feature;
    struct batch batch;
    uint64_t *places;
    struct buffer gradients;
    struct step_rule rule;
};

/* gradients: [rows, dim] */
EXPORTED struct kernel *kernel_open(size_t rows, size_t dim, const float *gradients,
                                    size_t threads) {
    struct kernel *k = allocated(calloc(1, sizeof *k));
    struct table_spec spec = {.dim = dim, .optimizer = EMBC_ADAM};
    k->layout = row_layout_of("kernel", &spec);
    k->rule.hyperparameters = (struct hyperparameters){.lr = 0.01,
                                                       .beta1 = 0.9,
                                                       .beta2 = 0.999,
                                                       .eps = 1e-8,
                                                       .grad_scale = 1,
                                                       .bias_correction = true};
    k->table = (struct batch_table){&k->layout, .row_count = rows, .feature_count = 1};
    k->feature = (struct batch_feature){.pooling = EMBC_NONE, .key_count = rows, .bag_count = rows};
    k->places = allocated(calloc(rows, sizeof *k->places));
    uint32_t *counting = allocated(calloc(rows + 1, sizeof *counting));
    for (size_t row = 0; row < rows; row++) {
        k->places[row] = row * k->layout.slot_bytes;
        counting[row + 1] = row + 1;
    }
    k->batch = (struct batch){1,
                              1,
                              rows,
                              rows,
                              0,
                              &k->table,
                              &k->feature,
                              .key_rows = counting,
                              .row_keys = k->places,
                              .row_uses = counting,
                              .use_bags = counting};

    MUST(pool_create(threads, &k->pool, &error));
    MUST(cpu_backend_create(&(struct backend_options){.pool = k->pool}, &k->backend, &error));
    const struct backend_ops *ops = k->backend->ops;
    MUST(ops->resize(k->backend, rows * k->layout.slot_bytes, &error));
    size_t bytes = rows * dim * sizeof *gradients;
    MUST(ops->create_buffer(k->backend, BUFFER_HOST, bytes, &k->gradients, &error));
    memcpy(k->gradients.host, gradients, bytes);
    MUST(ops->attach(k->backend, &k->batch, &error));
    return k;
}

EXPORTED void kernel_step(struct kernel *k) {
    k->rule.step++;
    k->backend->ops->update(k->backend, &k->batch, k->places, &(struct span){&k->gradients, 0},
                            &k->rule, NULL);
}

EXPORTED void kernel_close(struct kernel *k) {
    k->backend->ops->detach(k->backend, &k->batch);
    k->backend->ops->destroy_buffer(k->backend, &k->gradients);
    k->backend->ops->destroy(k->backend);
    pool_destroy(k->pool);
    free(k->places);
    free(k->batch.key_rows);
    free(k);
}
