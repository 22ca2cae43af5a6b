#include "client/files/tensor_set.h"

#include "client/files/lists.h"

#include <fcntl.h>
#include <unistd.h>

enum { MOST_OPEN_FILES = 16 };

embc_status tensor_blame(const struct named_tensor *named, embc_status status, embc_error *error) {
    return file_blame(named->file->path, status, error);
}

static void close_files(struct tensor_set *set) {
    for (size_t i = 0; i < set->file_count; i++) {
        if (set->files[i].contents.file >= 0)
            close(set->files[i].contents.file);
        set->files[i].contents.file = -1;
    }
    set->open_count = 0;
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_size == b->st_size && a->st_mtim.tv_sec == b->st_mtim.tv_sec &&
           a->st_mtim.tv_nsec == b->st_mtim.tv_nsec;
}

static embc_status open_file(struct tensor_set *set, struct tensor_file *file, embc_error *error) {
    if (file->loaded && file->contents.file >= 0)
        return EMBC_OK;
    if (set->open_count == MOST_OPEN_FILES)
        close_files(set);
    uint64_t size = 0;
    struct stat now;
    TRY(file_open(file->path, &file->contents.file, &size, error));
    set->open_count++;
    if (fstat(file->contents.file, &now))
        return file_failure("read", error);
    posix_fadvise(file->contents.file, 0, 0, POSIX_FADV_SEQUENTIAL);
    if (file->loaded)
        return is_same_file(&file->identity, &now)
                   ? EMBC_OK
                   : FAIL(error, EMBC_CONFLICT, "it changed while it was read");
    TRY(safetensors_open(file->contents.file, size, &file->contents, error));
    file->identity = now;
    file->loaded = true;
    set->bytes += size;
    return EMBC_OK;
}

/* `files` has room for it. */
static embc_status add_file(struct tensor_set *set, const char *path, embc_error *error) {
    struct tensor_file *file = &set->files[set->file_count++];
    *file = (struct tensor_file){.path = strdup(path), .contents.file = -1};
    return file->path ? EMBC_OK : FAIL_NO_MEMORY(error, "a list of files");
}

/* To the last file. */
static embc_status add_tensor(struct tensor_set *set, const char *name, const struct tensor *tensor,
                              embc_error *error) {
    if (!list_grow(&set->tensors, set->count, sizeof *set->tensors))
        return FAIL_NO_MEMORY(error, "a list of tensors");
    set->tensors[set->count++] =
        (struct named_tensor){name, &set->files[set->file_count - 1], tensor, false};
    return EMBC_OK;
}

static embc_status list_files(struct tensor_set *set, embc_error *error) {
    if (!(set->files = calloc(set->folder.file_count, sizeof *set->files)))
        return FAIL_NO_MEMORY(error, "a list of files");
    for (size_t i = 0; i < set->folder.file_count; i++) {
        struct tensor_file *file = &set->files[i];
        TRY(add_file(set, set->folder.files[i], error));
        TRY(file_blame(file->path, open_file(set, file, error), error));
        for (size_t j = 0; j < file->contents.tensor_count; j++)
            TRY(add_tensor(set, file->contents.tensors[j].name, &file->contents.tensors[j], error));
    }
    return EMBC_OK;
}

static int by_file(const void *left, const void *right) {
    return strcmp(((const struct index_entry *)left)->file,
                  ((const struct index_entry *)right)->file);
}

static embc_status list_entries(struct tensor_set *set, struct index_entry *entries, size_t count,
                                embc_error *error) {
    qsort(entries, count, sizeof *entries, by_file);
    size_t file_count = 1;
    for (size_t i = 1; i < count; i++)
        file_count += by_file(&entries[i - 1], &entries[i]) != 0;
    if (!(set->files = calloc(file_count, sizeof *set->files)))
        return FAIL_NO_MEMORY(error, "a list of files");
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || by_file(&entries[i - 1], &entries[i]) != 0) {
            char path[PATH_MAX];
            TRY(file_path(path, set->folder.path, entries[i].file, error));
            TRY(add_file(set, path, error));
        }
        TRY(add_tensor(set, entries[i].tensor, NULL, error));
    }
    return EMBC_OK;
}

static embc_status list_index(struct tensor_set *set, embc_error *error) {
    struct index_entry *entries;
    size_t size, count;
    TRY(file_read_text(set->folder.index, &set->index_text, &size, error));
    embc_status status = hub_index_parse(set->index_text, size, &entries, &count, error);
    if (!status)
        status = list_entries(set, entries, count, error);
    free(entries);
    return file_blame(set->folder.index, status, error);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const struct named_tensor *)left)->name,
                  ((const struct named_tensor *)right)->name);
}

embc_status tensor_set_open(const char *path, struct tensor_set *set, embc_error *error) {
    set->path = path;
    TRY(hub_folder_find(path, &set->folder, error));
    TRY(set->folder.index ? list_index(set, error) : list_files(set, error));
    if (set->count)
        qsort(set->tensors, set->count, sizeof *set->tensors, by_name);
    for (const struct named_tensor *at = set->tensors; at && ++at < set->tensors + set->count;)
        if (by_name(at - 1, at) == 0)
            return FAIL(error, EMBC_INVALID, "%s: tensor \"%s\" is both in %s and in %s", path,
                        at->name, basename(at[-1].file->path), basename(at->file->path));
    return EMBC_OK;
}

void tensor_set_close(struct tensor_set *set) {
    close_files(set);
    for (size_t i = 0; i < set->file_count; i++) {
        safetensors_close(&set->files[i].contents);
        free(set->files[i].path);
    }
    free(set->files);
    free(set->tensors);
    free(set->index_text);
    hub_folder_free(&set->folder);
}

struct joined_name {
    const char *start;
    size_t stem;
    const char *ending;
};

static int compare_joined(const void *key, const void *item) {
    const struct joined_name *wanted = key;
    const char *name = ((const struct named_tensor *)item)->name;
    int order = strncmp(wanted->start, name, wanted->stem);
    return order ? order : strcmp(wanted->ending, name + wanted->stem);
}

struct named_tensor *tensor_set_find(const struct tensor_set *set, const char *name, size_t stem,
                                     const char *ending) {
    if (!set->count)
        return NULL;
    return bsearch(&(struct joined_name){name, stem, ending}, set->tensors, set->count,
                   sizeof *set->tensors, compare_joined);
}

embc_status tensor_set_file(struct tensor_set *set, const struct named_tensor *named,
                            const struct safetensors **contents, embc_error *error) {
    *contents = &named->file->contents;
    return tensor_blame(named, open_file(set, named->file, error), error);
}

embc_status tensor_set_load(struct tensor_set *set, struct named_tensor *named, embc_error *error) {
    if (!named->file->loaded)
        TRY(tensor_blame(named, open_file(set, named->file, error), error));
    if (!named->tensor && !(named->tensor = safetensors_find(&named->file->contents, named->name)))
        return FAIL(error, EMBC_CORRUPT, "%s: it has no tensor \"%s\", though %s says so",
                    named->file->path, named->name, basename(set->folder.index));
    return EMBC_OK;
}

embc_status tensor_set_read(struct tensor_set *set, const struct named_tensor *named,
                            uint64_t first_row, size_t row_count, void *values, embc_error *error) {
    const struct safetensors *file;
    TRY(tensor_set_file(set, named, &file, error));
    return tensor_blame(
        named, tensor_read(file, named->tensor, first_row, row_count, values, error), error);
}
