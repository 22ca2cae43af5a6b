/* Lookups, prefetches and batches. */
#include "client/lib/batch.h"
#include "protocol/limits.h"
#include "protocol/validate.h"

#include <stdlib.h>
#include <string.h>

enum { INPUTS_PER_FEATURE = 3 };

/* A request under construction. */
struct draft {
    struct request request;
    struct parcel *parcels;
    size_t parcel_count;
};

static embc_status check_feature(const embc_feature *feature, size_t index, embc_error *error) {
    bool pooled = feature->pooling != EMBC_NONE;
    if (!feature->keys && feature->key_count)
        return FAIL(error, EMBC_INVALID, "feature %zu has a key count but no keys", index);
    if (pooled && !feature->offsets)
        return FAIL(error, EMBC_INVALID, "feature %zu is pooled, so it needs offsets", index);
    if (!pooled && feature->offsets)
        return FAIL(error, EMBC_INVALID, "feature %zu has pooling \"none\", so it takes no offsets",
                    index);
    if (feature->key_count > MAX_KEYS || (pooled && feature->bag_count > MAX_BAGS))
        return FAIL(error, EMBC_LIMIT, "feature %zu is beyond the %d keys and %d bags of a request",
                    index, MAX_KEYS, MAX_BAGS);
    return EMBC_OK;
}

static void add_input(struct draft *draft, const void *array, size_t bytes, struct extent *extent) {
    if (array)
        draft->parcels[draft->parcel_count++] =
            (struct parcel){.array = array, .bytes = bytes, .extent = extent};
}

static embc_status draft_inputs(embc_client *client, struct draft *draft,
                                const embc_feature *features, size_t count, embc_error *error) {
    if (count > MAX_FEATURES)
        return FAIL(error, EMBC_LIMIT, "a request has %d features at most, but this one has %zu",
                    MAX_FEATURES, count);
    struct lookup_request *lookup = &draft->request.lookup;
    lookup->feature_count = (uint32_t)count;
    lookup->features = calloc(count + 1, sizeof *lookup->features);
    draft->parcels = calloc(count + 1, INPUTS_PER_FEATURE * sizeof *draft->parcels);
    if (!lookup->features || !draft->parcels)
        return FAIL_NO_MEMORY(error, "a lookup");
    for (size_t i = 0; i < count; i++) {
        const embc_feature *from = &features[i];
        struct feature_request *to = &lookup->features[i];
        TRY(table_id(client, from->table, &to->table, error));
        TRY(check_feature(from, i, error));
        to->pooling = from->pooling;
        to->key_count = (uint32_t)from->key_count;
        to->bag_count = (uint32_t)(from->offsets ? from->bag_count : from->key_count);
        add_input(draft, from->keys, from->key_count * sizeof *from->keys, &to->keys);
        add_input(draft, from->offsets, (to->bag_count + 1) * sizeof *from->offsets, &to->offsets);
        add_input(draft, from->weights, from->key_count * sizeof *from->weights, &to->weights);
    }
    return EMBC_OK;
}

static void draft_free(struct draft *draft) {
    free(draft->request.lookup.features);
    free(draft->parcels);
}

/* It reuses the draft's parcels, so the inputs must have been placed. */
static embc_status place_outputs(embc_batch *batch, struct draft *draft,
                                 const embc_feature *features, embc_error *error) {
    for (size_t i = 0; i < batch->feature_count; i++) {
        struct feature_request *feature = &draft->request.lookup.features[i];
        size_t bytes = (size_t)feature->bag_count * features[i].table->spec.dim * sizeof(float);
        batch->features[i] = (struct batch_output){features[i].table, bytes, NULL};
        draft->parcels[i] = (struct parcel){.array = features[i].output,
                                            .bytes = bytes,
                                            .extent = &feature->output,
                                            .is_output = true,
                                            .device_allowed = true};
    }
    TRY(buffers_place(batch->client, batch->call, draft->parcels, batch->feature_count,
                      &batch->block, error));
    for (size_t i = 0; i < batch->feature_count; i++) {
        batch->outputs[i] = features[i].output ? features[i].output : draft->parcels[i].staged;
        if (features[i].output)
            batch->features[i].staged = draft->parcels[i].staged;
    }
    return EMBC_OK;
}

static embc_status send_lookup(embc_batch *batch, struct draft *draft, const embc_feature *features,
                               size_t count, embc_error *error) {
    embc_client *client = batch->client;
    TRY(draft_inputs(client, draft, features, count, error));
    struct call *call = batch->call = calloc(1, sizeof *call);
    batch->features = calloc(count + 1, sizeof *batch->features);
    batch->outputs = calloc(count + 1, sizeof *batch->outputs);
    if (!call || !batch->features || !batch->outputs)
        return FAIL_NO_MEMORY(error, "a batch");
    batch->feature_count = count;
    TRY(buffers_place(client, call, draft->parcels, draft->parcel_count, &call->staging, error));
    TRY(place_outputs(batch, draft, features, error));
    return call_send(client, call, &draft->request, error);
}

embc_status embc_lookup_begin(embc_client *client, const embc_feature *features,
                              size_t feature_count, bool train, embc_batch **begun,
                              embc_error *error) {
    *begun = NULL;
    if (!client)
        return FAIL(error, EMBC_INVALID, "the client is NULL");
    embc_batch *batch = calloc(1, sizeof *batch);
    if (!batch)
        return FAIL_NO_MEMORY(error, "a batch");
    client_retain(client);
    batch->client = client;
    batch->train = train;
    batch->references = 1;
    struct draft draft = {.request = {.type = MESSAGE_LOOKUP, .lookup.train = train}};
    embc_status status = send_lookup(batch, &draft, features, feature_count, error);
    draft_free(&draft);
    if (status)
        embc_batch_free(batch);
    else
        *begun = batch;
    return status; /* NOLINT(clang-analyzer-unix.Malloc): ours was the only reference */
}

embc_status embc_lookup_wait(embc_batch *batch, embc_error *error) {
    if (!batch->call)
        return EMBC_OK;
    TRY(call_wait(batch->client, batch->call, error));
    batch->ticket = batch->call->reply.handle;
    call_end(batch->client, batch->call);
    free(batch->call);
    batch->call = NULL;
    for (size_t i = 0; i < batch->feature_count; i++)
        if (batch->features[i].staged)
            memcpy(batch->outputs[i], batch->features[i].staged, batch->features[i].output_bytes);
    if (batch->released && batch->ticket)
        channel_post(batch->client, MESSAGE_RELEASE, batch->ticket);
    return EMBC_OK;
}

static embc_status lookup_once(embc_client *client, const embc_feature *features, size_t count,
                               bool train, embc_batch **batch, embc_error *error) {
    TRY(embc_lookup_begin(client, features, count, train, batch, error));
    embc_status status = embc_lookup_wait(*batch, error);
    if (status) {
        embc_batch_free(*batch);
        *batch = NULL;
    }
    return status;
}

embc_status embc_lookup(embc_client *client, const embc_feature *features, size_t feature_count,
                        bool train, embc_batch **batch, embc_error *error) {
    embc_status status = lookup_once(client, features, feature_count, train, batch, error);
    /* Plans come out of the same budget as our buffers. */
    if (status == EMBC_LIMIT && buffers_shed(client))
        status = lookup_once(client, features, feature_count, train, batch, error);
    return status;
}

static embc_status send_prefetch(embc_client *client, struct call *call, struct draft *draft,
                                 const embc_feature *features, size_t count, embc_error *error) {
    TRY(draft_inputs(client, draft, features, count, error));
    for (size_t i = 0; i < draft->parcel_count; i++)
        call->input_bytes += draft->parcels[i].bytes;
    embc_status status =
        buffers_place(client, call, draft->parcels, draft->parcel_count, &call->staging, error);
    if (status && status != EMBC_LIMIT)
        return status;
    for (uint32_t i = 0; i < count; i++) {
        const struct feature_request *feature = &draft->request.lookup.features[i];
        if (features[i].offsets)
            TRY(validate_offsets(i, features[i].offsets, feature->bag_count, feature->key_count,
                                 NULL, error));
    }
    /* Without room for its keys it is dropped, which costs speed alone. */
    return status ? EMBC_OK : call_send(client, call, &draft->request, error);
}

embc_status embc_prefetch(embc_client *client, const embc_feature *features, size_t feature_count,
                          embc_error *error) {
    TRY(channel_catch_up(client, error));
    struct call *call = calloc(1, sizeof *call);
    if (!call)
        return FAIL_NO_MEMORY(error, "a prefetch");
    struct draft draft = {.request.type = MESSAGE_PREFETCH};
    embc_status status = send_prefetch(client, call, &draft, features, feature_count, error);
    draft_free(&draft);
    call_abandon(client, call);
    return status;
}

float *const *embc_batch_outputs(const embc_batch *batch) {
    return batch->outputs;
}

uint64_t embc_batch_step_count(const embc_batch *batch) {
    return batch->stepped;
}

void embc_batch_release(embc_batch *batch) {
    if (!batch || batch->released)
        return;
    batch->released = true;
    if (batch->ticket && !batch->stepped)
        channel_post(batch->client, MESSAGE_RELEASE, batch->ticket);
}

void batch_unreference(embc_batch *batch) {
    if (--batch->references)
        return;
    client_release(batch->client);
    free(batch->features);
    free(batch->outputs);
    free(batch);
}

void embc_batch_free(embc_batch *batch) {
    if (!batch)
        return;
    embc_batch_release(batch);
    if (batch->call)
        call_abandon(batch->client, batch->call);
    buffers_free(batch->client, batch->block);
    batch_unreference(batch);
}
