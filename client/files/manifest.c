#include "client/files/manifest.h"

#include "client/files/file.h"
#include "client/files/json.h"
#include "client/files/lists.h"
#include "client/files/shard.h"
#include "client/lib/client.h"
#include "protocol/base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static embc_status add_entry(struct manifest_entry **entries, size_t *count,
                             const struct manifest_entry *entry, embc_error *error) {
    if (!list_grow(entries, *count, sizeof *entry))
        return FAIL_NO_MEMORY(error, "a manifest");
    (*entries)[(*count)++] = *entry;
    return EMBC_OK;
}

embc_status manifest_add(struct manifest *manifest, const struct manifest_entry *entry,
                         embc_error *error) {
    return add_entry(&manifest->entries, &manifest->count, entry, error);
}

embc_status manifest_add_key_file(struct manifest *manifest, const struct manifest_entry *entry,
                                  embc_error *error) {
    return add_entry(&manifest->key_files, &manifest->key_file_count, entry, error);
}

static void print_entries(FILE *out, const char *key, const struct manifest_entry *entries,
                          size_t count) {
    fprintf(out, "  \"%s\": [", key);
    for (const struct manifest_entry *entry = entries; count--; entry++) {
        fputs(entry == entries ? "\n    {\"file\": " : ",\n    {\"file\": ", out);
        print_json_string(out, entry->file);
        fputs(", \"table\": ", out);
        print_json_string(out, entry->table);
        fprintf(out, ", \"rows\": %" PRIu64 ", \"checksum\": \"%016" PRIx64 "\"}", entry->rows,
                entry->checksum);
    }
    fputs("\n  ]", out);
}

/* It covers what no shard repeats. It is of the values as we print them, so it still matches after
 * another program has saved the manifest again. */
static embc_status checksum_of(const struct manifest *manifest, uint64_t *checksum,
                               embc_error *error) {
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return FAIL_NO_MEMORY(error, "a manifest");
    link_print(out, &manifest->link);
    print_entries(out, "", manifest->key_files, manifest->key_file_count);
    if (manifest->link.is_delta)
        print_entries(out, "", manifest->entries, manifest->count);
    bool failed = ferror(out);
    failed |= fclose(out) != 0;
    if (!failed)
        *checksum =
            XXH3_64bits_withSeed(text, size, manifest->link.is_delta * manifest->step_count);
    free(text);
    return failed ? FAIL_NO_MEMORY(error, "a manifest") : EMBC_OK;
}

/* The first release would take a delta for an export of all, and would miss the key files. */
static unsigned format_of(const struct manifest *manifest) {
    return manifest->link.is_delta || manifest->key_file_count ? 2 : EXPORT_FORMAT;
}

/* ---- Reading ---- */

static embc_status parse_entry(struct parser *parser, struct manifest_entry **entries,
                               size_t *count, embc_error *error) {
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
                    "shard %zu needs a table, a checksum, and a file in the same folder", *count);
    memcpy(entry.file, file, strlen(file) + 1);
    return add_entry(entries, count, &entry, error);
}

static embc_status check_link(const struct manifest *manifest, uint64_t format,
                              const uint64_t *stated, embc_error *error) {
    const struct link *link = &manifest->link;
    uint64_t checksum = 0;
    if (format != format_of(manifest))
        return FAIL(error, EMBC_CORRUPT,
                    "it says that it is of export format %" PRIu64 ", and its contents are of %u",
                    format, format_of(manifest));
    if (!stated && format == EXPORT_FORMAT && !link->source)
        return EMBC_OK;
    TRY(checksum_of(manifest, &checksum, error));
    if (!stated || *stated != checksum || !link->source)
        return FAIL(error, EMBC_CORRUPT,
                    "it is damaged: its history does not match its link_checksum");
    return EMBC_OK;
}

embc_status manifest_parse(char *text, size_t size, struct manifest *manifest, embc_error *error) {
    manifest->text = text;
    struct parser parser = parser_open(text, size);
    uint64_t format = 0, shard_count = UINT64_MAX, checksum = 0;
    bool has_checksum = false;
    for (parser_enter(&parser, '{'); parser_more(&parser, '}');) {
        const char *key = parser_key(&parser);
        if (strcmp(key, "embcache_format") == 0) {
            if ((format = parser_count(&parser)) > NEWEST_EXPORT_FORMAT)
                return FAIL(error, EMBC_VERSION,
                            "it is of export format %" PRIu64 ", and this release reads 1 to %d",
                            format, NEWEST_EXPORT_FORMAT);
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
                TRY(parse_entry(&parser, &manifest->entries, &manifest->count, error));
        } else if (strcmp(key, "key_files") == 0) {
            for (parser_enter(&parser, '['); parser_more(&parser, ']');)
                TRY(parse_entry(&parser, &manifest->key_files, &manifest->key_file_count, error));
        } else if (strcmp(key, "link_checksum") == 0) {
            checksum = parse_hex(&parser);
            has_checksum = true;
        } else {
            TRY(link_parse_member(&parser, key, &manifest->link, error));
        }
    }
    TRY(parser_finish(&parser, error));
    if (!format)
        return FAIL(error, EMBC_INVALID, "it is not the manifest of an embcache export");
    if (shard_count != manifest->count)
        return FAIL(error, EMBC_CORRUPT, "it lists %zu shards, which is not its shard_count",
                    manifest->count);
    return check_link(manifest, format, has_checksum ? &checksum : NULL, error);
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

embc_status manifest_read_either(const char *path, struct manifest *manifest, embc_error *error) {
    struct stat about;
    char *text;
    size_t size;
    if (stat(path, &about) == 0 && S_ISDIR(about.st_mode))
        return manifest_read(path, manifest, error);
    TRY(file_read_text(path, &text, &size, error));
    return file_blame(path, manifest_parse(text, size, manifest, error), error);
}

embc_status embc_link_of(const char *path, embc_link *link, embc_error *error) {
    if (!path)
        return FAIL(error, EMBC_INVALID, "the path is NULL");
    struct manifest manifest = {0};
    const struct link *own = &manifest.link;
    embc_status status = manifest_read_either(path, &manifest, error);
    if (!status)
        *link = (embc_link){
            own->source,   own->position.history, own->position.sequence, manifest.step_count,
            own->is_delta, own->parent.history,   own->parent.sequence,   false};
    manifest_free(&manifest);
    return status;
}

/* ---- Writing ---- */

embc_status manifest_print(FILE *out, const struct manifest *manifest, embc_error *error) {
    uint64_t checksum = 0;
    TRY(checksum_of(manifest, &checksum, error));
    fprintf(out, "{\n  \"embcache_format\": %d,\n  \"step_count\": %" PRIu64 ",\n  \"snapshot\": ",
            format_of(manifest), manifest->step_count);
    if (manifest->snapshot[0])
        print_json_string(out, manifest->snapshot);
    else
        fputs("null", out);
    fprintf(out, ",\n  \"whole\": %s,\n", manifest->whole ? "true" : "false");
    if (manifest->link.source) {
        link_print(out, &manifest->link);
        print_entries(out, "key_files", manifest->key_files, manifest->key_file_count);
        fprintf(out, ",\n  \"link_checksum\": \"%016" PRIx64 "\",\n", checksum);
    }
    fprintf(out, "  \"shard_count\": %zu,\n", manifest->count);
    print_entries(out, "shards", manifest->entries, manifest->count);
    fputs("\n}\n", out);
    return EMBC_OK;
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
    embc_status status = manifest_print(out, manifest, error);
    bool failed = ferror(out);
    if (fclose(out) || failed)
        status = file_blame(draft, file_failure("write", error), error);
    if (!status)
        status = publish(folder, draft, path, error);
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
    free(manifest->key_files);
    link_free(&manifest->link);
    free(manifest->text);
}
