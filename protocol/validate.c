#include "protocol/validate.h"

#include "protocol/base/memory.h"
#include "protocol/base/optimizer.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"
#include "protocol/options.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Leaves room in fp32 for the tails of a normal distribution, and for an accumulator to grow. */
#define MAX_INITIAL_VALUE 1e30

/* So that an offset plus the size of any array cannot wrap around. */
#define MAX_EXTENT_OFFSET (UINT64_C(1) << 56)

static const char *const dtype_names[] = {"fp32", "fp16", "bf16"};
static const char *const init_names[] = {"uniform", "normal", "zeros"};

/* ---- Names ---- */

embc_status validate_name(const char *what, const char *name, embc_error *error) {
    size_t length = strnlen(name, EMBC_MAX_NAME + 1);
    if (length == 0 || length > EMBC_MAX_NAME)
        return FAIL(error, EMBC_INVALID, "a %s name must have from 1 to %d characters", what,
                    EMBC_MAX_NAME);
    size_t good = strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-");
    if (good == length && name[0] != '.' && name[0] != '-')
        return EMBC_OK;
    char shown[EMBC_MAX_NAME + 1] = "";
    for (size_t i = 0; i < length; i++)
        shown[i] = name[i] >= ' ' && name[i] <= '~' ? name[i] : '?';
    return FAIL(error, EMBC_INVALID,
                "\"%s\" is not a valid %s name: use A-Z, a-z, 0-9, \"_\", \".\" and \"-\", and do "
                "not start with \".\" or \"-\"",
                shown, what);
}

/* The length of the well-formed UTF-8 character at `at`, or 0. */
static size_t character_bytes(const unsigned char *at) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (at[0] < 0x80)
        return 1;
    size_t length = at[0] < 0xc0 ? 0 : at[0] < 0xe0 ? 2 : at[0] < 0xf0 ? 3 : at[0] < 0xf8 ? 4 : 0;
    uint32_t code = at[0] & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (at[i] & 0x3f);
    }
    bool surrogate = code >= 0xd800 && code < 0xe000;
    return code < least[length] || code > 0x10ffff || surrogate ? 0 : length;
}

size_t utf8_span(const char *text) {
    size_t at = 0;
    for (size_t length = 1; length && text[at]; at += length)
        length = character_bytes((const unsigned char *)text + at);
    return at;
}

static embc_status check_table_name(const char *name, embc_error *error) {
    if (strnlen(name, EMBC_MAX_TABLE_NAME + 1) > EMBC_MAX_TABLE_NAME)
        return FAIL(error, EMBC_INVALID, "a table name may have %d bytes at most",
                    EMBC_MAX_TABLE_NAME);
    size_t at = utf8_span(name);
    if (name[at])
        return FAIL(error, EMBC_INVALID, "a table name must be UTF-8, and byte %zu is not", at);
    return EMBC_OK;
}

/* ---- Tables ---- */

static embc_status check_range(const char *name, double value, double least, double most,
                               embc_error *error) {
    if (value >= least && value <= most)
        return EMBC_OK;
    return FAIL(error, EMBC_INVALID, "%s must be from %.3g to %.3g, not %g", name, least, most,
                value);
}

static embc_status check_admit_after(uint64_t steps, embc_error *error) {
    if (steps >= 1 && steps <= MAX_ADMIT_AFTER)
        return EMBC_OK;
    return FAIL(error, EMBC_INVALID, "admit_after must be from 1 to %d, not %" PRIu64,
                MAX_ADMIT_AFTER, steps);
}

static embc_status check_spec(const struct table_spec *spec, embc_error *error) {
    if (spec->dim < 1 || spec->dim > EMBC_MAX_DIM)
        return FAIL(error, EMBC_INVALID, "dim must be from 1 to %d, not %u", EMBC_MAX_DIM,
                    spec->dim);
    if (spec->optimizer >= (uint32_t)OPTIMIZER_COUNT)
        return FAIL(error, EMBC_INVALID, "unknown optimizer %u", spec->optimizer);
    if (spec->dtype >= COUNT_OF(dtype_names))
        return FAIL(error, EMBC_INVALID, "dtype must be fp32, fp16 or bf16");
    if (spec->state_dtype != EMBC_FP32 && spec->state_dtype != EMBC_BF16)
        return FAIL(error, EMBC_INVALID, "state_dtype must be fp32 or bf16");
    if (spec->init >= COUNT_OF(init_names))
        return FAIL(error, EMBC_INVALID, "init must be uniform, normal or zeros");
    if (spec->per_row_step && !optimizer_traits[spec->optimizer].has_betas)
        return FAIL(error, EMBC_INVALID, "per_row_step is for the Adams, not for %s",
                    optimizer_traits[spec->optimizer].name);
    TRY(check_admit_after(max_u64(spec->admit_after, 1), error));
    TRY(check_range("init_scale", spec->init_scale, 0, MAX_INITIAL_VALUE, error));
    return check_range("initial_accumulator", spec->initial_accumulator, 0, MAX_INITIAL_VALUE,
                       error);
}

embc_status validate_table(const char *name, const struct table_spec *spec, embc_error *error) {
    TRY(check_table_name(name, error));
    embc_error cause;
    if (check_spec(spec, &cause))
        return FAIL(error, EMBC_INVALID, "table \"%s\": %s", name, cause.message);
    return EMBC_OK;
}

enum { SPEC_FIELDS = 9, FIELD_TEXT_BYTES = 32 };

/* The fewest digits that tell the value from every other. */
static void real_text(char text[FIELD_TEXT_BYTES], double value) {
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(text, FIELD_TEXT_BYTES, "%.*g", digits, value == 0 ? 0 : value);
        if (strtod(text, NULL) == value)
            return;
    }
}

static void spec_texts(const struct table_spec *spec, char texts[SPEC_FIELDS][FIELD_TEXT_BYTES]) {
    snprintf(texts[0], FIELD_TEXT_BYTES, "%u", spec->dim);
    snprintf(texts[1], FIELD_TEXT_BYTES, "%s", optimizer_traits[spec->optimizer].name);
    snprintf(texts[2], FIELD_TEXT_BYTES, "%s", dtype_names[spec->dtype]);
    snprintf(texts[3], FIELD_TEXT_BYTES, "%s", dtype_names[spec->state_dtype]);
    snprintf(texts[4], FIELD_TEXT_BYTES, "%s", init_names[spec->init]);
    real_text(texts[5], spec->init_scale);
    snprintf(texts[6], FIELD_TEXT_BYTES, "%" PRIu64, spec->seed);
    real_text(texts[7], spec->initial_accumulator);
    snprintf(texts[8], FIELD_TEXT_BYTES, "%" PRIu64, spec->ttl_steps);
}

embc_status validate_same_table(const char *name, const struct table_spec *has,
                                const struct table_spec *asked, embc_error *error) {
    static const char *const fields[SPEC_FIELDS] = {
        "dim",  "optimizer",           "dtype",    "state_dtype", "init", "init_scale",
        "seed", "initial_accumulator", "ttl_steps"};
    TRY(validate_table(name, has, error));
    TRY(validate_table(name, asked, error));
    char has_texts[SPEC_FIELDS][FIELD_TEXT_BYTES];
    char asked_texts[SPEC_FIELDS][FIELD_TEXT_BYTES];
    spec_texts(has, has_texts);
    spec_texts(asked, asked_texts);
    for (int i = 0; i < SPEC_FIELDS; i++)
        if (strcmp(has_texts[i], asked_texts[i]) != 0)
            return FAIL(error, EMBC_CONFLICT, "table \"%s\" has %s %s, but %s was asked for", name,
                        fields[i], has_texts[i], asked_texts[i]);
    embc_option has_options[MOST_OPTIONS], asked_options[MOST_OPTIONS];
    size_t count = options_list_all(&table_options, has, has_options);
    options_list_all(&table_options, asked, asked_options);
    for (size_t i = 0; i < count; i++)
        if (has_options[i].count != asked_options[i].count)
            return FAIL(error, EMBC_CONFLICT,
                        "table \"%s\" has %s %" PRIu64 ", but %" PRIu64 " was asked for", name,
                        has_options[i].name, has_options[i].count, asked_options[i].count);
    return EMBC_OK;
}

/* ---- Values ---- */

static embc_status check_beta(const char *name, double beta, embc_error *error) {
    if (beta >= 0 && beta < 1)
        return EMBC_OK;
    return FAIL(error, EMBC_INVALID, "betas must be 0 or more and below 1, but %s is %g", name,
                beta);
}

embc_status validate_hyperparameters(const struct hyperparameters *h, embc_error *error) {
    TRY(check_range("lr", h->lr, 0, FLT_MAX, error));
    TRY(check_range("lr_decay", h->lr_decay, 0, FLT_MAX, error));
    TRY(check_beta("beta1", h->beta1, error));
    TRY(check_beta("beta2", h->beta2, error));
    if (!(h->eps >= FLT_MIN && h->eps <= FLT_MAX))
        return FAIL(error, EMBC_INVALID, "eps must be above 0 and finite in fp32, not %g", h->eps);
    TRY(check_range("weight_decay", h->weight_decay, 0, FLT_MAX, error));
    TRY(check_range("grad_scale", h->grad_scale, -FLT_MAX, FLT_MAX, error));
    TRY(check_range("max_gradient", h->max_gradient, 0, FLT_MAX, error));
    TRY(check_range("max_norm", h->max_norm, 0, FLT_MAX, error));
    TRY(check_range("l1", h->l1, 0, FLT_MAX, error));
    TRY(check_range("l2", h->l2, 0, FLT_MAX, error));
    TRY(check_range("ftrl_beta", h->ftrl_beta, 0, FLT_MAX, error));
    if (h->decay_mode != EMBC_DECOUPLED && h->decay_mode != EMBC_L2)
        return FAIL(error, EMBC_INVALID, "decay_mode must be decoupled or l2");
    return EMBC_OK;
}

embc_status validate_offsets(uint32_t feature, const int64_t *offsets, uint32_t bag_count,
                             uint32_t key_count, uint32_t *copy, embc_error *error) {
    const volatile int64_t *shared = offsets;
    int64_t previous = 0;
    for (uint64_t i = 0; i <= bag_count; i++) {
        int64_t offset = shared[i];
        if (i == 0 && offset != 0)
            return FAIL(error, EMBC_INVALID, "feature %u: offsets[0] is %" PRId64 ", but must be 0",
                        feature, offset);
        if (offset < previous)
            return FAIL(error, EMBC_INVALID,
                        "feature %u: offsets[%" PRIu64 "] is %" PRId64 ", below offsets[%" PRIu64
                        "], which is %" PRId64 "; offsets must not decrease",
                        feature, i, offset, i - 1, previous);
        if (copy)
            copy[i] = (uint32_t)offset;
        previous = offset;
    }
    if (previous != key_count)
        return FAIL(error, EMBC_INVALID,
                    "feature %u: offsets[%u] is %" PRId64
                    ", but the last offset must be the key count, %u",
                    feature, bag_count, previous, key_count);
    return EMBC_OK;
}

/* Without a branch for each value, so that it is vectorised. */
static bool all_within(const float *values, uint64_t count, float least) {
    enum { LANES = 4 }; /* one register */
    int good[LANES] = {-1, -1, -1, -1};
    uint64_t blocks = count / LANES;
#pragma GCC unroll 4
    for (uint64_t block = 0; block < blocks; block++)
        for (int lane = 0; lane < LANES; lane++) {
            float value = values[block * LANES + lane];
            good[lane] &= -((value >= least) & (value <= FLT_MAX));
        }
    int all = good[0] & good[1] & good[2] & good[3];
    for (uint64_t i = blocks * LANES; i < count; i++)
        all &= values[i] >= least && values[i] <= FLT_MAX;
    return all;
}

embc_status validate_values(const char *name, const float *values, uint64_t first_row,
                            uint64_t row_count, uint32_t width, bool squares, embc_error *error) {
    enum { CHUNK = 1 << 16 };
    float least = squares ? 0 : -FLT_MAX;
    uint64_t count = row_count * width;
    uint64_t i = 0;
    while (i < count && all_within(values + i, min_u64(CHUNK, count - i), least))
        i += CHUNK;
    for (; i < count; i++) {
        float value = values[i];
        if (value >= least && value <= FLT_MAX)
            continue;
        bool finite = isfinite(value);
        return FAIL(error, finite ? EMBC_INVALID : EMBC_NOT_FINITE,
                    "%s[%" PRIu64 ", %" PRIu64 "] is %g, but %s", name, first_row + i / width,
                    i % width, value, finite ? "it cannot be negative" : "values must be finite");
    }
    return EMBC_OK;
}

/* ---- Requests ---- */

static embc_status check_extent(const char *name, struct extent extent, uint32_t element_bytes,
                                bool needed, embc_error *error) {
    if (!extent.buffer)
        return needed ? FAIL(error, EMBC_INVALID, "%s must be given", name) : EMBC_OK;
    if (extent.offset % element_bytes)
        return FAIL(error, EMBC_INVALID, "%s must be aligned to %u bytes, not at offset %" PRIu64,
                    name, element_bytes, extent.offset);
    if (extent.offset > MAX_EXTENT_OFFSET)
        return FAIL(error, EMBC_INVALID, "%s cannot lie in a buffer at offset %" PRIu64, name,
                    extent.offset);
    return EMBC_OK;
}

static embc_status check_limit(const char *what, uint64_t count, uint32_t limit,
                               embc_error *error) {
    if (count <= limit)
        return EMBC_OK;
    return FAIL(error, EMBC_LIMIT, "this request has %" PRIu64 " %s, and the limit is %u", count,
                what, limit);
}

static embc_status check_feature(const struct feature_request *feature, bool has_output,
                                 embc_error *error) {
    bool pooled = feature->pooling == EMBC_SUM || feature->pooling == EMBC_MEAN;
    if (!pooled && feature->pooling != EMBC_NONE)
        return FAIL(error, EMBC_INVALID, "pooling must be sum, mean or none");
    if (!pooled && feature->offsets.buffer)
        return FAIL(error, EMBC_INVALID, "pooling \"none\" takes no offsets");
    if (!pooled && feature->bag_count != feature->key_count)
        return FAIL(error, EMBC_INVALID, "pooling \"none\" needs a bag for each of %u keys, not %u",
                    feature->key_count, feature->bag_count);
    TRY(check_extent("keys", feature->keys, 8, feature->key_count > 0, error));
    TRY(check_extent("offsets", feature->offsets, 8, pooled, error));
    TRY(check_extent("weights", feature->weights, 4, false, error));
    return check_extent("the output", feature->output, 4, has_output && feature->bag_count, error);
}

static embc_status check_lookup(const struct lookup_request *lookup, bool has_output,
                                embc_error *error) {
    TRY(check_limit("features", lookup->feature_count, MAX_FEATURES, error));
    uint64_t keys = 0;
    uint64_t bags = 0;
    for (uint32_t i = 0; i < lookup->feature_count; i++) {
        embc_error cause;
        if (check_feature(&lookup->features[i], has_output, &cause))
            return FAIL(error, EMBC_INVALID, "feature %u: %s", i, cause.message);
        keys += lookup->features[i].key_count;
        bags += lookup->features[i].bag_count;
    }
    TRY(check_limit("keys", keys, MAX_KEYS, error));
    return check_limit("bags", bags, MAX_BAGS, error);
}

static int compare_ids(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static embc_status check_distinct(const char *what, uint64_t *ids, uint32_t count,
                                  embc_error *error) {
    qsort(ids, count, sizeof *ids, compare_ids);
    for (uint32_t i = 1; i < count; i++)
        if (ids[i] == ids[i - 1])
            return FAIL(error, EMBC_INVALID, "%s %" PRIu64 " is listed twice", what, ids[i]);
    return EMBC_OK;
}

static embc_status check_listed_once(const struct step_request *step, embc_error *error) {
    uint64_t *ids = memory_new(max_u64(step->ticket_count, step->table_count), sizeof *ids);
    if (!ids)
        return FAIL_NO_MEMORY(error, "checking a step");
    for (uint32_t i = 0; i < step->ticket_count; i++)
        ids[i] = step->tickets[i].ticket;
    embc_status status = check_distinct("ticket", ids, step->ticket_count, error);
    for (uint32_t i = 0; i < step->table_count; i++)
        ids[i] = step->tables[i].table;
    if (!status)
        status = check_distinct("table", ids, step->table_count, error);
    free(ids);
    return status;
}

static embc_status check_step(const struct step_request *step, embc_error *error) {
    if (step->ticket_count == 0)
        return FAIL(error, EMBC_INVALID, "a step needs one ticket or more");
    TRY(check_limit("tickets", step->ticket_count, MAX_TICKETS, error));
    TRY(check_limit("features", step->gradient_count, MAX_FEATURES, error));
    TRY(check_limit("tables", step->table_count, MAX_TABLES, error));
    uint64_t features = 0;
    for (uint32_t i = 0; i < step->ticket_count; i++)
        features += step->tickets[i].feature_count;
    if (features != step->gradient_count)
        return FAIL(error, EMBC_INVALID,
                    "the tickets have %" PRIu64 " features, but there are %u gradients", features,
                    step->gradient_count);
    for (uint32_t i = 0; i < step->gradient_count; i++) {
        embc_error cause;
        if (check_extent("the gradient", step->gradients[i].values, 4, false, &cause))
            return FAIL(error, EMBC_INVALID, "feature %u: %s", i, cause.message);
    }
    for (uint32_t i = 0; i < step->table_count; i++)
        TRY(validate_hyperparameters(&step->tables[i].hyperparameters, error));
    return check_listed_once(step, error);
}

static embc_status check_rows(const struct rows_request *rows, enum message_type type,
                              embc_error *error) {
    TRY(check_limit("keys", rows->count, MAX_KEYS, error));
    if (type == MESSAGE_SCAN && rows->count == 0)
        return FAIL(error, EMBC_INVALID, "a scan needs room for one row or more");
    TRY(check_extent("keys", rows->keys, 8, rows->count && type != MESSAGE_SCAN, error));
    TRY(check_extent("stamps", rows->stamps, 8, false, error));
    TRY(check_extent("weight", rows->weight, 4,
                     rows->count && (type == MESSAGE_WRITE || type == MESSAGE_STAGE_ROWS), error));
    for (int state = 0; state < MAX_STATES; state++)
        TRY(check_extent("state", rows->states[state], 4, false, error));
    return EMBC_OK;
}

static embc_status check_step_count(uint64_t step, embc_error *error) {
    if (step > MAX_STEP)
        return FAIL(error, EMBC_INVALID, "a step count may be 2^62 at most, not %" PRIu64, step);
    return EMBC_OK;
}

static embc_status check_staged_table(const struct staged_table_request *staged,
                                      embc_error *error) {
    const struct table_info *table = &staged->table;
    if (staged->action > TABLE_FOLLOW)
        return FAIL(error, EMBC_INVALID,
                    "a table is merged, replaced, dropped or followed, and %u is none of those",
                    staged->action);
    TRY(check_step_count(staged->table.step, error));
    if (staged->action == TABLE_DROP)
        return EMBC_OK;
    if (staged->adopts &&
        (staged->action == TABLE_MERGE || !(table->spec.max_rows || table->altered)))
        return FAIL(error, EMBC_INVALID,
                    "only a table with max_rows, or one that was altered, adopts watermarks, and "
                    "not in a plain merge");
    if (age_before((struct age){table->step, 0},
                   age_max(table->expiry.rows, table->expiry.waiting)))
        return FAIL(error, EMBC_INVALID, "a watermark of table \"%s\" is beyond its step count",
                    table->name);
    struct table_spec first = first_spec(table);
    TRY(validate_table(table->name, &first, error));
    return validate_table(table->name, &table->spec, error);
}

embc_status validate_request(const struct request *request, embc_error *error) {
    switch (request->type) {
    case MESSAGE_FORK:
        TRY(validate_name("model", request->hello.model, error));
        return validate_name("snapshot", request->hello.snapshot, error);
    case MESSAGE_HELLO:
        return request->hello.model[0] || request->hello.snapshot[0]
                   ? validate_name("model", request->hello.model, error)
                   : EMBC_OK;
    case MESSAGE_CREATE_MODEL:
        return validate_name("model", request->hello.model, error);
    case MESSAGE_CREATE_BUFFER:
        if (request->create_buffer.bytes == 0)
            return FAIL(error, EMBC_INVALID, "a buffer needs one byte or more");
        if (request->create_buffer.bytes > MAX_EXTENT_OFFSET)
            return FAIL(error, EMBC_LIMIT, "a buffer of %s is beyond any server.request_memory",
                        size_text(request->create_buffer.bytes).text);
        return EMBC_OK;
    case MESSAGE_DECLARE_TABLE:
        return validate_table(request->declare.name, &request->declare.spec, error);
    case MESSAGE_LOOKUP:
    case MESSAGE_PREFETCH:
        return check_lookup(&request->lookup, request->type == MESSAGE_LOOKUP, error);
    case MESSAGE_STEP:
    case MESSAGE_MEASURE:
        return check_step(&request->step, error);
    case MESSAGE_READ:
    case MESSAGE_WRITE:
    case MESSAGE_SCAN:
    case MESSAGE_DELETE:
    case MESSAGE_STAGE_ROWS:
        return check_rows(&request->rows, request->type, error);
    case MESSAGE_SCAN_ENTRIES:
    case MESSAGE_STAGE_ABSENT:
        TRY(check_extent("absent keys", request->entries.absent, 8, true, error));
        return check_rows(&request->entries.rows, MESSAGE_SCAN, error);
    case MESSAGE_HISTORY:
        return request->history.snapshot[0]
                   ? validate_name("snapshot", request->history.snapshot, error)
                   : EMBC_OK;
    case MESSAGE_STAGE_TABLE:
        return check_staged_table(&request->staged_table, error);
    case MESSAGE_SWITCH:
        return check_step_count(request->switch_in.step_count, error);
    case MESSAGE_ADVANCE:
        return check_step_count(request->table.step, error);
    case MESSAGE_ALTER:
        return request->alter.named.admit_after
                   ? check_admit_after(request->alter.values.admit_after, error)
                   : EMBC_OK;
    case MESSAGE_OPEN_SCAN:
    case MESSAGE_SNAPSHOT:
    case MESSAGE_RESTORE:
    case MESSAGE_DELETE_SNAPSHOT:
        if (request->type == MESSAGE_OPEN_SCAN && !request->snapshot.name[0])
            return EMBC_OK;
        return validate_name("snapshot", request->snapshot.name, error);
    default:
        return EMBC_OK;
    }
}
