#include "client/files/shard.h"

#include "client/files/json.h"
#include "protocol/base/util.h"
#include "protocol/options.h"
#include "protocol/validate.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

#define FORMAT_KEY "embcache_format"

enum column shard_columns(const struct shard *shard) {
    enum column end = COLUMN_STATES;
    while (shard->state && end < COLUMN_COUNT && column_name(&shard->table.spec, end))
        end++;
    return end;
}

bool shard_packs(const struct shard *shard, enum column column) {
    return column == COLUMN_WEIGHT && shard->packing != PACKING_FP32;
}

size_t shard_column_bytes(const struct shard *shard, enum column column) {
    return column == COLUMN_WEIGHT ? packed_bytes(shard->packing, shard->table.spec.dim)
                                   : column_bytes(&shard->table.spec, column);
}

uint64_t shard_offset(const struct shard *shard, enum column column, uint64_t rows) {
    uint64_t offset = SHARD_HEADER_BYTES;
    for (enum column before = 0; before < column; before++)
        offset += rows * shard_column_bytes(shard, before);
    return offset;
}

/* The caller's locale may write a comma for the point. glibc's "C" needs no memory. */
static locale_t enter_c_locale(void) {
    return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

static void leave_c_locale(locale_t previous) {
    freelocale(uselocale(previous));
}

static void print_real(FILE *out, const char *key, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.15g", value);
    fprintf(out, ",\"%s\":\"%.*g\"", key, strtod(text, NULL) == value ? 15 : 17, value);
}

static void print_metadata(FILE *out, const struct shard *shard) {
    const struct table_spec *spec = &shard->table.spec;
    embc_option options[MOST_OPTIONS];
    size_t option_count = options_list(&table_options, spec, options);
    fprintf(out, "\"__metadata__\":{\"" FORMAT_KEY "\":\"%d\",\"table\":",
            option_count || shard->packing || shard->delta || spec->optimizer > EMBC_SPARSE_ADAM
                ? 2
                : 1);
    print_json_string(out, shard->table.name);
    fprintf(out, ",\"dim\":\"%u\",\"optimizer\":\"%s\",\"dtype\":\"%s\",\"state_dtype\":\"%s\"",
            spec->dim, embc_optimizer_name(spec->optimizer), embc_dtype_name(spec->dtype),
            embc_dtype_name(spec->state_dtype));
    fprintf(out, ",\"init\":\"%s\"", embc_init_name(spec->init));
    for (size_t i = 0; i < option_count; i++)
        fprintf(out, ",\"%s\":\"%" PRIu64 "\"", options[i].name, options[i].count);
    if (shard->packing)
        fprintf(out, ",\"weight_dtype\":\"%s\"", packing_name(shard->packing));
    if (shard->delta)
        fputs(",\"delta\":\"1\"", out);
    print_real(out, "init_scale", spec->init_scale);
    print_real(out, "initial_accumulator", spec->initial_accumulator);
    fprintf(out, ",\"seed\":\"%" PRIu64 "\",\"ttl_steps\":\"%" PRIu64 "\",\"step\":\"%" PRIu64 "\"",
            spec->seed, spec->ttl_steps, shard->table.step);
    fprintf(out, ",\"model_step_count\":\"%" PRIu64 "\",\"since\":\"%" PRIu64 "\"",
            shard->step_count, shard->since_step);
    fprintf(out, ",\"state\":\"%d\",\"checksum\":\"%016" PRIx64 "\"}", shard->state,
            shard->checksum);
}

static void print_tensor(FILE *out, const struct shard *shard, enum column column) {
    const struct table_spec *spec = &shard->table.spec;
    uint64_t rows = shard->table.rows;
    enum packing packing = column == COLUMN_WEIGHT ? shard->packing : PACKING_FP32;
    fprintf(out, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[%" PRIu64, column_name(spec, column),
            column < COLUMN_WEIGHT ? "I64" : packed_dtype(packing), rows);
    if (!column_is_scalar(spec, column))
        fprintf(out, ",%u", packed_width(packing, spec->dim));
    fprintf(out, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}",
            shard_offset(shard, column, rows) - SHARD_HEADER_BYTES,
            shard_offset(shard, column + 1, rows) - SHARD_HEADER_BYTES);
}

/* The longest name, all in escapes, takes 1,532 bytes, and the rest less than that. */
embc_status shard_encode(const struct shard *shard, char header[SHARD_HEADER_BYTES],
                         embc_error *error) {
    uint64_t length = SHARD_HEADER_BYTES - sizeof length;
    memcpy(header, &length, sizeof length);
    FILE *out = fmemopen(header + sizeof length, length, "w");
    if (!out)
        return FAIL_NO_MEMORY(error, "a header");
    locale_t previous = enter_c_locale();
    fputc('{', out);
    print_metadata(out, shard);
    for (enum column column = 0; column < shard_columns(shard); column++)
        print_tensor(out, shard, column);
    fputc('}', out);
    leave_c_locale(previous);
    size_t used = (size_t)ftell(out);
    fclose(out);
    memset(header + sizeof length + used, ' ', length - used);
    return EMBC_OK;
}

bool is_shard(const struct safetensors *file) {
    return safetensors_metadata(file, FORMAT_KEY) != NULL;
}

struct fields {
    const struct safetensors *file;
    const char *bad; /* the last that was missing or malformed */
};

static const char *text_field(struct fields *fields, const char *key) {
    const char *text = safetensors_metadata(fields->file, key);
    if (!text)
        fields->bad = key;
    return text ? text : "";
}

static uint64_t count_field(struct fields *fields, const char *key, int base, uint64_t most) {
    const char *text = text_field(fields, key);
    char *end;
    errno = 0;
    uint64_t count = strtoull(text, &end, base);
    if (errno || text[0] < '0' || *end || count > most)
        fields->bad = key;
    return count;
}

static double real_field(struct fields *fields, const char *key) {
    const char *text = text_field(fields, key);
    char *end;
    locale_t previous = enter_c_locale();
    double value = strtod(text, &end);
    leave_c_locale(previous);
    if (end == text || *end)
        fields->bad = key;
    return value;
}

static unsigned choice_field(struct fields *fields, const char *key,
                             const char *(*name_of)(unsigned)) {
    const char *text = text_field(fields, key);
    for (unsigned value = 0; name_of(value); value++)
        if (strcmp(name_of(value), text) == 0)
            return value;
    fields->bad = key;
    return 0;
}

/* Those at their defaults are left out. */
static void option_fields(struct fields *fields, struct table_spec *spec) {
    for (const struct option_rule *rule = table_options.rules; rule->name; rule++) {
        if (!safetensors_metadata(fields->file, rule->name))
            continue;
        embc_option option = {rule->name, .count = count_field(fields, rule->name, 10, UINT64_MAX)};
        if (options_apply(&table_options, &option, 1, spec, NULL))
            fields->bad = rule->name;
    }
}

embc_status shard_decode(const struct safetensors *file, struct shard *shard, embc_error *error) {
    struct fields fields = {.file = file};
    if (!count_field(&fields, FORMAT_KEY, 10, NEWEST_EXPORT_FORMAT) || fields.bad)
        return FAIL(error, EMBC_VERSION,
                    "it is of export format %s, and this release reads 1 to %d",
                    text_field(&fields, FORMAT_KEY), NEWEST_EXPORT_FORMAT);
    *shard = (struct shard){0};
    struct table_spec *spec = &shard->table.spec;
    spec->dim = (uint32_t)count_field(&fields, "dim", 10, UINT32_MAX);
    spec->optimizer = choice_field(&fields, "optimizer", embc_optimizer_name);
    spec->dtype = choice_field(&fields, "dtype", embc_dtype_name);
    spec->state_dtype = choice_field(&fields, "state_dtype", embc_dtype_name);
    spec->init = choice_field(&fields, "init", embc_init_name);
    spec->init_scale = real_field(&fields, "init_scale");
    spec->initial_accumulator = real_field(&fields, "initial_accumulator");
    spec->seed = count_field(&fields, "seed", 10, UINT64_MAX);
    spec->ttl_steps = count_field(&fields, "ttl_steps", 10, UINT64_MAX);
    option_fields(&fields, spec);
    shard->table.step = count_field(&fields, "step", 10, INT64_MAX);
    shard->step_count = count_field(&fields, "model_step_count", 10, INT64_MAX);
    shard->since_step = count_field(&fields, "since", 10, UINT64_MAX);
    shard->state = count_field(&fields, "state", 10, 1);
    if (safetensors_metadata(file, "weight_dtype"))
        shard->packing = choice_field(&fields, "weight_dtype", packing_name);
    shard->delta = safetensors_metadata(file, "delta") != NULL;
    shard->checksum = count_field(&fields, "checksum", 16, UINT64_MAX);
    const char *name = text_field(&fields, "table");
    if (fields.bad)
        return FAIL(error, EMBC_CORRUPT,
                    "\"%s\" in its metadata is missing or malformed, for export format %s",
                    fields.bad, text_field(&fields, FORMAT_KEY));
    TRY(validate_table(name, spec, error));
    memcpy(shard->table.name, name, strlen(name) + 1);
    return EMBC_OK;
}

void digest_start(struct shard_digest *digest) {
    for (enum column column = 0; column < COLUMN_COUNT; column++)
        XXH3_64bits_reset(&digest->columns[column]);
}

void digest_add(struct shard_digest *digest, enum column column, const void *bytes, size_t size) {
    XXH3_64bits_update(&digest->columns[column], bytes, size);
}

static uint64_t bits_of(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

uint64_t digest_finish(const struct shard_digest *digest, const struct shard *shard) {
    const struct table_spec *spec = &shard->table.spec;
    uint64_t columns[COLUMN_COUNT];
    size_t column_count = COLUMN_STATES + STEP_STATE + spec->per_row_step;
    for (enum column column = 0; column < COLUMN_COUNT; column++)
        columns[column] = XXH3_64bits_digest(&digest->columns[column]);
    const uint64_t words[] = {XXH3_64bits(columns, column_count * sizeof *columns),
                              XXH3_64bits(shard->table.name, strlen(shard->table.name)),
                              spec->dim,
                              spec->optimizer,
                              spec->dtype,
                              spec->state_dtype,
                              spec->init,
                              bits_of(spec->init_scale),
                              bits_of(spec->initial_accumulator),
                              spec->seed,
                              spec->ttl_steps,
                              shard->table.step,
                              shard->step_count,
                              shard->since_step,
                              shard->state};
    uint64_t checksum = XXH3_64bits(words, sizeof words);
    embc_option options[MOST_OPTIONS];
    for (size_t i = 0, count = options_list(&table_options, spec, options); i < count; i++) {
        checksum = XXH3_64bits_withSeed(options[i].name, strlen(options[i].name), checksum);
        checksum = XXH3_64bits_withSeed(&options[i].count, sizeof options[i].count, checksum);
    }
    if (shard->packing)
        checksum = XXH3_64bits_withSeed(&shard->packing, sizeof shard->packing, checksum);
    return shard->delta ? XXH3_64bits_withSeed("delta", strlen("delta"), checksum) : checksum;
}
