/* What the daemon does with a client's bytes: framing, decoding and validation. A frame that
 * decodes must encode to the same message, and what passes validation must keep the
 * engine's rules. */
#include "protocol/limits.h"
#include "protocol/validate.h"
#include "tests/fuzz/fuzz.h"

#include <math.h>

static void require_sound_lookup(const struct lookup_request *lookup) {
    uint64_t keys = 0;
    for (uint32_t i = 0; i < lookup->feature_count; i++) {
        const struct feature_request *feature = &lookup->features[i];
        REQUIRE(feature->key_count == 0 || (feature->keys.buffer && feature->keys.offset % 8 == 0));
        REQUIRE((feature->pooling == EMBC_NONE) == (feature->offsets.buffer == 0));
        keys += feature->key_count;
    }
    REQUIRE(keys <= MAX_KEYS);
}

static void require_sound_step(const struct step_request *step) {
    uint64_t features = 0;
    for (uint32_t i = 0; i < step->ticket_count; i++)
        features += step->tickets[i].feature_count;
    REQUIRE(step->ticket_count > 0 && features == step->gradient_count);
    for (uint32_t i = 0; i < step->table_count; i++) {
        const struct hyperparameters *settings = &step->tables[i].hyperparameters;
        REQUIRE(isfinite((float)settings->lr) && (float)settings->eps > 0 && settings->beta2 < 1);
    }
}

static void require_sound(const struct request *request) {
    if (request->type == MESSAGE_LOOKUP || request->type == MESSAGE_PREFETCH)
        require_sound_lookup(&request->lookup);
    else if (request->type == MESSAGE_STEP || request->type == MESSAGE_MEASURE)
        require_sound_step(&request->step);
    else if (request->type == MESSAGE_HELLO)
        REQUIRE(request->hello.model[0] != '.' && !strchr(request->hello.model, '/'));
    else if (request->type == MESSAGE_DECLARE_TABLE)
        REQUIRE(!validate_same_table(request->declare.name, &request->declare.spec,
                                     &request->declare.spec, NULL));
}

static bool has_several_encodings(const struct request *request) {
    switch (request->type) {
    case MESSAGE_HELLO:
    case MESSAGE_DECLARE_TABLE:
    case MESSAGE_STEP:
    case MESSAGE_MEASURE:
    case MESSAGE_READ:
    case MESSAGE_WRITE:
    case MESSAGE_SCAN:
    case MESSAGE_SCAN_ENTRIES:
    case MESSAGE_DELETE:
    case MESSAGE_STAGE_ROWS:
    case MESSAGE_STAGE_TABLE:
        return true;
    default:
        return false;
    }
}

static void try_frame(const uint8_t *frame, size_t size) {
    struct request request, again;
    embc_error error = {0};
    if (refused(request_decode(frame, size, &request, &error), &error))
        return;
    struct byte_buffer first = {0}, second = {0};
    REQUIRE(request_encode(&request, &first, &error) == EMBC_OK);
    REQUIRE(request_decode(first.bytes, first.size, &again, &error) == EMBC_OK);
    REQUIRE(request_encode(&again, &second, &error) == EMBC_OK);
    require_same_message(frame, size, has_several_encodings(&request), &first, &second);
    request_clear(&again);
    if (!refused(validate_request(&request, &error), &error))
        require_sound(&request);
    request_clear(&request);
}

/* The same bytes as a shared buffer: a key count, and offsets. */
static void try_offsets(const int64_t *words, size_t count) {
    if (count < 2)
        return;
    uint32_t key_count = (uint32_t)(words[0] >> 32);
    uint32_t bag_count = (uint32_t)count - 2;
    uint32_t *copy = calloc(bag_count + 1, sizeof *copy);
    REQUIRE(copy);
    embc_error error = {0};
    if (!refused(validate_offsets(0, words + 1, bag_count, key_count, copy, &error), &error))
        for (uint32_t bag = 0; bag < bag_count; bag++)
            REQUIRE(copy[bag] <= copy[bag + 1] && copy[bag + 1] <= key_count);
    free(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t stated;
    if (size >= FRAME_HEADER_BYTES && !frame_size(data, &stated, NULL) && stated < size)
        try_frame(data, stated);
    uint8_t *frame = framed_copy(data, size);
    try_frame(frame, size);
    try_offsets((const int64_t *)frame, size / sizeof(int64_t));
    free(frame);
    return 0;
}
