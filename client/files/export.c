/* embc_export(): a scan, written as shards and then a manifest. */
#include "client/files/export_link.h"
#include "client/files/file.h"
#include "client/files/key_file.h"
#include "client/files/progress.h"
#include "client/files/writer.h"
#include "protocol/base/util.h"
#include "protocol/options.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEFAULT_SHARD_BYTES GIB

struct export {
    const char *folder;
    const embc_export_options *options;
    const char *dtype;
    struct export_link linking;
    enum packing packing;
    embc_scan *scan;
    const char *table;         /* the name of the one in hand */
    struct absent_key *absent; /* [MOST_FILE_KEYS], of that table, for its next key file */
    size_t absent_count;
    struct row_set rows; /* from the scan; none at a table's end */
    size_t rows_taken;
    struct manifest manifest; /* of the shards that are finished */
    struct watch watch;
    embc_transfer transfer;
    bool made_folder;
};

static embc_status check_empty(const char *path, embc_error *error) {
    DIR *folder = opendir(path);
    if (!folder && errno == ENOTDIR)
        return FAIL(error, EMBC_CONFLICT, "%s is a file, and an export needs a folder", path);
    if (!folder)
        return file_blame(path, file_failure("open", error), error);
    const struct dirent *entry = readdir(folder);
    while (entry && (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0 ||
                     strcmp(entry->d_name, "lost+found") == 0))
        entry = readdir(folder);
    bool empty = !entry;
    closedir(folder);
    if (!empty)
        return FAIL(error, EMBC_CONFLICT, "%s is not empty, and an export overwrites nothing",
                    path);
    return EMBC_OK;
}

/* The number makes it unique; what is left of the table's name is for people. */
static void name_file(struct manifest_entry *entry, const char *kind, size_t number) {
    static const char plain[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
    char stem[49] = "";
    for (size_t i = 0; i < sizeof stem - 1 && entry->table[i]; i++)
        stem[i] = strchr(plain, entry->table[i]) ? entry->table[i] : '_';
    snprintf(entry->file, sizeof entry->file, "%s%s-%05zu.safetensors", *stem ? stem : "_", kind,
             number);
}

static embc_status write_key_file(struct export *export, embc_error *error) {
    struct manifest *manifest = &export->manifest;
    struct manifest_entry entry = {.table = export->table, .rows = export->absent_count};
    if (!entry.rows)
        return EMBC_OK;
    name_file(&entry, ".keys", manifest->key_file_count);
    export->absent_count = 0;
    export->transfer.bytes += key_file_bytes(entry.rows);
    TRY(manifest_add_key_file(manifest, &entry, error));
    embc_status status = key_file_write(
        export->folder, &manifest->key_files[manifest->key_file_count - 1], export->absent, error);
    manifest->key_file_count -= status != EMBC_OK;
    return status;
}

static embc_status take_absent(struct export *export, embc_error *error) {
    for (size_t i = 0; i < export->rows.absent_count; i++) {
        if (!export->absent && !(export->absent = malloc(MOST_FILE_KEYS * sizeof *export->absent)))
            return FAIL_NO_MEMORY(error, "keys");
        export->absent[export->absent_count++] = export->rows.absent[i];
        if (export->absent_count == MOST_FILE_KEYS)
            TRY(write_key_file(export, error));
    }
    return EMBC_OK;
}

static embc_status next_rows(struct export *export, embc_error *error) {
    export->rows_taken = 0;
    do {
        TRY(scan_next(export->scan, &export->rows, error));
        TRY(take_absent(export, error));
    } while (!export->rows.count && export->rows.absent_count);
    return EMBC_OK;
}

static embc_status fill_shard(struct export *export, struct writer *writer, const char *path,
                              embc_error *error) {
    while (export->rows.count && writer->shard.table.rows < writer->capacity) {
        size_t count = min_u64(export->rows.count - export->rows_taken,
                               writer->capacity - writer->shard.table.rows);
        TRY(file_blame(path, writer_append(writer, &export->rows, export->rows_taken, count, error),
                       error));
        TRY(watch_advance(&export->watch, count, error));
        if ((export->rows_taken += count) == export->rows.count)
            TRY(next_rows(export, error));
    }
    return file_blame(path, writer_finish(writer, error), error);
}

/* `table` outlasts the manifest, which the copy of it in `shard` does not. */
static embc_status write_shard(struct export *export, const char *table, const struct shard *shard,
                               uint64_t capacity, embc_error *error) {
    struct manifest *manifest = &export->manifest;
    struct manifest_entry entry = {.table = table};
    name_file(&entry, "", manifest->count);
    char path[PATH_MAX];
    TRY(file_path(path, export->folder, entry.file, error));
    struct writer writer;
    TRY(file_blame(path, writer_open(&writer, path, shard, capacity, error), error));
    embc_status status = fill_shard(export, &writer, path, error);
    writer_close(&writer);
    entry.rows = writer.shard.table.rows;
    entry.checksum = writer.shard.checksum;
    if (!status)
        status = manifest_add(manifest, &entry, error);
    if (status)
        unlink(path);
    export->transfer.rows += entry.rows;
    export->transfer.bytes += shard_offset(shard, shard_columns(shard), entry.rows);
    return status;
}

/* Even a table without rows gets a shard, which declares it. */
static embc_status export_table(struct export *export, const struct table_info *table,
                                struct link_table *linked, embc_error *error) {
    const embc_export_options *options = export->options;
    struct shard shard = {.table = *table,
                          .step_count = export->manifest.step_count,
                          .since_step = options->since_step,
                          .state = !options->weights_only,
                          .delta = export->manifest.link.is_delta,
                          .packing = export->packing};
    uint64_t row_bytes = shard_offset(&shard, shard_columns(&shard), 1) - SHARD_HEADER_BYTES;
    uint64_t shard_bytes = options->shard_bytes ? options->shard_bytes : DEFAULT_SHARD_BYTES;
    uint64_t most = max_u64(1, min_u64(shard_bytes, 1024 * GIB) / row_bytes);
    uint64_t rows_before = export->transfer.rows;
    export->watch.progress.table = table->name;
    export->table = table->name;
    struct entries_request wanted = export_link_entries(&export->linking, linked);
    TRY(scan_entries(export->scan, table->name, shard_columns(&shard), &wanted, error));
    TRY(next_rows(export, error));
    if ((linked->has_key = export->rows.count))
        linked->key = export->rows.keys[0];
    do {
        uint64_t done = export->transfer.rows - rows_before;
        uint64_t capacity = done < table->rows ? min_u64(most, table->rows - done) : most;
        TRY(write_shard(export, table->name, &shard, capacity, error));
    } while (export->rows.count);
    TRY(write_key_file(export, error));
    export->transfer.tables++;
    uint64_t done = export->transfer.rows - rows_before;
    return watch_advance(&export->watch, table->rows - min_u64(done, table->rows), error);
}

static embc_status check_choice(const embc_export_options *options, const struct table_info *tables,
                                size_t count, embc_error *error) {
    for (size_t i = 0; options->tables && i < options->table_count; i++) {
        size_t j = 0;
        while (j < count && strcmp(tables[j].name, options->tables[i]) != 0)
            j++;
        if (j == count)
            return FAIL(error, EMBC_NOT_FOUND, "there is no table \"%s\" to export",
                        options->tables[i]);
    }
    return EMBC_OK;
}

static embc_status run(struct export *export, embc_error *error) {
    const embc_export_options *options = export->options;
    struct manifest *manifest = &export->manifest;
    TRY(packing_choose(export->dtype, !options->weights_only, &export->packing, error));
    TRY(export_link_read_parent(&export->linking, error));
    TRY(file_make_folder(export->folder, &export->made_folder, error));
    TRY(check_empty(export->folder, error));
    TRY(embc_scan_open(export->watch.client, options->snapshot, &export->scan, error));
    size_t count;
    const struct table_info *tables = scan_tables(export->scan, &count);
    TRY(check_choice(options, tables, count, error));
    manifest->step_count = embc_scan_step_count(export->scan);
    for (size_t i = 0; i < count; i++) {
        if (!export_takes_table(options, tables[i].name))
            continue;
        TRY(packing_check_dim(export->packing, &tables[i], error));
        export->watch.progress.total_rows += tables[i].rows;
    }
    TRY(export_link_make(&export->linking, export->scan, &manifest->link, error));
    for (size_t i = 0, chosen = 0; i < count; i++)
        if (export_takes_table(options, tables[i].name))
            TRY(export_table(export, &tables[i], &manifest->link.tables[chosen++], error));
    manifest->whole = manifest->link.all_tables && !manifest->link.is_delta &&
                      !options->since_step && !options->weights_only &&
                      export->packing == PACKING_FP32;
    if (options->snapshot)
        snprintf(manifest->snapshot, sizeof manifest->snapshot, "%s", options->snapshot);
    manifest_summarize(manifest, &export->transfer);
    return manifest_write(export->folder, manifest, error);
}

static void remove_all(const struct export *export) {
    char path[PATH_MAX];
    for (size_t i = 0; i < export->manifest.count; i++)
        if (!file_path(path, export->folder, export->manifest.entries[i].file, NULL))
            unlink(path);
    for (size_t i = 0; i < export->manifest.key_file_count; i++)
        if (!file_path(path, export->folder, export->manifest.key_files[i].file, NULL))
            unlink(path);
    if (export->made_folder)
        rmdir(export->folder);
}

static const struct option_set export_options = {
    "an export",
    {OPTION_RULE(struct export, dtype, FIELD_TEXT),
     {"after", FIELD_TEXT, offsetof(struct export, linking.after)},
     {"after_snapshot", FIELD_TEXT, offsetof(struct export, linking.after_snapshot)},
     {"or_all", FIELD_FLAG, offsetof(struct export, linking.or_all)}}};

embc_status embc_export(embc_client *client, const char *folder, const embc_export_options *options,
                        embc_transfer *transfer, embc_error *error) {
    return embc_export_with(client, folder, options, NULL, 0, transfer, error);
}

embc_status embc_export_with(embc_client *client, const char *folder,
                             const embc_export_options *options, const embc_option *named,
                             size_t named_count, embc_transfer *transfer, embc_error *error) {
    if (!folder || !*folder)
        return FAIL(error, EMBC_INVALID, "an export needs a folder");
    static const embc_export_options defaults;
    options = options ? options : &defaults;
    struct export export = {
        .folder = folder,
        .options = options,
        .linking = {.client = client, .options = options},
        .watch = {client, options->progress, options->context, {.phase = EMBC_EXPORTING}}};
    TRY(options_apply(&export_options, named, named_count, &export, error));
    embc_status status = run(&export, error);
    if (status)
        remove_all(&export);
    else if (transfer)
        *transfer = export.transfer;
    embc_scan_close(export.scan);
    manifest_free(&export.manifest);
    export_link_free(&export.linking);
    free(export.absent);
    return status;
}
