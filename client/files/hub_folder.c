#include "client/files/hub_folder.h"

#include "client/files/json.h"
#include "client/files/lists.h"
#include "client/files/manifest.h"

#include <dirent.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* As in model-00002-of-00005.safetensors. */
#define SERIES_PATTERN "*[0-9]-of-[0-9]*.safetensors"

bool hub_folder_has(const char *folder, const char *name) {
    char path[PATH_MAX];
    return !file_path(path, folder, name, NULL) && lstat(path, &(struct stat){0}) == 0;
}

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, 0) == 0;
}

static embc_status take_path(struct hub_folder *folder, const char *path, embc_error *error) {
    char *copy = strdup(path);
    if (copy && matches("*.json", path)) {
        folder->index = copy;
        return EMBC_OK;
    }
    if (!copy || !list_grow(&folder->files, folder->file_count, sizeof *folder->files)) {
        free(copy);
        return FAIL_NO_MEMORY(error, "a list of files");
    }
    folder->files[folder->file_count++] = copy;
    return EMBC_OK;
}

static embc_status take_name(struct hub_folder *folder, const char *name, embc_error *error) {
    char path[PATH_MAX];
    TRY(file_path(path, folder->path, name, error));
    return take_path(folder, path, error);
}

/* The N of a file that is named as one of N, and else 0. */
static unsigned long series_length(const char *path) {
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    if (!matches(SERIES_PATTERN, name))
        return 0;
    return strtoul(strstr(name, "-of-") + strlen("-of-"), NULL, 10);
}

/* With no index, only their names tell whether some files are missing. */
static embc_status check_series(const struct hub_folder *folder, embc_error *error) {
    for (size_t i = 0; i < folder->file_count; i++) {
        const char *name = strrchr(folder->files[i], '/') + 1, *end = strstr(name, "-of-");
        unsigned long present = 0, wanted = series_length(name);
        for (size_t j = 0; wanted && j < folder->file_count; j++)
            present += strstr(strrchr(folder->files[j], '/'), end) != NULL;
        if (present < wanted)
            return FAIL(error, EMBC_NOT_FOUND,
                        "%s has no index, and only %lu of the %lu files like %s", folder->path,
                        present, wanted, name);
    }
    return EMBC_OK;
}

/* macOS leaves a hidden "._NAME" beside each file that it copies. */
static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

static embc_status choose_among(struct hub_folder *folder, struct dirent **entries, int count,
                                embc_error *error) {
    const char *index = NULL, *pickle = NULL;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (matches("*.safetensors.index.json", name) && index)
            return FAIL(error, EMBC_INVALID, "%s has both %s and %s: name one of them",
                        folder->path, index, name);
        if (matches("*.safetensors.index.json", name))
            index = name;
        if (matches("*model*.bin", name))
            pickle = name;
    }
    if (index)
        return take_name(folder, index, error);
    for (int i = 0; i < count; i++)
        if (matches("*.safetensors", entries[i]->d_name))
            TRY(take_name(folder, entries[i]->d_name, error));
    if (folder->file_count)
        return check_series(folder, error);
    if (pickle) /* opening it will say what to do */
        return take_name(folder, pickle, error);
    return FAIL(error, EMBC_NOT_FOUND,
                "%s has no " MANIFEST_NAME " and no safetensors file, so it is neither an export "
                "nor a checkpoint",
                folder->path);
}

/* In the order in which Transformers looks. */
static embc_status search_folder(struct hub_folder *folder, embc_error *error) {
    if (hub_folder_has(folder->path, HUB_SINGLE_FILE))
        return take_name(folder, HUB_SINGLE_FILE, error);
    if (hub_folder_has(folder->path, HUB_INDEX_FILE))
        return take_name(folder, HUB_INDEX_FILE, error);
    struct dirent **entries;
    int count = scandir(folder->path, &entries, is_visible, versionsort);
    if (count < 0)
        return file_blame(folder->path, file_failure("open", error), error);
    embc_status status = choose_among(folder, entries, count, error);
    while (count)
        free(entries[--count]);
    free(entries);
    return status;
}

/* In the hub's cache, refs/main has the name of a folder in snapshots/. */
static embc_status enter_revision(struct hub_folder *folder, const char *model, embc_error *error) {
    char path[PATH_MAX], *revision;
    size_t size;
    TRY(file_path(path, model, "refs/main", error));
    TRY(file_read_text(path, &revision, &size, error));
    revision[strcspn(revision, "/.\r\n")] = '\0';
    embc_status status = file_path(path, model, "snapshots", error);
    if (!status)
        status = file_path(folder->path, path, revision, error);
    free(revision);
    return status;
}

embc_status hub_folder_find(const char *path, struct hub_folder *folder, embc_error *error) {
    struct stat info;
    if (stat(path, &info))
        return file_blame(path, file_failure("open", error), error);
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    snprintf(folder->path, sizeof folder->path, "%s", S_ISDIR(info.st_mode) ? path : dirname(copy));
    if (!S_ISDIR(info.st_mode)) {
        folder->is_partial = series_length(path) > 1;
        return take_path(folder, path, error);
    }
    if (hub_folder_has(path, "snapshots") && hub_folder_has(path, "refs/main"))
        TRY(enter_revision(folder, path, error));
    return search_folder(folder, error);
}

void hub_folder_free(struct hub_folder *folder) {
    for (size_t i = 0; i < folder->file_count; i++)
        free(folder->files[i]);
    free(folder->files);
    free(folder->index);
}

static bool stays_in_folder(const char *name) {
    return *name && *name != '/' && !matches("../*", name) && !strstr(name, "/../");
}

embc_status hub_index_parse(char *text, size_t size, struct index_entry **entries, size_t *count,
                            embc_error *error) {
    struct parser parser = parser_open(text, size);
    *entries = NULL;
    *count = 0;
    for (parser_enter(&parser, '{'); parser_more(&parser, '}');) {
        if (strcmp(parser_key(&parser), "weight_map") != 0) {
            parser_skip(&parser);
            continue;
        }
        for (parser_enter(&parser, '{'); parser_more(&parser, '}');) {
            if (!list_grow(entries, *count, sizeof **entries))
                return FAIL_NO_MEMORY(error, "an index");
            struct index_entry *entry = &(*entries)[(*count)++];
            entry->tensor = parser_key(&parser);
            entry->file = parser_string(&parser);
            if (!parser.expected && !stays_in_folder(entry->file))
                return FAIL(error, EMBC_INVALID,
                            "it puts tensor \"%s\" in \"%s\", which is no file in its folder",
                            entry->tensor, entry->file);
        }
    }
    TRY(parser_finish(&parser, error));
    if (!*count)
        return FAIL(error, EMBC_INVALID,
                    "it is no index of tensors, as it has no weight_map; name its folder instead");
    return EMBC_OK;
}

/* Transformers has it as weight_block_size, and compressed-tensors as block_structure, at any
 * depth. Each is [rows, columns], or null. */
static void find_block(struct parser *parser, struct scale_block *block, int depth) {
    enum { MOST_DEPTH = 8 };
    for (parser_enter(parser, '{'); parser_more(parser, '}');) {
        const char *key = parser_key(parser);
        bool wanted = strcmp(key, "weight_block_size") == 0 || strcmp(key, "block_structure") == 0;
        if (wanted && parser_sees(parser, '[')) {
            size_t count = 0;
            for (parser_enter(parser, '['); parser_more(parser, ']');)
                *(count++ ? &block->columns : &block->rows) = parser_count(parser);
        } else if (parser_sees(parser, '{') && depth < MOST_DEPTH) {
            find_block(parser, block, depth + 1);
        } else {
            parser_skip(parser);
        }
    }
}

embc_status hub_config_parse(char *text, size_t size, struct scale_block *block,
                             embc_error *error) {
    struct parser parser = parser_open(text, size);
    *block = (struct scale_block){0};
    find_block(&parser, block, 0);
    return parser_finish(&parser, error);
}

embc_status hub_config_read(const struct hub_folder *folder, struct scale_block *block,
                            embc_error *error) {
    char path[PATH_MAX], *text;
    size_t size;
    *block = (struct scale_block){0};
    if (!hub_folder_has(folder->path, "config.json"))
        return EMBC_OK;
    TRY(file_path(path, folder->path, "config.json", error));
    TRY(file_read_text(path, &text, &size, error));
    embc_status status = hub_config_parse(text, size, block, error);
    free(text);
    return file_blame(path, status, error);
}
