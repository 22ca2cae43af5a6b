#include "client/files/file.h"

#include "protocol/base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#ifndef RWF_DONTCACHE
#define RWF_DONTCACHE 0x80
#endif

#define MAX_TEXT_BYTES GIB

embc_status file_failure(const char *verb, embc_error *error) {
    if (errno == ENOENT || errno == ENOTDIR)
        return FAIL(error, EMBC_NOT_FOUND, "cannot %s it: %m", verb);
    if (errno == EACCES || errno == EPERM)
        return FAIL(error, EMBC_DENIED, "cannot %s it: %m", verb);
    if (errno == EEXIST)
        return FAIL(error, EMBC_CONFLICT, "cannot %s it: %m", verb);
    return FAIL(error, EMBC_IO, "cannot %s it: %m", verb);
}

embc_status file_blame(const char *path, embc_status status, embc_error *error) {
    if (status && error)
        error_set(error, status, "%s: %s", path, error->message);
    return status;
}

embc_status file_path(char path[PATH_MAX], const char *folder, const char *name,
                      embc_error *error) {
    if (snprintf(path, PATH_MAX, "%s/%s", folder, name) >= PATH_MAX)
        return FAIL(error, EMBC_INVALID, "a path is longer than %d bytes", PATH_MAX - 1);
    return EMBC_OK;
}

embc_status file_open(const char *path, int *file, uint64_t *size, embc_error *error) {
    /* Without O_NONBLOCK, opening a named pipe would wait for its writer. */
    if ((*file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0)
        return file_failure("open", error);
    struct stat info;
    if (fstat(*file, &info) == 0 && S_ISREG(info.st_mode)) {
        *size = (uint64_t)info.st_size;
        return EMBC_OK;
    }
    close(*file);
    *file = -1;
    return FAIL(error, EMBC_INVALID, "it must be a regular file");
}

embc_status file_read(int file, void *bytes, size_t size, uint64_t offset, embc_error *error) {
    int flags = RWF_DONTCACHE;
    for (size_t done = 0; done < size;) {
        struct iovec rest = {(char *)bytes + done, size - done};
        ssize_t count = preadv2(file, &rest, 1, (off_t)(offset + done), flags);
        if (count < 0 && flags) { /* only Linux 6.14 and some file systems have it */
            flags = 0;
            continue;
        }
        if (count == 0)
            return FAIL(error, EMBC_CORRUPT, "it is cut short");
        if (count < 0 && errno != EINTR)
            return file_failure("read", error);
        done += count < 0 ? 0 : (size_t)count;
    }
    return EMBC_OK;
}

static embc_status read_text(int file, uint64_t size, char **text, embc_error *error) {
    if (size > MAX_TEXT_BYTES)
        return FAIL(error, EMBC_CORRUPT, "it is too large for a file of its kind");
    if (!(*text = malloc(size + 1)))
        return FAIL_NO_MEMORY(error, "its text");
    TRY(file_read(file, *text, size, 0, error));
    (*text)[size] = '\0';
    if (strncmp(*text, "\xff\xfe", 2) == 0 || strncmp(*text, "\xfe\xff", 2) == 0)
        return FAIL(error, EMBC_INVALID, "it was saved as UTF-16, and must be UTF-8");
    return EMBC_OK;
}

embc_status file_read_text(const char *path, char **text, size_t *size, embc_error *error) {
    int file;
    uint64_t bytes = 0;
    *text = NULL;
    TRY(file_blame(path, file_open(path, &file, &bytes, error), error));
    embc_status status = read_text(file, bytes, text, error);
    close(file);
    *size = bytes;
    if (status) {
        free(*text);
        *text = NULL;
    }
    return file_blame(path, status, error);
}

embc_status file_write(int file, const void *bytes, size_t size, uint64_t offset,
                       embc_error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t count =
            pwrite(file, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (count < 0 && errno != EINTR)
            return file_failure("write", error);
        done += count < 0 ? 0 : (size_t)count;
    }
    return EMBC_OK;
}

embc_status file_sync_path(const char *path, embc_error *error) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    /* EINVAL: this file system has no such thing for a folder. */
    bool synced = file >= 0 && (fsync(file) == 0 || errno == EINVAL);
    embc_status status = synced ? EMBC_OK : file_failure("sync", error);
    if (file >= 0)
        close(file);
    return file_blame(path, status, error);
}

embc_status file_make_folder(const char *path, bool *made, embc_error *error) {
    char copy[PATH_MAX];
    TRY(file_path(copy, path, "", error));
    const char *parent = dirname(copy);
    *made = mkdir(path, 0777) == 0;
    if (!*made && errno == ENOENT && strlen(parent) < strlen(path)) {
        TRY(file_make_folder(parent, &(bool){false}, error));
        *made = mkdir(path, 0777) == 0;
    }
    if (!*made && errno != EEXIST)
        return file_blame(path, file_failure("create", error), error);
    if (*made) /* a parent that may be written but not read cannot be synced */
        file_sync_path(parent, NULL);
    return EMBC_OK;
}
