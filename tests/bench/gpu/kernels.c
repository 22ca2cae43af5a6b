/* The back end's operations by themselves, beside a plain copy. An operation's time includes the
 * small copies and launches around its main kernel. */
#include "tests/bench/gpu/gpu.h"

#include "daemon/plan/plan.h"

#include <string.h>

enum { SCATTER = 1000003 }; /* a prime */

struct kernel_shape {
    const char *name;
    uint32_t dim;
    uint32_t bag;      /* keys in each, or 0 for no pooling */
    uint32_t divisor;  /* of the workload's keys */
    uint32_t hot_keys; /* how many of the first table's are made the same */
};

struct setup {
    const struct bench *bench;
    struct budget budget;
    struct account account;
    struct table tables[TABLES];
    struct plan *plan;
    struct buffer values;
    struct span spans[TABLES]; /* the outputs, which then serve as gradients */
    struct step_rule rules[TABLES];
    float largest[TABLES];
    double squared_norms[TABLES];
    struct init_list inits;
};

enum operation { INITIALIZE, LOOKUP, INSPECT, MEASURE, UPDATE, OPERATIONS };

void must_cuda(cudaError_t result) {
    if (result != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(result));
        abort();
    }
}

double time_copies(const struct bench *bench) {
    size_t bytes = GIB / bench->shrink;
    uint32_t repeats = bench->steps / ROUNDS;
    void *from, *to;
    must_cuda(cudaMalloc(&from, bytes));
    must_cuda(cudaMalloc(&to, bytes));
    must_cuda(cudaMemsetAsync(from, 0x5a, bytes, NULL));
    double rates[ROUNDS + 1];
    for (int round = 0; round <= ROUNDS; round++) {
        uint64_t start = monotonic_ns();
        for (uint32_t i = 0; i < repeats; i++)
            must_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, NULL));
        must_cuda(cudaStreamSynchronize(NULL));
        rates[round] = 2e-9 * (double)bytes * repeats / seconds_since(start);
    }
    must_cuda(cudaFree(from));
    must_cuda(cudaFree(to));
    report("the card", "copy bandwidth, read and written", rates + 1, ROUNDS, "GB/s", "");
    return 1e9 * median(rates + 1, ROUNDS);
}

static void make_plan(struct setup *s, const struct workload *workload,
                      const struct kernel_shape *shape) {
    uint64_t *keys = allocated(calloc(TABLES, workload->keys * sizeof *keys));
    draw_keys(workload, 0, keys);
    memset(keys, 0, shape->hot_keys / s->bench->shrink * sizeof *keys);
    uint32_t bags = max_u64(workload->keys / shape->divisor / max_u64(shape->bag, 1), 1);
    uint32_t bag = min_u64(max_u64(shape->bag, 1), workload->keys);
    uint32_t *offsets = allocated(calloc(bags + 1, sizeof *offsets));
    for (uint32_t i = 0; i <= bags; i++)
        offsets[i] = i * bag;
    struct table_spec spec = {shape->dim, EMBC_ADAM, .init_scale = 0.01};
    struct plan_source sources[TABLES];
    for (uint32_t t = 0; t < TABLES; t++) {
        s->tables[t] = (struct table){.layout = row_layout_of("t", &spec), .references = 1};
        s->rules[t] = (struct step_rule){{.lr = 1e-6,
                                          .beta1 = 0.9,
                                          .beta2 = 0.999,
                                          .eps = 1e-8,
                                          .grad_scale = 1,
                                          .bias_correction = true},
                                         1};
        sources[t] = (struct plan_source){&s->tables[t],
                                          shape->bag ? EMBC_SUM : EMBC_NONE,
                                          bags * bag,
                                          bags,
                                          keys + t * workload->keys,
                                          .checked_offsets = shape->bag ? offsets : NULL};
    }
    s->budget.limit = 4 * GIB;
    s->account.budget = &s->budget;
    MUST(plan_make(&(struct planner){.pool = s->bench->pool}, &s->account, sources, TABLES,
                   PLAN_TRANSPOSE, &s->plan, &error));
    MUST(plan_make_placement(s->plan, &error));
    free(offsets);
    free(keys);
}

/* The rows are strewn over eight times their size, as in a cache that holds more than one batch. */
static void place_rows(struct setup *s) {
    struct backend *backend = s->bench->backend;
    struct batch *batch = &s->plan->batch;
    const struct row_layout *layout = &s->tables[0].layout;
    uint64_t slots = 8 * (uint64_t)batch->row_count;
    slots += slots % SCATTER == 0;
    MUST(backend->ops->resize(backend, slots * layout->slot_bytes, &error));
    struct row_init *inits = allocated(calloc(batch->row_count, sizeof *inits));
    s->inits = (struct init_list){layout, inits, batch->row_count};
    for (uint64_t row = 0; row < batch->row_count; row++) {
        s->plan->placement.places[row] = row * SCATTER % slots * layout->slot_bytes;
        inits[row] = (struct row_init){s->plan->placement.places[row], row};
    }
    batch->places_version = 1;
    size_t bytes = (size_t)batch->features[0].bag_count * layout->weight.width * sizeof(float);
    MUST(backend->ops->create_buffer(backend, BUFFER_DEVICE, TABLES * bytes, &s->values, &error));
    for (uint32_t t = 0; t < TABLES; t++)
        s->spans[t] = (struct span){&s->values, t * bytes};
    MUST(backend->ops->attach(backend, batch, &error));
}

/* Each distinct row and each output or gradient once, and the indices. */
static double fewest_bytes(const struct setup *s, enum operation operation) {
    const struct batch *batch = &s->plan->batch;
    double weight_bytes = (double)s->tables[0].layout.weight.width * sizeof(float);
    double values = (double)TABLES * batch->features[0].bag_count * weight_bytes;
    double row_bytes = operation == LOOKUP ? weight_bytes : 2.0 * s->tables[0].layout.row_bytes;
    if (operation == INITIALIZE)
        return (double)batch->row_count * s->tables[0].layout.row_bytes;
    if (operation == INSPECT || operation == MEASURE)
        return values;
    return values + batch->row_count * (row_bytes + sizeof(uint64_t)) +
           (double)batch->key_count * sizeof(uint32_t);
}

static double time_operation(struct setup *s, enum operation operation) {
    struct backend *backend = s->bench->backend;
    const struct batch *batch = &s->plan->batch;
    uint32_t repeats = s->bench->steps / ROUNDS;
    uint64_t start = monotonic_ns();
    for (uint32_t i = 0; i < repeats; i++) {
        if (operation == INITIALIZE)
            backend->ops->initialize(backend, &s->inits, 1);
        else if (operation == MEASURE)
            backend->ops->measure(backend, batch, s->spans, s->rules, s->squared_norms, NULL);
        else if (operation == LOOKUP)
            backend->ops->lookup(backend, batch, s->plan->placement.places, s->spans, NULL);
        else if (operation == INSPECT)
            backend->ops->inspect(backend, batch, s->spans, s->largest, NULL);
        else
            backend->ops->update(backend, batch, s->plan->placement.places, s->spans, s->rules,
                                 NULL);
    }
    finish(s->bench);
    return seconds_since(start) / repeats;
}

static void time_shape(const struct bench *bench, const struct workload *workload,
                       const struct kernel_shape *shape, double copy_rate) {
    static const char *const measures[] = {
        "initialisation's share of copy bandwidth", "lookup's share of copy bandwidth",
        "inspection's share of copy bandwidth", "measuring's share of copy bandwidth",
        "update's share of copy bandwidth"};
    struct setup *s = allocated(calloc(1, sizeof *s));
    s->bench = bench;
    make_plan(s, workload, shape);
    place_rows(s);
    for (enum operation operation = INITIALIZE; operation < OPERATIONS; operation++) {
        double shares[ROUNDS + 1];
        for (int round = 0; round <= ROUNDS; round++)
            shares[round] =
                100 * fewest_bytes(s, operation) / time_operation(s, operation) / copy_rate;
        /* Other shapes are there for the two kernels that they change. */
        bool targeted = shape->dim == DIM && !shape->bag && !shape->hot_keys;
        if (targeted || operation == LOOKUP || operation == UPDATE)
            report(shape->name, measures[operation], shares + 1, ROUNDS, "%",
                   targeted ? ">= 75" : "");
    }
    if (!(s->largest[0] > 0 && s->largest[0] <= 0.011 * max_u64(shape->bag, 1))) {
        fprintf(stderr, "%s: the largest output is %g\n", shape->name, s->largest[0]);
        abort();
    }
    struct backend *backend = bench->backend;
    backend->ops->detach(backend, &s->plan->batch);
    backend->ops->destroy_buffer(backend, &s->values);
    MUST(backend->ops->resize(backend, 0, &error));
    free((void *)s->inits.rows);
    plan_free(s->plan);
    budget_free_idle(&s->budget);
    free(s);
}

void time_kernels(const struct bench *bench, const struct workload *workload, double copy_rate) {
    static const struct kernel_shape shapes[] = {
        {"dim 128", DIM, 0, 1, 0},
        {"dim 16", 16, 0, 1, 0},
        {"dim 1024", 1024, 0, 8, 0},
        {"bags of 200 keys", DIM, 200, 1, 0},
        {"a row used 100,000 times", DIM, 0, 1, 100000},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        time_shape(bench, workload, &shapes[i], copy_rate);
}
