#include "client/files/source.h"

#include "client/files/manifest.h"
#include "client/files/repeats.h"
#include "client/files/tensor_names.h"
#include "protocol/base/util.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE_BYTES = 64 << 10 };

bool source_is_export(const char *path) {
    return hub_folder_has(path, MANIFEST_NAME) && !hub_folder_has(path, HUB_SINGLE_FILE) &&
           !hub_folder_has(path, HUB_INDEX_FILE);
}

static embc_status take_packed(struct row_source *source, struct named_tensor *weight,
                               embc_error *error) {
    const struct shard *shard = &source->shard;
    const struct tensor *tensor = weight->tensor;
    uint32_t width = packed_width(shard->packing, shard->table.spec.dim);
    if (strcmp(tensor->dtype, packed_dtype(shard->packing)) != 0 || tensor->rank != 2 ||
        tensor->width != width)
        return FAIL(error, EMBC_CORRUPT, "%s: in %s, tensor \"weight\" must have rows of %u %s",
                    weight->file->path, packing_name(shard->packing), width,
                    packed_dtype(shard->packing));
    source->parts.items->columns[COLUMN_WEIGHT] = weight;
    return EMBC_OK;
}

static embc_status open_shard(struct row_source *source, embc_error *error) {
    struct tensor_set *set = &source->tensors;
    struct shard *shard = &source->shard;
    TRY(file_blame(set->path, shard_decode(&set->files->contents, shard, error), error));
    const struct tensor *weight = safetensors_find(&set->files->contents, "weight");
    struct table_part *part = calloc(1, sizeof *part);
    if (!part)
        return FAIL_NO_MEMORY(error, "a shard");
    part->rows = shard->table.rows = weight ? weight->rows : 0;
    source->parts = (struct table_parts){part, 1, part->rows, shard->table.spec.dim};
    TRY(file_blame(set->path, packing_check_dim(shard->packing, &shard->table, error), error));
    for (enum column column = shard_columns(shard); column-- > 0;) {
        const char *name = column_name(&shard->table.spec, column);
        struct named_tensor *named = tensor_set_find(set, "", 0, name);
        if (!named)
            return FAIL(error, EMBC_CORRUPT, "%s: it has no tensor \"%s\"", set->path, name);
        TRY(shard_packs(shard, column)
                ? take_packed(source, named, error)
                : part_take(set, part, &shard->table.spec, column, named, error));
    }
    return EMBC_OK;
}

/* Whether a folder's files are an export's. One that was cut short has no header yet. */
static bool has_shards(const struct tensor_set *set, embc_status status) {
    for (size_t i = 0; !set->folder.index && i < set->file_count; i++) {
        const struct tensor_file *file = &set->files[i];
        bool named_so = !fnmatch("*-[0-9][0-9][0-9][0-9][0-9].safetensors", file->path, 0) &&
                        !strstr(basename(file->path), "-of-");
        if (file->loaded ? is_shard(&file->contents) : status == EMBC_CORRUPT && named_so)
            return true;
    }
    return false;
}

embc_status source_open(const char *path, const char *weight, struct row_source *source,
                        embc_error *error) {
    *source = (struct row_source){.keys_rise = true};
    struct tensor_set *set = &source->tensors;
    digest_start(&source->digest);
    embc_status status = tensor_set_open(path, set, error);
    bool is_folder = set->file_count && strcmp(set->files->path, path) != 0;
    if (is_folder && has_shards(set, status))
        return FAIL(error, EMBC_NOT_FOUND,
                    "%s has no " MANIFEST_NAME ": it is an export that never finished", path);
    TRY(status);
    source->is_shard = !is_folder && is_shard(&set->files->contents);
    if (source->is_shard && weight)
        return FAIL(error, EMBC_INVALID,
                    "%s: it is part of an export, so there is no tensor to name", path);
    TRY(source->is_shard ? open_shard(source, error)
                         : parts_choose(set, weight, &source->parts, error));
    source->shard.table.rows = source->parts.rows;
    source->shard.table.spec.dim = source->parts.dim;
    source->bytes = set->bytes;
    return EMBC_OK;
}

void source_close(struct row_source *source) {
    tensor_set_close(&source->tensors);
    free(source->parts.items);
}

embc_status source_find_state(struct row_source *source, const struct table_spec *spec,
                              embc_error *error) {
    source->shard.table.spec = *spec;
    TRY(parts_find_state(&source->tensors, spec, &source->parts, error));
    source->bytes = source->tensors.bytes;
    return EMBC_OK;
}

bool source_has(const struct row_source *source, enum column column) {
    return source->parts.items->columns[column] != NULL;
}

size_t source_row_bytes(const struct row_source *source) {
    size_t bytes = 0;
    for (enum column column = 0; column < COLUMN_COUNT; column++)
        bytes += column_bytes(&source->shard.table.spec, column);
    return bytes;
}

/* ---- Reading ---- */

static embc_status read_packed(struct row_source *source, const struct named_tensor *weight,
                               uint64_t first, size_t count, float *values, embc_error *error) {
    enum packing packing = source->shard.packing;
    uint32_t dim = source->parts.dim;
    size_t bytes = packed_bytes(packing, dim);
    const struct safetensors *file;
    TRY(tensor_set_file(&source->tensors, weight, &file, error));
    uint16_t piece[PIECE_BYTES / sizeof(uint16_t)];
    for (size_t done = 0, more; done < count; done += more) {
        more = min_u64(count - done, sizeof piece / bytes);
        uint64_t offset = weight->tensor->begin + (first + done) * bytes;
        TRY(tensor_blame(weight, file_read(file->file, piece, more * bytes, offset, error), error));
        digest_add(&source->digest, COLUMN_WEIGHT, piece, more * bytes);
        for (size_t i = 0; i < more; i++)
            unpack_row(packing, (char *)piece + i * bytes, dim, values + (done + i) * dim);
    }
    return EMBC_OK;
}

static embc_status check_stamps(const struct row_source *source, const uint64_t *stamps,
                                uint64_t first, size_t count, embc_error *error) {
    for (size_t i = 0; i < count; i++)
        if (stamps[i] > source->shard.table.step)
            return FAIL(error, EMBC_CORRUPT, "stamps[%" PRIu64 "] is beyond the table's step count",
                        first + i);
    return EMBC_OK;
}

static embc_status check_column(struct row_source *source, const struct named_tensor *named,
                                enum column column, uint64_t first, size_t count,
                                const void *values, embc_error *error) {
    const struct table_spec *spec = &source->shard.table.spec;
    const uint64_t *integers = values;
    if (column == COLUMN_STAMPS)
        return check_stamps(source, integers, first, count, error);
    for (size_t i = 0; column == COLUMN_KEYS && i < count; source->last_key = integers[i++])
        source->keys_rise &= first + i == 0 || integers[i] > source->last_key;
    struct columns columns = {0};
    columns.arrays[column] = values;
    struct row_set rows = rows_of(&columns, count);
    embc_status status = rows_check(spec, &rows, first, error);
    if (status && error && strcmp(named->name, column_name(spec, column)) != 0)
        error_set(error, status, "in tensor \"%s\", %s", named->name, error->message);
    return status;
}

/* `first` counts within the part. */
static embc_status read_column(struct row_source *source, const struct table_part *part,
                               enum column column, uint64_t first, size_t count, void *values,
                               embc_error *error) {
    const struct named_tensor *named = part->columns[column];
    if (shard_packs(&source->shard, column)) {
        TRY(read_packed(source, named, first, count, values, error));
    } else {
        TRY(tensor_set_read(&source->tensors, named, first, count, values, error));
        if (source->is_shard)
            digest_add(&source->digest, column, values,
                       count * column_bytes(&source->shard.table.spec, column));
    }
    if (column == COLUMN_WEIGHT && part->scales.grid)
        TRY(scales_apply(&source->tensors, &part->scales, first, count, source->parts.dim, values,
                         error));
    return tensor_blame(named, check_column(source, named, column, first, count, values, error),
                        error);
}

embc_status source_read(struct row_source *source, uint64_t first, size_t count, void *memory,
                        struct row_set *rows, embc_error *error) {
    const struct table_spec *spec = &source->shard.table.spec;
    struct columns columns = {{memory}};
    for (size_t done = 0, more; done < count; done += more) {
        const struct table_part *part = &source->parts.items[source->part];
        while (first + done - source->part_start == part->rows)
            source->part_start += part++->rows, source->part++;
        uint64_t within = first + done - source->part_start;
        more = min_u64(count - done, part->rows - within);
        char *array = memory;
        for (enum column column = 0; column < COLUMN_COUNT; column++) {
            size_t bytes = column_bytes(spec, column);
            if (part->columns[column]) {
                TRY(read_column(source, part, column, within, more, array + done * bytes, error));
                columns.arrays[column] = array;
            }
            array += count * bytes;
        }
    }
    for (size_t i = 0; !source_has(source, COLUMN_KEYS) && i < count; i++)
        ((uint64_t *)memory)[i] = first + i;
    *rows = rows_of(&columns, count);
    return EMBC_OK;
}

embc_status source_verify(struct row_source *source, embc_error *error) {
    if (source->is_shard &&
        digest_finish(&source->digest, &source->shard) != source->shard.checksum)
        return FAIL(error, EMBC_CORRUPT, "%s: its checksum is wrong: it was damaged or edited",
                    source->tensors.path);
    if (source->keys_rise)
        return EMBC_OK;
    return check_no_repeats(&source->tensors, source->parts.items->columns[COLUMN_KEYS], error);
}

/* ---- The report ---- */

static int by_natural_name(const void *left, const void *right) {
    return compare_naturally(*(const char *const *)left, *(const char *const *)right);
}

static char *add_name(embc_tensor_report *report, const char *name, bool used, char *text) {
    const char **list = (const char **)(used ? report->used : report->left_out);
    list[used ? report->used_count++ : report->left_out_count++] = text;
    return stpcpy(text, name) + 1;
}

embc_status source_report(const struct row_source *source, embc_tensor_report **out,
                          embc_error *error) {
    const struct tensor_set *set = &source->tensors;
    const embc_tensor_report earlier = *out ? **out : (embc_tensor_report){0};
    size_t earlier_count = earlier.used_count + earlier.left_out_count;
    size_t count = earlier_count + set->count, used = earlier.used_count;
    size_t bytes = sizeof **out + count * sizeof(char *);
    for (size_t i = 0; i < earlier_count; i++) /* the two lists are adjacent */
        bytes += strlen(earlier.used[i]) + 1;
    for (size_t i = 0; i < set->count; i++) {
        used += set->tensors[i].used;
        bytes += strlen(set->tensors[i].name) + 1;
    }
    embc_tensor_report *report = malloc(bytes);
    if (!report)
        return FAIL_NO_MEMORY(error, "a list of tensors");
    const char **names = (const char **)(report + 1);
    char *text = (char *)(names + count);
    *report = (embc_tensor_report){.used = names, .left_out = names + used};
    for (size_t i = 0; i < earlier_count; i++)
        text = add_name(report, earlier.used[i], i < earlier.used_count, text);
    for (size_t i = 0; i < set->count; i++)
        text = add_name(report, set->tensors[i].name, set->tensors[i].used, text);
    qsort(names, used, sizeof *names, by_natural_name);
    qsort(names + used, count - used, sizeof *names, by_natural_name);
    free(*out);
    *out = report;
    return EMBC_OK;
}
