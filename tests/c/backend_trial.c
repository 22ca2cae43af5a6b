#include "tests/c/backend_trial.h"

#include "kernels/rounding.h"
#include "protocol/base/util.h"

#include <stdio.h>
#include <stdlib.h>

#define MUST(call)                                                                                 \
    do {                                                                                           \
        embc_error error;                                                                          \
        if ((call) != EMBC_OK)                                                                     \
            fail_msg("%s", error.message);                                                         \
    } while (0)

static void ignore_wake(void *context) {
    (void)context;
}

bool rig_open(struct backend_rig *rig, const char *name, uint32_t threads) {
    MUST(pool_create(threads, &rig->pool, &error));
    struct backend_options options = {.pool = rig->pool, .wake = ignore_wake};
    bool cuda = strcmp(name, "cuda") == 0;
    setenv(cuda ? "EMBCACHE_EMULATE_GPU" : "EMBCACHE_ISA", cuda ? "1" : name, 1);
    embc_error error;
    embc_status status = cuda ? cuda_backend_create(0, &options, &rig->backend, &error)
                              : cpu_backend_create(&options, &rig->backend, &error);
    if (status == EMBC_OK)
        return true;
    pool_destroy(rig->pool);
    if (status != EMBC_DEVICE || (cuda && getenv("EMBCACHE_REQUIRE_GPU")))
        fail_msg("%s", error.message);
    print_message("skipped: %s\n", error.message);
    return false;
}

void rig_close(struct backend_rig *rig) {
    rig->backend->ops->destroy(rig->backend);
    pool_destroy(rig->pool);
}

void rig_finish(struct backend_rig *rig) {
    uint64_t fence = rig->backend->ops->fence(rig->backend);
    rig->backend->ops->wait(rig->backend, fence);
    assert_true(rig->backend->ops->reached(rig->backend, fence));
}

/* In [0, 1). */
static float draw(struct trial *trial) {
    trial->random += UINT64_C(0x9E3779B97F4A7C15);
    return (float)(scramble(trial->random) >> 40) / (1 << 24);
}

static void *zeroed(size_t count, size_t size) {
    void *block = calloc(count + 1, size);
    if (!block)
        abort();
    return block;
}

static void allocate_batch(struct trial *trial) {
    size_t keys = 0;
    size_t offsets = 0;
    for (uint32_t f = 0; f < trial->feature_count; f++) {
        keys += (size_t)trial->features[f].bags * max_u64(trial->features[f].longest, 1);
        offsets += trial->features[f].bags + 1;
    }
    trial->batch = (struct batch){
        .table_count = trial->table_count,
        .feature_count = trial->feature_count,
        .tables = zeroed(trial->table_count, sizeof(struct batch_table)),
        .features = zeroed(trial->feature_count, sizeof(struct batch_feature)),
        .offsets = zeroed(offsets, sizeof(uint32_t)),
        .key_rows = zeroed(keys, sizeof(uint32_t)),
        .key_weights = zeroed(keys, sizeof(float)),
        .row_keys = zeroed(keys, sizeof(uint64_t)),
        .row_uses = zeroed(keys + 2, sizeof(uint32_t)),
        .use_bags = zeroed(keys, sizeof(uint32_t)),
        .use_features = zeroed(keys, sizeof(uint32_t)),
        .use_scales = zeroed(keys, sizeof(float)),
    };
}

/* `rank_rows` has each rank's row plus 1, once it has one. */
static void draw_key(struct trial *trial, uint32_t choices, uint32_t *rank_rows) {
    struct batch *batch = &trial->batch;
    float share = draw(trial);
    uint32_t rank = (uint32_t)(share * draw(trial) * (float)choices) % choices;
    if (!rank_rows[rank]) {
        batch->row_keys[batch->row_count] = scramble(rank + 1);
        rank_rows[rank] = ++batch->row_count;
    }
    batch->key_weights[batch->key_count] = 3 * draw(trial) - 1;
    batch->key_rows[batch->key_count++] = rank_rows[rank] - 1;
}

static void draw_feature(struct trial *trial, uint32_t f, uint32_t *rank_rows) {
    struct batch *batch = &trial->batch;
    const struct trial_feature *asked = &trial->features[f];
    struct batch_feature *feature = &batch->features[f];
    *feature = (struct batch_feature){asked->table,
                                      asked->pooling,
                                      asked->weighted,
                                      .first_key = batch->key_count,
                                      .bag_count = asked->bags,
                                      .first_offset = batch->offset_count};
    bool pooled = asked->pooling != EMBC_NONE;
    batch->offset_count += pooled;
    for (uint32_t bag = 0; bag < asked->bags; bag++) {
        uint32_t length = pooled ? (uint32_t)(draw(trial) * (float)(asked->longest + 1)) : 1;
        for (uint32_t i = 0; i < length; i++)
            draw_key(trial, asked->keys, rank_rows);
        feature->key_count += length;
        if (pooled)
            batch->offsets[batch->offset_count++] = feature->key_count;
    }
    struct batch_table *table = &batch->tables[asked->table];
    if (table->feature_count++ == 0)
        table->first_feature = f;
    table->scaled |= asked->weighted || asked->pooling == EMBC_MEAN;
}

static void draw_table(struct trial *trial, uint32_t t) {
    char name[16];
    snprintf(name, sizeof name, "table%u", t);
    trial->layouts[t] = row_layout_of(name, &trial->specs[t]);
    struct batch_table *table = &trial->batch.tables[t];
    *table =
        (struct batch_table){.layout = &trial->layouts[t], .first_row = trial->batch.row_count};
    uint32_t choices = 0;
    for (uint32_t f = 0; f < trial->feature_count; f++)
        choices = max_u64(choices, trial->features[f].keys);
    uint32_t *rank_rows = zeroed(choices, sizeof *rank_rows);
    for (uint32_t f = 0; f < trial->feature_count; f++)
        if (trial->features[f].table == t)
            draw_feature(trial, f, rank_rows);
    table->row_count = trial->batch.row_count - table->first_row;
    free(rank_rows);
}

/* A counting sort. What a plan may leave unset is poisoned. */
static void transpose(struct batch *batch) {
    uint32_t *next = batch->row_uses + 1;
    for (uint32_t key = 0; key < batch->key_count; key++)
        next[batch->key_rows[key] + 1]++;
    for (uint32_t row = 0; row < batch->row_count; row++)
        next[row + 1] += next[row];
    for (uint32_t f = 0; f < batch->feature_count; f++) {
        const struct batch_feature *feature = &batch->features[f];
        const struct batch_table *table = &batch->tables[feature->table];
        const uint32_t *offsets = batch->offsets + feature->first_offset;
        bool pooled = feature->pooling != EMBC_NONE;
        for (uint32_t i = 0, bag = 0; i < feature->key_count; i++) {
            while (pooled ? offsets[bag + 1] <= i : bag < i)
                bag++;
            uint32_t key = feature->first_key + i;
            uint32_t use = next[batch->key_rows[key]]++;
            float scale = feature->weighted ? batch->key_weights[key] : 1;
            if (feature->pooling == EMBC_MEAN)
                scale /= (float)(offsets[bag + 1] - offsets[bag]);
            batch->use_bags[use] = bag;
            batch->use_features[use] = table->feature_count > 1 ? f : UINT32_MAX;
            batch->use_scales[use] = table->scaled ? scale : NAN;
            batch->key_weights[key] = feature->weighted ? batch->key_weights[key] : NAN;
        }
    }
}

uint32_t trial_table_of(const struct trial *trial, uint32_t row) {
    uint32_t t = 0;
    while (row >= trial->batch.tables[t].first_row + trial->batch.tables[t].row_count)
        t++;
    return t;
}

/* Rows lie in the back end in the reverse of their order in the batch. */
static void place_rows(struct trial *trial) {
    struct backend *backend = trial->rig->backend;
    uint32_t rows = trial->batch.row_count;
    trial->places = zeroed(rows, sizeof *trial->places);
    trial->moves = zeroed(2 * rows, sizeof *trial->moves);
    uint32_t used = 0;
    for (uint32_t row = rows; row-- > 0;) {
        uint32_t bytes = trial->layouts[trial_table_of(trial, row)].slot_bytes;
        used = round_up(used, bytes % 64 ? MIN_SLOT_BYTES : 64);
        trial->places[row] = trial->first_place + used;
        trial->moves[2 * row] = (struct row_move){trial->places[row], used, bytes};
        trial->moves[2 * row + 1] =
            (struct row_move){trial->places[row] + bytes, used + bytes, MIN_SLOT_BYTES};
        used += bytes + MIN_SLOT_BYTES;
    }
    MUST(backend->ops->resize(backend, trial->first_place + used + MIN_SLOT_BYTES, &error));
    MUST(backend->ops->create_buffer(backend, BUFFER_STAGING, used + 1, &trial->staging, &error));
    memset(trial->staging.host, 0xFF, used);
}

/* State is positive, but for a first moment and FTRL's z. */
static void draw_rows(struct trial *trial) {
    static struct row_values values;
    for (uint32_t row = 0; row < trial->batch.row_count; row++) {
        const struct row_layout *layout = &trial->layouts[trial_table_of(trial, row)];
        bool ftrl = layout->optimizer == EMBC_FTRL, moment = layout->states[1].width && !ftrl;
        for (uint32_t i = 0; i < layout->weight.width; i++) {
            values.arrays[0][i] = 2 * draw(trial) - 1;
            values.arrays[1][i] = draw(trial) + (moment ? -0.5F : 0.1F);
            values.arrays[2][i] = draw(trial) + (ftrl ? -0.5F : 0.1F);
        }
        values.arrays[3][0] = (float)(row % 3 ? row * row % 2000 : row % 2);
        trial_set_row(trial, row, &values);
    }
}

float *trial_floats(const struct trial *trial, struct span span) {
    return (float *)(trial->shared.host + span.offset);
}

size_t trial_float_count(const struct trial *trial, uint32_t feature) {
    return (size_t)trial->features[feature].bags * trial->specs[trial->features[feature].table].dim;
}

/* Every array has NaNs around it. */
static void draw_gradients(struct trial *trial) {
    struct backend *backend = trial->rig->backend;
    uint64_t used = 0;
    for (uint32_t i = 0; i < 2 * trial->feature_count; i++) {
        size_t count = trial_float_count(trial, i / 2);
        used = round_up(used + 1, 64) + trial->misalignment * sizeof(float);
        (i % 2 ? trial->gradients : trial->outputs)[i / 2] =
            (struct span){count ? &trial->shared : NULL, used};
        used += count * sizeof(float);
    }
    MUST(backend->ops->create_buffer(backend, BUFFER_HOST, used + 4, &trial->shared, &error));
    if (backend->ops->pin_buffer)
        MUST(backend->ops->pin_buffer(backend, &trial->shared, &error));
    memset(trial->shared.host, 0xFF, used + 4);
    for (uint32_t f = 0; f < trial->feature_count; f++)
        for (size_t i = 0; i < trial_float_count(trial, f); i++)
            trial_floats(trial, trial->gradients[f])[i] = 2 * draw(trial) - 1;
}

void trial_start(struct trial *trial, struct backend_rig *rig) {
    trial->rig = rig;
    trial->random = 0;
    allocate_batch(trial);
    for (uint32_t t = 0; t < trial->table_count; t++)
        draw_table(trial, t);
    transpose(&trial->batch);
    place_rows(trial);
    draw_rows(trial);
    draw_gradients(trial);
    trial_upload(trial);
    MUST(rig->backend->ops->attach(rig->backend, &trial->batch, &error));
}

void trial_end(struct trial *trial) {
    struct backend *backend = trial->rig->backend;
    struct batch *batch = &trial->batch;
    backend->ops->detach(backend, batch);
    rig_finish(trial->rig);
    backend->ops->destroy_buffer(backend, &trial->staging);
    backend->ops->destroy_buffer(backend, &trial->shared);
    void *blocks[] = {batch->tables,       batch->features,   batch->offsets,  batch->key_rows,
                      batch->key_weights,  batch->row_keys,   batch->row_uses, batch->use_bags,
                      batch->use_features, batch->use_scales, trial->places,   trial->moves};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
}

void trial_row(const struct trial *trial, uint32_t row, struct row_values *values) {
    row_unpack(&trial->layouts[trial_table_of(trial, row)],
               trial->staging.host + trial->moves[2 * row].offset, values->arrays[0],
               (float *[]){values->arrays[1], values->arrays[2], values->arrays[3]});
}

void trial_set_row(struct trial *trial, uint32_t row, const struct row_values *values) {
    row_pack(&trial->layouts[trial_table_of(trial, row)], values->arrays[0],
             (const float *[]){values->arrays[1], values->arrays[2], values->arrays[3]},
             trial->staging.host + trial->moves[2 * row].offset);
}

void trial_upload(struct trial *trial) {
    struct backend *backend = trial->rig->backend;
    backend->ops->upload(backend, &trial->staging, trial->moves, 2 * trial->batch.row_count);
    rig_finish(trial->rig);
}

void trial_download(struct trial *trial) {
    struct backend *backend = trial->rig->backend;
    memset(trial->staging.host, 0, trial->staging.bytes);
    backend->ops->download(backend, &trial->staging, trial->moves, 2 * trial->batch.row_count);
    rig_finish(trial->rig);
    for (uint32_t row = 0; row < trial->batch.row_count; row++)
        for (uint32_t i = 0; i < MIN_SLOT_BYTES; i++)
            assert_int_equal((uint8_t)trial->staging.host[trial->moves[2 * row + 1].offset + i],
                             0xFF);
}

void trial_step(struct trial *trial) {
    struct backend *backend = trial->rig->backend;
    backend->ops->inspect(backend, &trial->batch, trial->gradients, trial->largest, NULL);
    backend->ops->update(backend, &trial->batch, trial->places, trial->gradients, trial->rules,
                         NULL);
    trial_download(trial);
}
