/* A batch on the device, and the operations on it. The plan goes up once, on UP. What differs from
 * one operation to the next (places, addresses, coefficients) goes with it on COMPUTE. */
#include "kernels/cuda/grids.h"
#include "kernels/cuda/pieces.h"
#include "kernels/cuda/state.h"
#include "protocol/base/memory.h"

#include <stdlib.h>

/* What attach() sets up for a batch. */
struct cuda_batch {
    struct device_block *block;
    struct device_batch device;
    struct grid grids[GRID_COUNT];
    const struct sum_chunk *chunks;
    double *row_squares;
    void *results; /* a double or a float for each table */
    uint64_t arrival_fence;
    uint64_t places_version; /* of those on the device */
    bool awaited;            /* COMPUTE has been told to wait for the plan's upload */

    struct device_block *gradients; /* the copy of those in host buffers; may be NULL */
    bool copied;                    /* the last operation was an inspect() that made it */

    struct device_feature *features; /* in host memory */
    struct device_table *tables;
};

/* Lays arrays out in a block. Without one it only adds up their sizes. */
struct carver {
    struct streams *streams;
    char *memory;
    uint64_t bytes;
};

static void *carve(struct carver *carver, uint64_t count, size_t size) {
    uint64_t at = carver->bytes;
    if (!count)
        return NULL;
    carver->bytes += piece_bytes(count * size);
    return carver->memory ? piece_at(carver->memory + at, count * size) : NULL;
}

static void *carve_copy(struct carver *carver, const void *host, uint64_t count, size_t size) {
    void *device = carve(carver, host ? count : 0, size);
    if (device)
        streams_send(carver->streams, UP, device, host, count * size);
    return device;
}

/* The device needs the keys only to seed stochastic rounding. */
static bool needs_keys(const struct batch *batch) {
    for (uint32_t t = 0; batch->row_uses && t < batch->table_count; t++) {
        const struct row_layout *layout = batch->tables[t].layout;
        if (layout->weight.dtype != EMBC_FP32 || layout->states[0].dtype != EMBC_FP32)
            return true;
    }
    return false;
}

static void lay_out(struct carver *c, struct cuda_batch *a, const struct batch *batch,
                    const struct grids *grids) {
    struct device_batch *d = &a->device;
    uint32_t keys = batch->key_count, rows = batch->row_count;
    d->offsets = carve_copy(c, batch->offsets, batch->offset_count, sizeof *d->offsets);
    d->key_rows = carve_copy(c, batch->key_rows, keys, sizeof *d->key_rows);
    d->key_weights = carve_copy(c, batch->key_weights, keys, sizeof *d->key_weights);
    d->row_keys = carve_copy(c, batch->row_keys, needs_keys(batch) ? rows : 0, sizeof *d->row_keys);
    d->row_uses = carve_copy(c, batch->row_uses, rows + 1, sizeof *d->row_uses);
    d->use_bags = carve_copy(c, batch->use_bags, keys, sizeof *d->use_bags);
    d->use_features = carve_copy(c, batch->use_features, keys, sizeof *d->use_features);
    d->use_scales = carve_copy(c, batch->use_scales, keys, sizeof *d->use_scales);
    d->places = carve(c, rows, sizeof *d->places);
    d->features = carve(c, batch->feature_count, sizeof *d->features);
    d->tables = carve(c, batch->table_count, sizeof *d->tables);
    d->partials = carve(c, grids->partial_quads, sizeof *d->partials);
    a->row_squares = carve(c, batch->row_uses ? rows : 0, sizeof *a->row_squares);
    a->results = carve(c, batch->table_count, sizeof(double));

    const struct grid_job *jobs = carve_copy(c, grids->jobs, grids->bytes, 1);
    if (!jobs)
        return;
    a->chunks = (const struct sum_chunk *)((const char *)jobs + grids->chunks_at);
    for (int g = 0; g < GRID_COUNT; g++)
        a->grids[g] = (struct grid){jobs + grids->of[g].first_job, grids->of[g].job_count,
                                    grids->of[g].block_count};
}

static void describe(struct cuda_batch *a, const struct batch *batch) {
    for (uint32_t t = 0; t < batch->table_count; t++) {
        const struct batch_table *table = &batch->tables[t];
        a->tables[t] = (struct device_table){
            .layout = *table->layout,
            .first_row = table->first_row,
            .row_count = table->row_count,
            .first_feature = table->first_feature,
            .several_features = table->feature_count > 1,
            .scaled = table->scaled,
        };
    }
    for (uint32_t f = 0; f < batch->feature_count; f++) {
        a->features[f].shape = batch->features[f];
        a->features[f].weight = a->tables[batch->features[f].table].layout.weight;
    }
}

static embc_status send_plan(struct cuda *cuda, struct cuda_batch *a, const struct batch *batch,
                             const struct grids *grids, embc_error *error) {
    struct carver sizes = {0};
    lay_out(&sizes, a, batch, grids);
    a->block = blocks_take(&cuda->blocks, sizes.bytes);
    if (!a->block)
        return blocks_refuse(&cuda->blocks, &cuda->gpu, sizes.bytes, "a plan", error);
    lay_out(&(struct carver){cuda->streams, a->block->memory, 0}, a, batch, grids);
    a->arrival_fence = streams_covering_fence(cuda->streams);
    return EMBC_OK;
}

embc_status cuda_attach(struct backend *backend, struct batch *batch, embc_error *error) {
    struct cuda *cuda = cuda_of(backend);
    struct cuda_batch *a = memory_new(1, sizeof *a + batch->feature_count * sizeof *a->features +
                                             batch->table_count * sizeof *a->tables);
    if (!a)
        return FAIL_NO_MEMORY(error, "a plan");
    a->features = (struct device_feature *)(a + 1);
    a->tables = (struct device_table *)(a->features + batch->feature_count);
    describe(a, batch);

    struct grids grids;
    embc_status status = grids_make(&grids, cuda->pool, batch, a->features, a->tables)
                             ? send_plan(cuda, a, batch, &grids, error)
                             : FAIL_NO_MEMORY(error, "a plan");
    free(grids.jobs);
    if (status == EMBC_OK)
        batch->attachment = a;
    else
        free(a);
    return status;
}

void cuda_detach(struct backend *backend, struct batch *batch) {
    struct cuda *cuda = cuda_of(backend);
    struct cuda_batch *a = batch->attachment;
    if (!a)
        return;
    blocks_give(&cuda->blocks, a->block);
    blocks_give(&cuda->blocks, a->gradients);
    free(a);
    batch->attachment = NULL;
}

/* Readies COMPUTE for an operation, whose features read or write `spans`. */
static struct cuda_batch *begin(struct cuda *cuda, const struct batch *batch,
                                const struct span *spans) {
    struct cuda_batch *a = batch->attachment;
    if (!a->awaited && !streams_reached(cuda->streams, a->arrival_fence))
        streams_order(cuda->streams, UP, COMPUTE, "cuda_wait_for_plan");
    a->awaited = true;
    a->device.rows = cuda->rows.mapped_bytes ? (char *)cuda->rows.start : NULL;
    for (uint32_t f = 0; f < batch->feature_count; f++)
        a->features[f].values =
            spans[f].buffer ? (float *)(spans[f].buffer->device + spans[f].offset) : NULL;
    return a;
}

static void send(struct cuda *cuda, const void *device, const void *host, size_t bytes) {
    streams_send(cuda->streams, COMPUTE, (void *)device, host, bytes);
}

static void send_places(struct cuda *cuda, const struct batch *batch, const uint64_t *places) {
    struct cuda_batch *a = batch->attachment;
    if (!batch->places_version || batch->places_version != a->places_version)
        send(cuda, a->device.places, places, batch->row_count * sizeof *places);
    a->places_version = batch->places_version;
}

static void send_features(struct cuda *cuda, const struct batch *batch) {
    const struct cuda_batch *a = batch->attachment;
    send(cuda, a->device.features, a->features, batch->feature_count * sizeof *a->features);
}

static bool is_plain_batch(const struct batch *batch) {
    const struct cuda_batch *a = batch->attachment;
    for (uint32_t f = 0; f < batch->feature_count; f++)
        if ((uintptr_t)a->features[f].values % sizeof(float4) ||
            !is_plain(&a->tables[batch->features[f].table].layout))
            return false;
    return true;
}

struct levels {
    struct chunk_level of[CHUNK_LEVELS];
};

static struct levels levels_of(const struct cuda_batch *a, enum grid_name first) {
    struct levels levels;
    for (uint32_t level = 0; level < CHUNK_LEVELS; level++)
        levels.of[level] = (struct chunk_level){a->grids[first + level], a->chunks};
    return levels;
}

/* The bytes of a feature's values, if they lie in a buffer that the kernels reach by its mirror. */
static size_t mirrored_bytes(const struct batch *batch, const struct span *spans, uint32_t f) {
    const struct device_feature *feature = &((struct cuda_batch *)batch->attachment)->features[f];
    bool mirrored = spans[f].buffer && gpu_buffer_mirror(spans[f].buffer);
    return mirrored ? (size_t)feature->shape.bag_count * feature->weight.width * sizeof(float) : 0;
}

/* Outputs in a host buffer are written straight across the bus. */
bool cuda_lookup(struct backend *backend, const struct batch *batch, const uint64_t *places,
                 const struct span *outputs, uint32_t *progress) {
    (void)progress;
    struct cuda *cuda = cuda_of(backend);
    struct cuda_batch *a = begin(cuda, batch, outputs);
    a->copied = false;
    send_places(cuda, batch, places);
    send_features(cuda, batch);
    launch_lookup(streams_use(cuda->streams, COMPUTE), &a->device, is_plain_batch(batch),
                  a->grids[GRID_BAGS], levels_of(a, GRID_LONG_BAGS).of);
    for (uint32_t f = 0; f < batch->feature_count; f++)
        if (mirrored_bytes(batch, outputs, f))
            streams_copy_later(cuda->streams, outputs[f].buffer->host + outputs[f].offset,
                               gpu_buffer_mirror(outputs[f].buffer) + outputs[f].offset,
                               mirrored_bytes(batch, outputs, f));
    return true;
}

static void carve_gradients(struct carver *carver, const struct batch *batch,
                            const struct span *gradients) {
    struct cuda_batch *a = batch->attachment;
    for (uint32_t f = 0; f < batch->feature_count; f++) {
        struct device_feature *feature = &a->features[f];
        bool on_host = gradients[f].buffer && gradients[f].buffer->kind != BUFFER_DEVICE;
        uint64_t values = on_host ? (uint64_t)feature->shape.bag_count * feature->weight.width : 0;
        feature->copy = carve(carver, round_up(values, 4), sizeof(float));
    }
}

/* A gradient is read once for each key of its bag, so those in host buffers are worth a copy on the
 * device. It leaves room for plans, which cannot do without: the kernels can read gradients where
 * they are. */
static bool place_copies(struct cuda *cuda, const struct batch *batch,
                         const struct span *gradients) {
    struct cuda_batch *a = batch->attachment;
    struct carver sizes = {0};
    carve_gradients(&sizes, batch, gradients);
    if (!sizes.bytes)
        return false;
    blocks_give(&cuda->blocks, a->gradients);
    bool fits = sizes.bytes <= blocks_room(&cuda->blocks) / 2;
    a->gradients = fits ? blocks_take(&cuda->blocks, sizes.bytes) : NULL;
    if (a->gradients)
        carve_gradients(&(struct carver){.memory = a->gradients->memory}, batch, gradients);
    return a->gradients != NULL;
}

bool cuda_inspect(struct backend *backend, const struct batch *batch, const struct span *gradients,
                  float *largest, uint32_t *progress) {
    (void)progress;
    if (!batch->table_count)
        return true;
    struct cuda *cuda = cuda_of(backend);
    struct cuda_batch *a = begin(cuda, batch, gradients);
    for (uint32_t f = 0; f < batch->feature_count; f++)
        if (mirrored_bytes(batch, gradients, f))
            copy_on_pool(cuda->pool, gpu_buffer_mirror(gradients[f].buffer) + gradients[f].offset,
                         gradients[f].buffer->host + gradients[f].offset,
                         mirrored_bytes(batch, gradients, f));
    a->copied = place_copies(cuda, batch, gradients);
    send_features(cuda, batch);
    cudaStream_t stream = streams_use(cuda->streams, COMPUTE);
    MUST(cudaMemsetAsync(a->results, 0, batch->table_count * sizeof(uint32_t), stream));
    launch_inspect(stream, &a->device, a->grids[GRID_VALUES], a->results);
    streams_receive(cuda->streams, largest, a->results, batch->table_count * sizeof *largest);
    return true;
}

/* Sends the step's rules, and points each feature at the device's copy of its gradient, if any. */
static void send_step(struct cuda *cuda, const struct batch *batch, const struct step_rule *rules) {
    struct cuda_batch *a = batch->attachment;
    for (uint32_t f = 0; a->copied && f < batch->feature_count; f++)
        if (a->features[f].copy)
            a->features[f].values = a->features[f].copy;
    a->copied = false;
    for (uint32_t t = 0; t < batch->table_count; t++)
        a->tables[t].coefficients = coefficients_of(&a->tables[t].layout, &rules[t]);
    send_features(cuda, batch);
    send(cuda, a->device.tables, a->tables, batch->table_count * sizeof *a->tables);
}

bool cuda_measure(struct backend *backend, const struct batch *batch, const struct span *gradients,
                  const struct step_rule *rules, double *squared_norms, uint32_t *progress) {
    (void)progress;
    if (!batch->table_count)
        return true;
    struct cuda *cuda = cuda_of(backend);
    struct cuda_batch *a = begin(cuda, batch, gradients);
    send_step(cuda, batch, rules);
    launch_measure(streams_use(cuda->streams, COMPUTE), &a->device, a->grids[GRID_ROWS],
                   levels_of(a, GRID_HOT_ROWS).of, a->row_squares, batch->table_count, a->results);
    streams_receive(cuda->streams, squared_norms, a->results,
                    batch->table_count * sizeof *squared_norms);
    return true;
}

bool cuda_update(struct backend *backend, const struct batch *batch, const uint64_t *places,
                 const struct span *gradients, const struct step_rule *rules, uint32_t *progress) {
    (void)progress;
    struct cuda *cuda = cuda_of(backend);
    struct cuda_batch *a = begin(cuda, batch, gradients);
    send_places(cuda, batch, places);
    send_step(cuda, batch, rules);
    launch_update(streams_use(cuda->streams, COMPUTE), &a->device, is_plain_batch(batch),
                  a->grids[GRID_ROWS], levels_of(a, GRID_HOT_ROWS).of);
    return true;
}
