#include "machine.h"

#include <math.h>

enum { RANK = 16 };

static const char *const table_names[TABLES] = {"bias", "weights", "factors"};

embc_status machine_declare(struct machine *machine, embc_error *error) {
    embc_status status = EMBC_OK;
    for (int t = 0; t < TABLES && status == EMBC_OK; t++) {
        embc_table_spec spec = embc_default_spec(t == FACTORS ? RANK : 1, EMBC_ADAGRAD);
        spec.initial_accumulator = 1e-4;
        status =
            embc_declare_table(machine->client, table_names[t], &spec, &machine->tables[t], error);
    }
    return status;
}

struct demo_lookup {
    embc_feature features[TABLES];
    int64_t offsets[BATCH_SIZE + 1];
};

/* The daemon sums each example's weights. Its factors come back one by one, since each gets a
 * gradient of its own. The bias is a table with one row. */
static void describe(struct demo_lookup *lookup, const struct machine *machine,
                     const struct examples *examples) {
    static const uint64_t bias_key = 0;
    for (size_t i = 0; i <= examples->count; i++)
        lookup->offsets[i] = (int64_t)(i * FIELDS);
    lookup->features[BIAS] = (embc_feature){
        .table = machine->tables[BIAS], .keys = &bias_key, .key_count = 1, .pooling = EMBC_NONE};
    lookup->features[WEIGHTS] = (embc_feature){.table = machine->tables[WEIGHTS],
                                               .keys = examples->keys[0],
                                               .key_count = examples->count * FIELDS,
                                               .offsets = lookup->offsets,
                                               .bag_count = examples->count,
                                               .pooling = EMBC_SUM};
    lookup->features[FACTORS] = (embc_feature){.table = machine->tables[FACTORS],
                                               .keys = examples->keys[0],
                                               .key_count = examples->count * FIELDS,
                                               .pooling = EMBC_NONE};
}

embc_status machine_prefetch(const struct machine *machine, const struct examples *examples,
                             embc_error *error) {
    struct demo_lookup lookup;
    describe(&lookup, machine, examples);
    return embc_prefetch(machine->client, lookup.features, TABLES, error);
}

/* The sum over pairs, as half of (the square of the sum - the sum of the squares). */
static float interactions(const float *factors, float sums[RANK]) {
    float squares[RANK] = {0};
    for (int field = 0; field < FIELDS; field++) {
        for (int r = 0; r < RANK; r++) {
            sums[r] += factors[field * RANK + r];
            squares[r] += factors[field * RANK + r] * factors[field * RANK + r];
        }
    }
    float total = 0;
    for (int r = 0; r < RANK; r++)
        total += sums[r] * sums[r] - squares[r];
    return total / 2;
}

/* Writes the gradients of the mean log loss over the outputs, where the daemon reads them. */
static void forward_and_backward(float *const *outputs, const struct examples *examples,
                                 float logits[BATCH_SIZE]) {
    float bias = outputs[BIAS][0];
    outputs[BIAS][0] = 0;
    for (size_t i = 0; i < examples->count; i++) {
        float *factors = outputs[FACTORS] + i * FIELDS * RANK;
        float sums[RANK] = {0};
        logits[i] = bias + outputs[WEIGHTS][i] + interactions(factors, sums);
        float probability = 1 / (1 + expf(-logits[i]));
        float slope = (probability - (float)examples->clicked[i]) / (float)examples->count;
        outputs[BIAS][0] += slope;
        outputs[WEIGHTS][i] = slope;
        for (int field = 0; field < FIELDS; field++)
            for (int r = 0; r < RANK; r++)
                factors[field * RANK + r] = slope * (sums[r] - factors[field * RANK + r]);
    }
}

embc_status machine_run(const struct machine *machine, const struct examples *examples, bool train,
                        float logits[BATCH_SIZE], embc_error *error) {
    struct demo_lookup lookup;
    describe(&lookup, machine, examples);
    embc_batch *batch;
    embc_status status =
        embc_lookup(machine->client, lookup.features, TABLES, train, &batch, error);
    if (status != EMBC_OK)
        return status;
    float *const *outputs = embc_batch_outputs(batch);
    forward_and_backward(outputs, examples, logits);
    if (train) {
        embc_backward backward = {batch, (const float *const *)outputs};
        embc_update update = {NULL, embc_default_hyperparameters(EMBC_ADAGRAD, 0.02)};
        status = embc_step(machine->client, &backward, 1, &update, 1, error);
    }
    embc_batch_free(batch);
    return status;
}

/* FNV-1a. */
static void hash(uint64_t *checksum, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        *checksum = (*checksum ^ ((const unsigned char *)data)[i]) * 0x100000001B3U;
}

static embc_status hash_table(embc_scan *scan, const embc_table *table, uint64_t *count,
                              uint64_t *checksum, embc_error *error) {
    size_t dim = embc_table_get_spec(table)->dim;
    embc_status status = embc_scan_table(scan, embc_table_name(table), 0, true, error);
    embc_rows rows;
    while (status == EMBC_OK && (status = embc_scan_next(scan, &rows, error)) == EMBC_OK &&
           rows.count > 0) {
        for (size_t i = 0; i < rows.count; i++) {
            hash(checksum, &rows.keys[i], sizeof(uint64_t));
            hash(checksum, rows.weight + i * dim, dim * sizeof(float));
            hash(checksum, rows.states[0] + i * dim, dim * sizeof(float));
        }
        *count += rows.count;
    }
    return status;
}

embc_status machine_checksum(const struct machine *machine, uint64_t *rows, uint64_t *checksum,
                             embc_error *error) {
    *rows = 0;
    *checksum = 0xCBF29CE484222325U;
    embc_scan *scan = NULL;
    embc_status status = embc_scan_open(machine->client, NULL, &scan, error);
    for (int t = 0; t < TABLES && status == EMBC_OK; t++)
        status = hash_table(scan, machine->tables[t], rows, checksum, error);
    embc_scan_close(scan);
    return status;
}
