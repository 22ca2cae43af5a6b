/* embc_import(). It goes over the files twice, in the same way: first only to check them, against
 * each other and against the model, and then to write their rows. */
#include "client/files/file.h"
#include "client/files/manifest.h"
#include "client/files/progress.h"
#include "client/files/source.h"
#include "client/lib/client.h"
#include "client/lib/public_structs.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"
#include "protocol/options.h"
#include "protocol/validate.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHUNK_BYTES (4 * MIB)

struct import {
    const char *path;
    const embc_import_options *options;
    embc_client *client; /* NULL: the files alone are checked */
    bool is_folder;
    struct manifest manifest;
    struct table_info *tables; /* the model's, and those that the import will declare */
    size_t table_count;
    char last_table[EMBC_MAX_TABLE_NAME + 1];
    void *chunk;
    size_t chunk_bytes;
    bool *kept; /* for each row of a chunk */
    bool raises_step_count;
    struct watch watch;
    embc_transfer transfer;
    void *tensors; /* where the caller wants the report */
    embc_tensor_report *report;
};

/* One file on its way into one table. */
struct delivery {
    struct row_source source;
    const char *name;
    struct table_spec spec;
    bool exact; /* state, stamps and step counts come along */
    embc_table *table;
};

static bool is_writing(const struct import *import) {
    return import->watch.progress.phase == EMBC_IMPORTING;
}

static const struct table_info *find_table(const struct import *import, const char *name) {
    for (size_t i = import->table_count; i-- > 0;)
        if (strcmp(import->tables[i].name, name) == 0)
            return &import->tables[i];
    return NULL;
}

static embc_status plan_table(struct import *import, const struct delivery *delivery,
                              embc_error *error) {
    TRY(validate_table(delivery->name, &delivery->spec, error));
    if (import->table_count == MAX_TABLES)
        return FAIL(error, EMBC_LIMIT, "a model has %d tables at most", MAX_TABLES);
    struct table_info *tables =
        reallocarray(import->tables, import->table_count + 1, sizeof *tables);
    if (!tables)
        return FAIL_NO_MEMORY(error, "a table");
    import->tables = tables;
    struct table_info *table = &tables[import->table_count++];
    *table = (struct table_info){.spec = delivery->spec};
    snprintf(table->name, sizeof table->name, "%s", delivery->name);
    return EMBC_OK;
}

/* Weights alone fit any table of their dim; state fits only a table declared as its own was. */
static embc_status choose_spec(struct import *import, struct delivery *delivery,
                               embc_error *error) {
    const struct table_spec *own = &delivery->source.shard.table.spec;
    const struct table_info *known = find_table(import, delivery->name);
    if (known) {
        delivery->spec = known->spec;
        if (delivery->exact)
            return validate_same_table(delivery->name, &known->spec, own, error);
        if (known->spec.dim != own->dim)
            return FAIL(error, EMBC_CONFLICT, "its rows have dim %u, but table \"%s\" has dim %u",
                        own->dim, delivery->name, known->spec.dim);
        return EMBC_OK;
    }
    bool given = import->options->spec && !delivery->exact;
    if (!given && !delivery->source.is_shard && import->client)
        return FAIL(error, EMBC_NOT_FOUND,
                    "the model has no table \"%s\": declare it first, or give its optimizer",
                    delivery->name);
    delivery->spec = given ? table_spec_of(import->options->spec) : *own;
    delivery->spec.dim = own->dim;
    return plan_table(import, delivery, error);
}

static embc_status check_listed(const struct import *import, const struct row_source *source,
                                const struct manifest_entry *entry, embc_error *error) {
    const struct shard *shard = &source->shard;
    if (!source->is_shard || shard->checksum != entry->checksum ||
        shard->table.rows != entry->rows || strcmp(shard->table.name, entry->table) != 0 ||
        shard->step_count != import->manifest.step_count ||
        (import->manifest.whole && (!shard->state || shard->since_step || shard->packing)))
        return FAIL(error, EMBC_CORRUPT, "it is not the shard that " MANIFEST_NAME " describes");
    return EMBC_OK;
}

static embc_status address(struct import *import, struct delivery *delivery,
                           const struct manifest_entry *entry, embc_error *error) {
    const embc_import_options *options = import->options;
    struct row_source *source = &delivery->source;
    if (entry)
        TRY(check_listed(import, source, entry, error));
    if (!source->is_shard && !options->table && import->client)
        return FAIL(error, EMBC_INVALID,
                    "it is not from an export, so name the table for its rows");
    delivery->name = options->table ? options->table : source->shard.table.name;
    if (source->is_shard && strcmp(delivery->name, source->shard.table.name) != 0)
        return FAIL(error, EMBC_NOT_FOUND, "it has rows of table \"%s\", not of \"%s\"",
                    source->shard.table.name, delivery->name);
    delivery->exact = source->is_shard && source->shard.state && !options->weights_only;
    if (delivery->exact && options->spec)
        return FAIL(error, EMBC_INVALID,
                    "it has its own optimizer; to change that, import the weights alone");
    return choose_spec(import, delivery, error);
}

/* Moves the rows that the caller keeps to the front of the chunk's arrays. */
static embc_status sift(struct import *import, const struct delivery *delivery,
                        struct row_set *rows, embc_error *error) {
    memset(import->kept, true, rows->count);
    embc_choice choice = {delivery->name, rows->keys, import->kept, rows->count};
    if (import->options->choose(&choice, import->options->context))
        return watch_stop(&import->watch, error);
    struct columns columns = columns_of(rows);
    for (enum column column = 0; column < COLUMN_COUNT; column++) {
        char *array = (char *)columns.arrays[column];
        size_t bytes = column_bytes(&delivery->spec, column), kept = 0;
        for (size_t i = 0; array && i < choice.count; i++)
            if (import->kept[i])
                memmove(array + kept++ * bytes, array + i * bytes, bytes);
        if (array)
            rows->count = kept;
    }
    return EMBC_OK;
}

static embc_status write_rows(struct import *import, const struct delivery *delivery,
                              struct row_set *rows, embc_error *error) {
    if (delivery->source.is_shard && !delivery->exact)
        *rows = (struct row_set){.count = rows->count, .keys = rows->keys, .weight = rows->weight};
    if (import->options->choose)
        TRY(sift(import, delivery, rows, error));
    return rows->count ? rows_move(delivery->table, MESSAGE_WRITE, rows, error) : EMBC_OK;
}

static embc_status deliver(struct import *import, struct delivery *delivery, embc_error *error) {
    struct row_source *source = &delivery->source;
    const struct table_info *from = &source->shard.table;
    if (is_writing(import)) {
        TRY(table_declare(import->client, delivery->name, &delivery->spec, &delivery->table,
                          error));
        if (delivery->exact) /* first, as no stamp may be above it */
            TRY(embc_advance(import->client, delivery->table, from->step, error));
    }
    import->watch.progress.table = delivery->name;
    if (!import->is_folder)
        import->watch.progress.total_rows = from->rows;
    size_t most = import->chunk_bytes / source_row_bytes(source);
    for (uint64_t first = 0; first < from->rows; first += most) {
        struct row_set rows;
        size_t count = min_u64(most, from->rows - first);
        TRY(source_read(source, first, count, import->chunk, &rows, error));
        if (is_writing(import))
            TRY(write_rows(import, delivery, &rows, error));
        import->transfer.rows += rows.count;
        TRY(watch_advance(&import->watch, count, error));
    }
    TRY(source_verify(source, error));
    return import->tensors && !source->is_shard ? source_report(source, &import->report, error)
                                                : EMBC_OK;
}

static void count_delivery(struct import *import, const struct delivery *delivery) {
    embc_transfer *transfer = &import->transfer;
    transfer->tables += !transfer->tables || strcmp(import->last_table, delivery->name) != 0;
    snprintf(import->last_table, sizeof import->last_table, "%s", delivery->name);
    transfer->bytes += delivery->source.bytes;
    transfer->step_count = delivery->source.shard.step_count;
    import->raises_step_count |= delivery->exact;
}

static embc_status import_file(struct import *import, const char *path,
                               const struct manifest_entry *entry, embc_error *error) {
    struct delivery delivery = {0};
    embc_status status = source_open(path, import->options->tensor, &delivery.source, error);
    if (!status)
        status = file_blame(path, address(import, &delivery, entry, error), error);
    if (!status && !delivery.source.is_shard && !import->options->weights_only)
        status = source_find_state(&delivery.source, &delivery.spec, error);
    if (!status && !(status = deliver(import, &delivery, error)))
        count_delivery(import, &delivery);
    source_close(&delivery.source);
    return status;
}

static bool is_wanted(const struct import *import, const struct manifest_entry *entry) {
    return !import->options->table || strcmp(entry->table, import->options->table) == 0;
}

static embc_status pass(struct import *import, embc_phase phase, embc_error *error) {
    const struct manifest *manifest = &import->manifest;
    import->watch.progress = (embc_progress){.phase = phase};
    import->transfer = (embc_transfer){0};
    if (!import->is_folder)
        return import_file(import, import->path, NULL, error);
    for (size_t i = 0; i < manifest->count; i++)
        if (is_wanted(import, &manifest->entries[i]))
            import->watch.progress.total_rows += manifest->entries[i].rows;
    for (size_t i = 0; i < manifest->count; i++) {
        char path[PATH_MAX];
        TRY(file_path(path, import->path, manifest->entries[i].file, error));
        if (is_wanted(import, &manifest->entries[i]))
            TRY(import_file(import, path, &manifest->entries[i], error));
    }
    if (import->options->table && !import->transfer.tables)
        return FAIL(error, EMBC_NOT_FOUND, "%s has no table \"%s\"", import->path,
                    import->options->table);
    manifest_summarize(manifest, &import->transfer);
    import->raises_step_count |= manifest->whole && !import->options->weights_only;
    return EMBC_OK;
}

static embc_status allocate_chunk(struct import *import, embc_error *error) {
    /* One row at least, of the widest kind. */
    size_t least = 2 * sizeof(uint64_t) + (1 + MAX_STATES) * EMBC_MAX_DIM * sizeof(float);
    import->chunk_bytes =
        import->client ? max_u64(least, buffers_chunk_rows(import->client, 1)) : CHUNK_BYTES;
    if (import->client)
        TRY(embc_alloc(import->client, import->chunk_bytes, &import->chunk, error));
    else
        import->chunk = malloc(import->chunk_bytes);
    import->kept = malloc(import->chunk_bytes / sizeof(uint64_t));
    return import->chunk && import->kept ? EMBC_OK : FAIL_NO_MEMORY(error, "rows");
}

static embc_status run(struct import *import, embc_error *error) {
    if (!import->path)
        return FAIL(error, EMBC_INVALID, "an import needs a path");
    if ((import->is_folder = source_is_export(import->path)))
        TRY(manifest_read(import->path, &import->manifest, error));
    else if (strcmp(basename(import->path), MANIFEST_NAME) == 0)
        return FAIL(error, EMBC_INVALID, "%s: name its folder instead", import->path);
    if (import->client)
        TRY(tables_describe(import->client, NULL, &import->tables, &import->table_count, error));
    TRY(allocate_chunk(import, error));
    TRY(pass(import, EMBC_CHECKING, error));
    if (!import->client)
        return EMBC_OK;
    TRY(pass(import, EMBC_IMPORTING, error));
    if (import->raises_step_count && !import->options->table)
        TRY(embc_advance(import->client, NULL, import->transfer.step_count, error));
    return EMBC_OK;
}

static const struct option_set import_options = {
    "an import", {OPTION_RULE(struct import, tensors, FIELD_POINTER)}};

static embc_status import_or_check(embc_client *client, const char *path,
                                   const embc_import_options *options, const embc_option *named,
                                   size_t named_count, embc_transfer *transfer, embc_error *error) {
    static const embc_import_options defaults;
    options = options ? options : &defaults;
    struct import import = {
        .path = path,
        .options = options,
        .client = client,
        .watch = {.client = client, .callback = options->progress, .context = options->context}};
    TRY(options_apply(&import_options, named, named_count, &import, error));
    embc_status status = run(&import, error);
    if (!status && import.tensors)
        *(embc_tensor_report **)import.tensors = import.report;
    else
        free(import.report);
    if (!status && transfer)
        *transfer = import.transfer;
    if (client)
        embc_free(client, import.chunk);
    else
        free(import.chunk);
    free(import.kept);
    free(import.tables);
    manifest_free(&import.manifest);
    return status;
}

embc_status embc_import(embc_client *client, const char *path, const embc_import_options *options,
                        embc_transfer *transfer, embc_error *error) {
    return embc_import_with(client, path, options, NULL, 0, transfer, error);
}

embc_status embc_import_with(embc_client *client, const char *path,
                             const embc_import_options *options, const embc_option *named,
                             size_t named_count, embc_transfer *transfer, embc_error *error) {
    if (!client)
        return FAIL(error, EMBC_INVALID, "the client is NULL");
    return import_or_check(client, path, options, named, named_count, transfer, error);
}

embc_status embc_check_files(const char *path, const embc_import_options *options,
                             embc_transfer *transfer, embc_error *error) {
    return import_or_check(NULL, path, options, NULL, 0, transfer, error);
}
