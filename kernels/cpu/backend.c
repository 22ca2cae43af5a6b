/* The CPU back end: rows in huge pages, and each operation shared out over the pool and finished
 * before its call returns. It needs no memory beyond the rows, so attach() has nothing to do. */
#include "kernels/cpu/state.h"
#include "kernels/host_buffer.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void destroy(struct backend *backend) {
    struct cpu *cpu = cpu_of(backend);
    memory_unmap(cpu->memory, cpu->bytes);
    memory_unmap(cpu->host_memory, cpu->host_bytes);
    free(cpu);
}

static embc_status resize(struct backend *backend, uint64_t bytes, embc_error *error) {
    struct cpu *cpu = cpu_of(backend);
    char *memory = memory_remap(cpu->memory, cpu->bytes, bytes);
    if (!memory)
        return FAIL(error, EMBC_NO_MEMORY, "out of memory for a cache of %s",
                    size_text(bytes).text);
    cpu->memory = memory;
    cpu->bytes = bytes;
    return EMBC_OK;
}

static embc_status resize_host(struct backend *backend, uint64_t bytes, embc_error *error) {
    struct cpu *cpu = cpu_of(backend);
    char *memory = memory_remap(cpu->host_memory, cpu->host_bytes, bytes);
    if (!memory)
        return FAIL(error, EMBC_NO_MEMORY, "out of memory for a cache.host_size of %s",
                    size_text(bytes).text);
    cpu->host_memory = memory;
    cpu->host_bytes = bytes;
    return EMBC_OK;
}

static embc_status create_buffer(struct backend *backend, enum buffer_kind kind, size_t bytes,
                                 struct buffer *buffer, embc_error *error) {
    if (kind == BUFFER_DEVICE)
        return FAIL(error, EMBC_DEVICE, "device buffers need a GPU, and the cache is on %s",
                    backend->name);
    return host_buffer_create(kind, bytes, buffer, error);
}

static void destroy_buffer(struct backend *backend, struct buffer *buffer) {
    (void)backend;
    host_buffer_destroy(buffer);
}

static embc_status attach(struct backend *backend, struct batch *batch, embc_error *error) {
    (void)backend, (void)batch, (void)error;
    return EMBC_OK;
}

static void detach(struct backend *backend, struct batch *batch) {
    (void)backend, (void)batch;
}

/* The arguments of an operation on a batch. */
struct batch_call {
    struct cpu *cpu;
    const struct batch *batch;
    const uint64_t *places;
    const struct span *spans;
    const struct step_rule *rules;
    float *largest;
    double *squared_norms;
};

static bool run(const struct batch_call *call, const struct cpu_operation *operation,
                uint32_t *progress) {
    if (progress)
        return run_slice(call->cpu->pool, operation, progress);
    run_in_pieces(call->cpu->pool, operation);
    return true;
}

static uint32_t feature_dim(const struct batch *batch, uint32_t feature) {
    return batch->tables[batch->features[feature].table].layout->weight.width;
}

static struct item_size lookup_size(const void *context, uint32_t item) {
    const struct batch *batch = ((const struct batch_call *)context)->batch;
    const struct batch_feature *feature = &batch->features[item];
    uint64_t bytes = feature_dim(batch, item) * sizeof(float);
    return (struct item_size){feature->bag_count, feature->key_count * (bytes + LINE_COST) +
                                                      feature->bag_count * bytes};
}

static void lookup_piece(void *context, struct task_piece piece) {
    const struct batch_call *call = context;
    call->cpu->routines->gather(&(struct bag_range){
        .memory = call->cpu->memory,
        .places = call->places,
        .batch = call->batch,
        .feature = &call->batch->features[piece.item],
        .output = span_values(call->spans[piece.item]),
        .begin = piece.begin,
        .end = piece.end,
    });
}

static bool lookup(struct backend *backend, const struct batch *batch, const uint64_t *places,
                   const struct span *outputs, uint32_t *progress) {
    struct batch_call call = {cpu_of(backend), batch, .places = places, .spans = outputs};
    struct cpu_operation operation = {batch->feature_count, lookup_size, lookup_piece, &call,
                                      false};
    return run(&call, &operation, progress);
}

static struct item_size inspect_size(const void *context, uint32_t item) {
    const struct batch_call *call = context;
    uint32_t bags = call->spans[item].buffer ? call->batch->features[item].bag_count : 0;
    return (struct item_size){bags, bags * sizeof(float) * feature_dim(call->batch, item)};
}

static void inspect_piece(void *context, struct task_piece piece) {
    const struct batch_call *call = context;
    size_t dim = feature_dim(call->batch, piece.item);
    uint32_t bits = call->cpu->routines->largest_bits(
        span_values(call->spans[piece.item]) + piece.begin * dim, (piece.end - piece.begin) * dim);
    float found = bits <= float_bits(FP32_MAX) ? bits_float(bits) : INFINITY;
    float *largest = &call->largest[call->batch->features[piece.item].table];
    float seen = 0;
    while (seen < found && !__atomic_compare_exchange(largest, &seen, &found, true,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

static bool inspect(struct backend *backend, const struct batch *batch,
                    const struct span *gradients, float *largest, uint32_t *progress) {
    struct batch_call call = {cpu_of(backend), batch, .spans = gradients, .largest = largest};
    for (uint32_t table = 0; !(progress && *progress) && table < batch->table_count; table++)
        largest[table] = 0;
    struct cpu_operation operation = {batch->feature_count, inspect_size, inspect_piece, &call,
                                      false};
    return run(&call, &operation, progress);
}

static struct item_size step_size(const void *context, uint32_t item) {
    const struct batch *batch = ((const struct batch_call *)context)->batch;
    const struct batch_table *table = &batch->tables[item];
    if (table->row_count == 0)
        return (struct item_size){0, 0};
    uint64_t uses =
        batch->row_uses[table->first_row + table->row_count] - batch->row_uses[table->first_row];
    uint64_t row_cost = table->layout->slot_bytes + LINE_COST;
    return (struct item_size){table->row_count,
                              table->row_count * row_cost +
                                  uses * (table->layout->weight.width + LINE_COST / 4)};
}

static struct update_range rows_of(const struct batch_call *call, struct task_piece piece) {
    const struct batch_table *table = &call->batch->tables[piece.item];
    return (struct update_range){
        .memory = call->cpu->memory,
        .places = call->places,
        .batch = call->batch,
        .table = table,
        .gradients = call->spans,
        .coefficients = coefficients_of(table->layout, &call->rules[piece.item]),
        .begin = table->first_row + piece.begin,
        .end = table->first_row + piece.end,
    };
}

static void measure_piece(void *context, struct task_piece piece) {
    const struct batch_call *call = context;
    struct update_range range = rows_of(call, piece);
    double sum = call->cpu->routines->measure(&range);
    if (piece.begin == 0) {
        call->squared_norms[piece.item] = sum;
    } else {
        call->cpu->partials[piece.task].table = piece.item;
        call->cpu->partials[piece.task].sum = sum;
    }
}

/* The pieces' sums are added in the order of the tasks, wherever the slices end. */
static bool measure(struct backend *backend, const struct batch *batch,
                    const struct span *gradients, const struct step_rule *rules,
                    double *squared_norms, uint32_t *progress) {
    struct cpu *cpu = cpu_of(backend);
    struct batch_call call = {cpu, batch, .spans = gradients, .rules = rules,
                              .squared_norms = squared_norms};
    struct cpu_operation operation = {batch->table_count, step_size, measure_piece, &call, true};
    uint32_t own_progress = 0;
    uint32_t *done = progress ? progress : &own_progress;
    for (uint32_t table = 0; !*done && table < batch->table_count; table++)
        squared_norms[table] = 0;
    bool finished;
    do {
        memset(cpu->partials, 0, sizeof cpu->partials);
        finished = run_slice(cpu->pool, &operation, done);
        for (uint32_t task = 0; task < MAX_SLICE_TASKS; task++)
            if (cpu->partials[task].sum != 0)
                squared_norms[cpu->partials[task].table] += cpu->partials[task].sum;
    } while (!finished && !progress);
    return finished;
}

static void update_piece(void *context, struct task_piece piece) {
    const struct batch_call *call = context;
    struct update_range range = rows_of(call, piece);
    call->cpu->routines->update(&range);
}

static bool update(struct backend *backend, const struct batch *batch, const uint64_t *places,
                   const struct span *gradients, const struct step_rule *rules,
                   uint32_t *progress) {
    struct batch_call call = {cpu_of(backend), batch, .places = places, .spans = gradients,
                              .rules = rules};
    struct cpu_operation operation = {batch->table_count, step_size, update_piece, &call, true};
    return run(&call, &operation, progress);
}

static uint64_t fence(struct backend *backend) {
    (void)backend;
    return 0;
}

static bool reached(struct backend *backend, uint64_t which) {
    (void)backend, (void)which;
    return true;
}

static void wait_for(struct backend *backend, uint64_t which) {
    (void)backend, (void)which;
}

static const struct backend_ops cpu_ops = {
    .destroy = destroy,
    .resize = resize,
    .resize_host = resize_host,
    .create_buffer = create_buffer,
    .destroy_buffer = destroy_buffer,
    .attach = attach,
    .detach = detach,
    .lookup = lookup,
    .inspect = inspect,
    .measure = measure,
    .update = update,
    .initialize = cpu_initialize,
    .upload = cpu_upload,
    .download = cpu_download,
    .download_host = cpu_download_host,
    .demote = cpu_demote,
    .promote = cpu_promote,
    .fence = fence,
    .reached = reached,
    .wait = wait_for,
};

struct instruction_set {
    const char *name;
    const struct cpu_routines *routines; /* NULL where this CPU lacks it */
};

static embc_status choose_instruction_set(struct instruction_set *chosen, embc_error *error) {
    struct instruction_set sets[] = {
        {"avx512", NULL}, {"avx2", NULL}, {"portable", &portable_routines}};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        sets[0].routines = &avx512_routines;
    /* Every CPU that has AVX2 has F16C. */
    if (__builtin_cpu_supports("avx2"))
        sets[1].routines = &avx2_routines;
#endif
    const char *asked = getenv("EMBCACHE_ISA");
    for (size_t i = 0; i < COUNT_OF(sets); i++) {
        if (asked && *asked ? strcmp(asked, sets[i].name) != 0 : !sets[i].routines)
            continue;
        if (!sets[i].routines)
            return FAIL(error, EMBC_DEVICE, "EMBCACHE_ISA is %s, which this CPU lacks", asked);
        *chosen = sets[i];
        return EMBC_OK;
    }
    return FAIL(error, EMBC_INVALID, "EMBCACHE_ISA is \"%s\"; it must be avx512, avx2 or portable",
                asked);
}

embc_status cpu_backend_create(const struct backend_options *options, struct backend **backend,
                               embc_error *error) {
    struct instruction_set set;
    TRY(choose_instruction_set(&set, error));
    struct cpu *cpu = memory_new(1, sizeof *cpu);
    if (!cpu)
        return FAIL_NO_MEMORY(error, "the CPU back end");
    cpu->routines = set.routines;
    cpu->pool = options->pool;
    cpu->backend.ops = &cpu_ops;
    cpu->backend.device_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    snprintf(cpu->backend.name, sizeof cpu->backend.name, "cpu (%s)", set.name);
    *backend = &cpu->backend;
    return EMBC_OK;
}
