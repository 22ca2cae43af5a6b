#include "client/files/source.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Takes the column's tensor, if the file has it in the right shape. */
static embc_status find_column(struct row_source *source, enum column column, embc_error *error) {
    const struct table_info *table = &source->shard.table;
    const char *name = column_name(&table->spec, column);
    const struct tensor *tensor = safetensors_find(&source->file, name);
    if (!tensor && source->is_shard)
        return FAIL(error, EMBC_CORRUPT, "it has no tensor \"%s\"", name);
    if (!tensor)
        return EMBC_OK;
    bool integers = column < COLUMN_WEIGHT, scalar = column_is_scalar(&table->spec, column);
    if (!(integers ? tensor_has_integers(tensor) : tensor_has_floats(tensor)))
        return FAIL(error, EMBC_INVALID, "tensor \"%s\" must be of %s, not %s", name,
                    integers ? "I64, U64, I32 or U32" : "F32, F16, BF16 or F64", tensor->dtype);
    if (tensor->rank < 1 || tensor->rank > 2 || tensor->rows != table->rows ||
        tensor->width != (scalar ? 1 : table->spec.dim))
        return FAIL(error, EMBC_INVALID,
                    "tensor \"%s\" must have %" PRIu64 " rows of %u, to go with the weights", name,
                    table->rows, scalar ? 1 : table->spec.dim);
    source->columns[column] = tensor;
    return EMBC_OK;
}

static embc_status open_shard(struct row_source *source, embc_error *error) {
    TRY(shard_decode(&source->file, &source->shard, error));
    const struct tensor *weight = safetensors_find(&source->file, "weight");
    source->shard.table.rows = weight ? weight->rows : 0;
    for (enum column column = shard_columns(&source->shard); column-- > 0;)
        TRY(find_column(source, column, error));
    return EMBC_OK;
}

/* "weight", or else the only matrix. */
static embc_status choose_weight(const struct safetensors *file, const char *name,
                                 const struct tensor **weight, embc_error *error) {
    if ((*weight = safetensors_find(file, name ? name : "weight")))
        return EMBC_OK;
    char listed[400] = "";
    size_t count = 0, length = 0;
    for (size_t i = 0; i < file->tensor_count; i++) {
        const struct tensor *tensor = &file->tensors[i];
        if (tensor->rank != 2 || !tensor_has_floats(tensor))
            continue;
        *weight = tensor;
        if (++count <= 4)
            length += (size_t)snprintf(listed + length, sizeof listed - length, "%s\"%.80s\"",
                                       count > 1 ? ", " : "", tensor->name);
    }
    const char *more = count > 4 ? " and more" : "";
    if (!count)
        return FAIL(error, EMBC_INVALID,
                    "it has no tensor of shape [rows, dim] and of F32, F16, BF16 or F64");
    if (name)
        return FAIL(error, EMBC_NOT_FOUND, "it has no tensor \"%s\", but %s%s", name, listed, more);
    if (count > 1)
        return FAIL(error, EMBC_INVALID, "name the tensor to import: it has %s%s", listed, more);
    return EMBC_OK;
}

/* Keys under another name would silently become 0 to N - 1. */
static embc_status check_no_stray_keys(const struct row_source *source, embc_error *error) {
    for (size_t i = 0; i < source->file.tensor_count; i++) {
        const struct tensor *tensor = &source->file.tensors[i];
        if (tensor_has_integers(tensor) && tensor->rank && tensor->width == 1 &&
            tensor->rows == source->shard.table.rows && strcmp(tensor->name, "stamps") != 0)
            return FAIL(error, EMBC_INVALID,
                        "tensor \"%s\" may hold the keys: call it \"keys\", or else name the "
                        "tensor to import as keys 0 to N - 1",
                        tensor->name);
    }
    return EMBC_OK;
}

static embc_status open_plain(struct row_source *source, const char *name, embc_error *error) {
    const struct tensor *weight;
    TRY(choose_weight(&source->file, name, &weight, error));
    if (weight->rank != 2 || !weight->width || weight->width > EMBC_MAX_DIM)
        return FAIL(error, EMBC_INVALID,
                    "tensor \"%s\" must have the shape [rows, dim], with dim from 1 to %d",
                    weight->name, EMBC_MAX_DIM);
    if (!tensor_has_floats(weight))
        return FAIL(error, EMBC_INVALID, "tensor \"%s\" must be of F32, F16, BF16 or F64, not %s",
                    weight->name, weight->dtype);
    source->columns[COLUMN_WEIGHT] = weight;
    source->shard.table.rows = weight->rows;
    source->shard.table.spec.dim = (uint32_t)weight->width;
    TRY(find_column(source, COLUMN_KEYS, error));
    return source->columns[COLUMN_KEYS] || name ? EMBC_OK : check_no_stray_keys(source, error);
}

embc_status source_open(int file, uint64_t bytes, const char *weight, struct row_source *source,
                        embc_error *error) {
    *source = (struct row_source){.bytes = bytes};
    digest_start(&source->digest);
    TRY(safetensors_open(file, bytes, &source->file, error));
    source->is_shard = is_shard(&source->file);
    if (source->is_shard && weight)
        return FAIL(error, EMBC_INVALID, "it is part of an export, so there is no tensor to name");
    return source->is_shard ? open_shard(source, error) : open_plain(source, weight, error);
}

void source_close(struct row_source *source) {
    safetensors_close(&source->file);
}

embc_status source_find_state(struct row_source *source, const struct table_spec *spec,
                              embc_error *error) {
    source->shard.table.spec = *spec;
    if (strcmp(source->columns[COLUMN_WEIGHT]->name, "weight") != 0)
        return EMBC_OK;
    for (enum column column = COLUMN_STATES; column < COLUMN_COUNT; column++)
        if (column_name(spec, column))
            TRY(find_column(source, column, error));
    return EMBC_OK;
}

size_t source_row_bytes(const struct row_source *source) {
    size_t bytes = 0;
    for (enum column column = 0; column < COLUMN_COUNT; column++)
        bytes += column_bytes(&source->shard.table.spec, column);
    return bytes;
}

static embc_status check_stamps(const struct row_source *source, const struct row_set *rows,
                                uint64_t first, embc_error *error) {
    for (size_t i = 0; rows->stamps && i < rows->count; i++)
        if (rows->stamps[i] > source->shard.table.step)
            return FAIL(error, EMBC_CORRUPT, "stamps[%" PRIu64 "] is beyond the table's step count",
                        first + i);
    return EMBC_OK;
}

embc_status source_read(struct row_source *source, uint64_t first, size_t count, void *memory,
                        struct row_set *rows, embc_error *error) {
    const struct table_spec *spec = &source->shard.table.spec;
    struct columns columns = {{memory}};
    char *place = memory;
    for (enum column column = 0; column < COLUMN_COUNT; column++) {
        size_t bytes = count * column_bytes(spec, column);
        if (source->columns[column]) {
            TRY(tensor_read(&source->file, source->columns[column], first, count, place, error));
            if (source->is_shard)
                digest_add(&source->digest, column, place, bytes);
            columns.arrays[column] = place;
        }
        place += bytes;
    }
    for (size_t i = 0; !source->columns[COLUMN_KEYS] && i < count; i++)
        ((uint64_t *)memory)[i] = first + i;
    *rows = rows_of(&columns, count);
    TRY(check_stamps(source, rows, first, error));
    return rows_check(spec, rows, first, error);
}

embc_status source_verify(const struct row_source *source, embc_error *error) {
    if (source->is_shard &&
        digest_finish(&source->digest, &source->shard) != source->shard.checksum)
        return FAIL(error, EMBC_CORRUPT, "its checksum is wrong: it was damaged or edited");
    return EMBC_OK;
}
