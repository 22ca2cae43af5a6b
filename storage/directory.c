#include "storage/directory.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "storage/commits.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT_PREFIX "embcache store, format "

/* Room for "/models/", a model's name and a snapshot's. */
enum { LONGEST_PATH = PATH_MAX - 512 };

/* Makes what is missing of the path, durably. */
static embc_status make_path(const char *path, embc_error *error) {
    struct path part = path_of("%s/", path), parent = path_of("%s", *path == '/' ? "/" : ".");
    for (char *slash = part.text; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (!disk_exists(part.text)) {
            if (mkdir(part.text, strcmp(part.text, path) == 0 ? 0700 : 0755) != 0 &&
                errno != EEXIST)
                return FAIL(error, EMBC_IO, "cannot create %s: %s", part.text, strerror(errno));
            TRY(disk_sync(parent.text, "sync-store", error));
        }
        parent = part;
    }
    return EMBC_OK;
}

static embc_status check_format(const char *path, uint32_t *found, embc_error *error) {
    struct bytes file;
    TRY(disk_read(path, &file, error));
    char *text = file.data, *rest = text;
    unsigned long format = 0;
    if (strncmp(text, FORMAT_PREFIX, strlen(FORMAT_PREFIX)) == 0)
        format = strtoul(text + strlen(FORMAT_PREFIX), &rest, 10);
    bool whole = format && (format > STORAGE_FORMAT || !rest[strspn(rest, "\r\n")]);
    free(text);
    if (!whole)
        return FAIL(error, EMBC_CORRUPT, "%s is damaged: it names no format", path);
    if (format > STORAGE_FORMAT)
        return FAIL(error, EMBC_VERSION,
                    "%s says that the store has format %lu, which is newer than this build's %d",
                    path, format, STORAGE_FORMAT);
    *found = (uint32_t)format;
    return EMBC_OK;
}

static embc_status write_format(struct directory *directory, uint32_t format, embc_error *error) {
    char text[64];
    int size = snprintf(text, sizeof text, FORMAT_PREFIX "%u\n", format);
    struct path path = path_of("%s/format", directory->path),
                draft = path_of("%s.draft", path.text);
    TRY(disk_write(draft.text, (struct bytes){text, (size_t)size}, error));
    TRY(disk_sync(draft.text, "sync-format", error));
    TRY(disk_rename(draft.text, path.text, error));
    TRY(disk_sync(directory->path, "sync-store", error));
    directory->format = format;
    return EMBC_OK;
}

embc_status directory_upgrade(struct directory *directory, uint32_t format, embc_error *error) {
    pthread_mutex_lock(&directory->format_lock);
    embc_status status =
        format > directory->format ? write_format(directory, format, error) : EMBC_OK;
    pthread_mutex_unlock(&directory->format_lock);
    return status;
}

/* A name that starts with a dot is a model that was private, or being made or dropped. */
static embc_status clear_leftovers(const char *models, embc_error *error) {
    TRY(disk_sync(models, "sync-open", error));
    struct listing listing;
    TRY(disk_list(models, &listing, error));
    for (int i = 0; i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;
        if (strncmp(name, ".new-", 5) == 0 || strncmp(name, ".old-", 5) == 0)
            disk_remove(path_of("%s/%s", models, name).text);
    }
    listing_free(&listing);
    return EMBC_OK;
}

static embc_status take_lock(const char *store, const char *path, int flags, int *descriptor,
                             embc_error *error) {
    *descriptor = open(path, flags | O_CLOEXEC, 0600);
    if (*descriptor < 0)
        return disk_fail(error, errno, "open", path);
    if (flock(*descriptor, LOCK_EX | LOCK_NB) == 0)
        return EMBC_OK;
    return errno == EWOULDBLOCK
               ? FAIL(error, EMBC_CONFLICT, "the store %s is in use by another daemon", store)
               : disk_fail(error, errno, "lock", path);
}

/* NFS shows other hosts a lock only on a regular file that is open for writing. A copy of the store
 * that was made with hard links shares that file, so whoever has locked a shared one replaces it.
 */
static embc_status lock_file(struct directory *directory, embc_error *error) {
    struct path path = path_of("%s/lock", directory->path);
    for (;;) {
        TRY(take_lock(directory->path, path.text, O_RDWR | O_CREAT, &directory->file_lock, error));
        struct stat locked, named;
        if (fstat(directory->file_lock, &locked) != 0 || stat(path.text, &named) != 0)
            return disk_fail(error, errno, "lock", path.text);
        if (locked.st_ino == named.st_ino && named.st_nlink <= 1)
            return EMBC_OK;
        if (locked.st_ino == named.st_ino && unlink(path.text) != 0)
            return disk_fail(error, errno, "delete", path.text);
        close(directory->file_lock);
    }
}

embc_status directory_open(struct directory *directory, const char *path, embc_error *error) {
    directory->lock = directory->file_lock = -1;
    directory->format = 0;
    directory->format_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/')
        length--;
    if (!length || length > LONGEST_PATH)
        return FAIL(error, EMBC_INVALID, "storage.path must have 1 to %d bytes", LONGEST_PATH);
    snprintf(directory->path, sizeof directory->path, "%.*s", (int)length, path);
    path = directory->path;
    TRY(make_path(path, error));
    /* This is the only lock that embcache 0.1.0 takes. */
    TRY(take_lock(path, path, O_RDONLY | O_DIRECTORY, &directory->lock, error));

    struct path format = path_of("%s/format", path), models = path_of("%s/models", path);
    if (disk_exists(format.text) || disk_exists(models.text))
        TRY(check_format(format.text, &directory->format, error));
    TRY(lock_file(directory, error));
    TRY(directory_upgrade(directory, 1, error));
    fault_point("start.formatted");
    TRY(disk_make_directory(models.text, error));
    TRY(disk_sync(path, "sync-store", error));
    return clear_leftovers(models.text, error);
}

void directory_close(struct directory *directory) {
    if (directory->lock >= 0)
        close(directory->lock);
    if (directory->file_lock >= 0)
        close(directory->file_lock);
}

struct path directory_of_model(const struct directory *directory, const char *name) {
    return path_of("%s/models/%s", directory->path, name);
}

static embc_status sync_models(const struct directory *directory, embc_error *error) {
    return disk_sync(path_of("%s/models", directory->path).text, "sync-models", error);
}

static embc_status check_name(const char *name, embc_error *error) {
    if (!*name || *name == '.' || strchr(name, '/') || strlen(name) > EMBC_MAX_NAME)
        return FAIL(error, EMBC_INVALID, "\"%s\" cannot be the name of a model", name);
    return EMBC_OK;
}

static embc_status read_owner(const char *model, uint32_t *uid, embc_error *error) {
    struct path path = path_of("%s/owner", model);
    struct bytes file;
    TRY(disk_read_checksummed(path.text, &file, error));
    bool whole = file.size == sizeof *uid + CHECKSUM_BYTES;
    if (whole)
        memcpy(uid, file.data, sizeof *uid);
    free(file.data);
    return whole ? EMBC_OK
                 : FAIL(error, EMBC_CORRUPT, "%s is damaged: it names no user", path.text);
}

static embc_status fill_draft(const char *draft, const struct new_model *model, embc_error *error) {
    char bytes[sizeof model->owner_uid + CHECKSUM_BYTES];
    struct bytes file = {memcpy(bytes, &model->owner_uid, sizeof model->owner_uid), sizeof bytes};
    bytes_set_checksum(file);
    struct path owner = path_of("%s/owner", draft);
    TRY(disk_make_directory(draft, error));
    TRY(disk_write(owner.text, file, error));
    TRY(disk_sync(owner.text, "sync-owner", error));
    TRY(model->fill(draft, model->context, error));
    return disk_sync(draft, "sync-new-model", error);
}

embc_status directory_add_private(struct directory *directory, const char *hint,
                                  const struct new_model *model, char folder[EMBC_MAX_NAME + 1],
                                  embc_error *error) {
    snprintf(folder, EMBC_MAX_NAME + 1, ".new-%.100s+%" PRIu64, hint, ++directory->drafts);
    struct path draft = directory_of_model(directory, folder);
    disk_remove(draft.text);
    embc_status status = fill_draft(draft.text, model, error);
    if (status != EMBC_OK)
        disk_remove(draft.text);
    return status;
}

/* A rename does not replace a folder that has files, so of two that race for a name, one wins. */
embc_status directory_add_model(struct directory *directory, const char *name,
                                const struct new_model *model, embc_error *error) {
    TRY(check_name(name, error));
    char folder[EMBC_MAX_NAME + 1];
    TRY(directory_add_private(directory, name, model, folder, error));
    fault_point("model.drafted");
    struct path draft = directory_of_model(directory, folder),
                path = directory_of_model(directory, name);
    embc_status status = disk_rename(draft.text, path.text, error);
    if (status != EMBC_OK) {
        disk_remove(draft.text);
        return disk_exists(path.text)
                   ? FAIL(error, EMBC_CONFLICT, "there is already a model \"%s\"", name)
                   : status;
    }
    fault_point("model.renamed");
    return sync_models(directory, error);
}

static embc_status fill_empty(const char *folder, void *context, embc_error *error) {
    (void)context;
    return commits_start(folder, NULL, NULL, error);
}

embc_status directory_admit(struct directory *directory, struct store_opening *opening,
                            embc_error *error) {
    if (!opening->is_private)
        TRY(check_name(opening->name, error));
    struct path path = directory_of_model(directory, opening->name);
    if (!disk_exists(path.text)) {
        if (!opening->create)
            return FAIL(error, EMBC_NOT_FOUND, "there is no model \"%s\"", opening->name);
        embc_status status = directory_add_model(
            directory, opening->name, &(struct new_model){opening->uid, fill_empty, NULL}, error);
        if (status != EMBC_CONFLICT)
            TRY(status);
    }
    TRY(read_owner(path.text, &opening->owner_uid, error));
    if (!opening->privileged && opening->uid != opening->owner_uid)
        return FAIL(error, EMBC_DENIED, "model \"%s\" belongs to user %u", opening->name,
                    opening->owner_uid);
    /* Every time, since this may have failed when the model was made. */
    return sync_models(directory, error);
}

embc_status directory_drop_model(struct directory *directory, const char *name, embc_error *error) {
    TRY(check_name(name, error));
    struct path path = directory_of_model(directory, name);
    struct path doomed = path_of("%s/models/.old-%s", directory->path, name);
    if (!disk_exists(path.text))
        return FAIL(error, EMBC_NOT_FOUND, "there is no model \"%s\"", name);
    disk_remove(doomed.text);
    TRY(disk_rename(path.text, doomed.text, error));
    fault_point("model.dropping");
    embc_status status = sync_models(directory, error);
    if (status == EMBC_OK)
        disk_remove(doomed.text);
    else
        (void)disk_rename(doomed.text, path.text, NULL);
    return status;
}

embc_status directory_list_models(struct directory *directory, embc_model_info **out,
                                  uint32_t *count, embc_error *error) {
    struct listing listing;
    TRY(disk_list(path_of("%s/models", directory->path).text, &listing, error));
    embc_model_info *models = memory_new((size_t)listing.count, sizeof *models);
    embc_status status = models ? EMBC_OK : FAIL_NO_MEMORY(error, "the list of models");
    *count = 0;
    for (int i = 0; i < listing.count && status == EMBC_OK; i++) {
        const char *name = listing.entries[i]->d_name;
        if (check_name(name, NULL) != EMBC_OK)
            continue;
        embc_model_info *model = &models[(*count)++];
        struct path path = directory_of_model(directory, name);
        memcpy(model->name, name, strlen(name) + 1);
        model->disk_bytes = disk_usage(path.text);
        /* A damaged model is listed too, as the daemon's user's, so that it can be dropped. */
        model->owner_uid = geteuid();
        status = read_owner(path.text, &model->owner_uid, error);
        if (status == EMBC_CORRUPT)
            status = EMBC_OK;
    }
    listing_free(&listing);
    if (status == EMBC_OK)
        *out = models;
    else
        free(models);
    return status;
}
