#include "client/files/manifest.h"

#include "client/files/file.h"
#include "client/files/json.h"
#include "client/files/shard.h"
#include "client/lib/client.h"
#include "protocol/base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

embc_status manifest_add(struct manifest *manifest, const struct manifest_entry *entry,
                         embc_error *error) {
    size_t count = manifest->count;
    if ((count & (count - 1)) == 0) { /* the capacity doubles at each power of two */
        void *entries = reallocarray(manifest->entries, 2 * count + 1, sizeof *entry);
        if (!entries)
            return FAIL_NO_MEMORY(error, "a manifest");
        manifest->entries = entries;
    }
    manifest->entries[manifest->count++] = *entry;
    return EMBC_OK;
}

static embc_status parse_entry(struct parser *parser, struct manifest *manifest,
                               embc_error *error) {
    struct manifest_entry entry = {0};
    const char *file = "", *checksum = "";
    for (parser_enter(parser, '{'); parser_more(parser, '}');) {
        const char *key = parser_key(parser);
        if (strcmp(key, "file") == 0)
            file = parser_string(parser);
        else if (strcmp(key, "table") == 0)
            entry.table = parser_string(parser);
        else if (strcmp(key, "rows") == 0)
            entry.rows = parser_count(parser);
        else if (strcmp(key, "checksum") == 0)
            checksum = parser_string(parser);
        else
            parser_skip(parser);
    }
    if (parser->expected)
        return parser_finish(parser, error);
    char *end;
    entry.checksum = strtoull(checksum, &end, 16);
    if (!*file || strchr(file, '/') || strlen(file) >= sizeof entry.file || !entry.table ||
        !*checksum || *end)
        return FAIL(error, EMBC_CORRUPT,
                    "shard %zu needs a table, a checksum, and a file in the same folder",
                    manifest->count);
    memcpy(entry.file, file, strlen(file) + 1);
    return manifest_add(manifest, &entry, error);
}

embc_status manifest_parse(char *text, size_t size, struct manifest *manifest, embc_error *error) {
    manifest->text = text;
    struct parser parser = parser_open(text, size);
    uint64_t format = 0, shard_count = UINT64_MAX;
    for (parser_enter(&parser, '{'); parser_more(&parser, '}');) {
        const char *key = parser_key(&parser);
        if (strcmp(key, "embcache_format") == 0) {
            if ((format = parser_count(&parser)) > EXPORT_FORMAT)
                return FAIL(error, EMBC_VERSION,
                            "it is of export format %" PRIu64 ", and this release reads %d", format,
                            EXPORT_FORMAT);
        } else if (strcmp(key, "step_count") == 0) {
            manifest->step_count = parser_count(&parser);
        } else if (strcmp(key, "whole") == 0) {
            manifest->whole = parser_boolean(&parser);
        } else if (strcmp(key, "snapshot") == 0) {
            const char *name = parser_null(&parser) ? "" : parser_string(&parser);
            if (*name)
                TRY(name_copy("snapshot", name, manifest->snapshot, error));
        } else if (strcmp(key, "shard_count") == 0) {
            shard_count = parser_count(&parser);
        } else if (strcmp(key, "shards") == 0) {
            for (parser_enter(&parser, '['); parser_more(&parser, ']');)
                TRY(parse_entry(&parser, manifest, error));
        } else {
            parser_skip(&parser);
        }
    }
    TRY(parser_finish(&parser, error));
    if (!format)
        return FAIL(error, EMBC_INVALID, "it is not the manifest of an embcache export");
    if (shard_count != manifest->count)
        return FAIL(error, EMBC_CORRUPT, "it lists %zu shards, which is not its shard_count",
                    manifest->count);
    return EMBC_OK;
}

embc_status manifest_read(const char *folder, struct manifest *manifest, embc_error *error) {
    char path[PATH_MAX], *text;
    size_t size;
    TRY(file_path(path, folder, MANIFEST_NAME, error));
    embc_status status = file_read_text(path, &text, &size, error);
    if (status == EMBC_NOT_FOUND)
        return FAIL(error, EMBC_NOT_FOUND,
                    "%s has no " MANIFEST_NAME ": it is not an export, or one that never finished",
                    folder);
    TRY(status);
    return file_blame(path, manifest_parse(text, size, manifest, error), error);
}

static void print(FILE *out, const struct manifest *manifest) {
    fprintf(out, "{\n  \"embcache_format\": %d,\n  \"step_count\": %" PRIu64 ",\n  \"snapshot\": ",
            EXPORT_FORMAT, manifest->step_count);
    if (manifest->snapshot[0])
        print_json_string(out, manifest->snapshot);
    else
        fputs("null", out);
    fprintf(out, ",\n  \"whole\": %s,\n  \"shard_count\": %zu,\n  \"shards\": [",
            manifest->whole ? "true" : "false", manifest->count);
    for (size_t i = 0; i < manifest->count; i++) {
        const struct manifest_entry *entry = &manifest->entries[i];
        fprintf(out, "%s\n    {\"file\": \"%s\", \"table\": ", i ? "," : "", entry->file);
        print_json_string(out, entry->table);
        fprintf(out, ", \"rows\": %" PRIu64 ", \"checksum\": \"%016" PRIx64 "\"}", entry->rows,
                entry->checksum);
    }
    fputs("\n  ]\n}\n", out);
}

/* The shards' names are made durable before the manifest has its own. */
static embc_status publish(const char *folder, const char *draft, const char *path,
                           embc_error *error) {
    TRY(file_sync_path(draft, error));
    TRY(file_sync_path(folder, error));
    if (rename(draft, path))
        return file_blame(draft, file_failure("rename", error), error);
    embc_status status = file_sync_path(folder, error);
    if (status)
        unlink(path);
    return status;
}

embc_status manifest_write(const char *folder, const struct manifest *manifest, embc_error *error) {
    char draft[PATH_MAX], path[PATH_MAX];
    TRY(file_path(draft, folder, MANIFEST_NAME ".partial", error));
    TRY(file_path(path, folder, MANIFEST_NAME, error));
    FILE *out = fopen(draft, "wxe");
    if (!out)
        return file_blame(draft, file_failure("create", error), error);
    print(out, manifest);
    bool failed = ferror(out);
    embc_status status = fclose(out) || failed
                             ? file_blame(draft, file_failure("write", error), error)
                             : publish(folder, draft, path, error);
    if (status)
        unlink(draft);
    return status;
}

void manifest_summarize(const struct manifest *manifest, embc_transfer *transfer) {
    transfer->step_count = manifest->step_count;
    transfer->whole = manifest->whole;
    memcpy(transfer->snapshot, manifest->snapshot, sizeof transfer->snapshot);
}

void manifest_free(struct manifest *manifest) {
    free(manifest->entries);
    free(manifest->text);
}
