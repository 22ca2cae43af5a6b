#include "storage/io/disk.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"

#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>
#include <xxhash.h>

struct path path_of(const char *format, ...) {
    struct path path;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    assert(length < PATH_MAX); /* storage_open() leaves room for our longest name */
    return path;
}

embc_status disk_fail(embc_error *error, int number, const char *verb, const char *path) {
    if (number == ENOENT)
        return FAIL(error, EMBC_CORRUPT, "cannot %s %s: it is missing", verb, path);
    if (number == ENOMEM)
        return FAIL(error, EMBC_NO_MEMORY, "out of memory to %s %s", verb, path);
    return FAIL(error, EMBC_IO, "cannot %s %s: %s", verb, path, strerror(number));
}

/* Whether a test makes this operation fail. If so, errno is set. */
static bool injected(enum fault_kind kind) {
    bool strikes = fault_strikes(kind);
    if (strikes)
        errno = EIO;
    (void)kind;
    return strikes;
}

bool disk_exists(const char *path) {
    return access(path, F_OK) == 0 || errno != ENOENT;
}

embc_status disk_make_directory(const char *path, embc_error *error) {
    if (injected(FAULT_WRITE) || (mkdir(path, 0700) != 0 && errno != EEXIST))
        return disk_fail(error, errno, "create", path);
    return EMBC_OK;
}

embc_status disk_rename(const char *from, const char *to, embc_error *error) {
    if (injected(FAULT_WRITE) || rename(from, to) != 0)
        return disk_fail(error, errno, "rename", from);
    return EMBC_OK;
}

static FTS *walk(const char *path) {
    char *roots[] = {(char *)path, NULL};
    return fts_open(roots, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
}

void disk_remove(const char *path) {
    FTS *tree = walk(path);
    if (!tree)
        return;
    for (FTSENT *entry; (entry = fts_read(tree));)
        if (entry->fts_info != FTS_D)
            (void)remove(entry->fts_path);
    fts_close(tree);
}

uint64_t disk_usage(const char *path) {
    FTS *tree = walk(path);
    if (!tree)
        return 0;
    uint64_t bytes = 0;
    for (FTSENT *entry; (entry = fts_read(tree));)
        if (entry->fts_info == FTS_F)
            bytes += (uint64_t)entry->fts_statp->st_size;
    fts_close(tree);
    return bytes;
}

struct disk_space disk_space(const char *path) {
    struct stat file;
    struct statvfs about;
    if (stat(path, &file) != 0 || statvfs(path, &about) != 0 || !about.f_blocks)
        return (struct disk_space){0, UINT64_MAX};
    return (struct disk_space){file.st_dev, (uint64_t)about.f_bavail * about.f_frsize};
}

int disk_set_aside(const char *directory, uint64_t bytes) {
    int descriptor = open(directory, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    if (descriptor < 0 || fallocate(descriptor, 0, 0, (off_t)bytes) == 0)
        return descriptor;
    close(descriptor);
    return -1;
}

embc_status disk_sync(const char *path, const char *safeguard, embc_error *error) {
    (void)safeguard;
    if (fault_sabotaged(safeguard))
        return EMBC_OK;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return disk_fail(error, errno, "sync", path);
    int number = injected(FAULT_SYNC) || fsync(descriptor) != 0 ? errno : 0;
    close(descriptor);
    return number ? disk_fail(error, number, "sync", path) : EMBC_OK;
}

static int is_child(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

embc_status disk_list(const char *path, struct listing *listing, embc_error *error) {
    *listing = (struct listing){0};
    int count = injected(FAULT_READ) ? -1 : scandir(path, &listing->entries, is_child, by_name);
    if (count < 0)
        return disk_fail(error, errno, "list", path);
    listing->count = count;
    return EMBC_OK;
}

void listing_free(struct listing *listing) {
    for (int i = 0; i < listing->count; i++)
        free(listing->entries[i]);
    free(listing->entries);
    *listing = (struct listing){0};
}

static embc_status read_all(const char *path, void *data, size_t size, embc_error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return disk_fail(error, errno, "read", path);
    embc_status status = EMBC_OK;
    for (size_t done = 0; done < size && status == EMBC_OK;) {
        ssize_t got = injected(FAULT_READ)
                          ? -1
                          : pread(descriptor, (char *)data + done, size - done, (off_t)done);
        if (got > 0)
            done += (size_t)got;
        else if (got == 0)
            status = FAIL(error, EMBC_CORRUPT, "%s is damaged: it is cut short", path);
        else if (errno != EINTR)
            status = disk_fail(error, errno, "read", path);
    }
    close(descriptor);
    return status;
}

embc_status disk_read(const char *path, struct bytes *bytes, embc_error *error) {
    *bytes = (struct bytes){0};
    struct stat about;
    if (stat(path, &about) != 0)
        return disk_fail(error, errno, "read", path);
    size_t size = (size_t)about.st_size;
    void *data = memory_new(size + 1, 1);
    if (!data)
        return disk_fail(error, ENOMEM, "read", path);
    embc_status status = read_all(path, data, size, error);
    if (status == EMBC_OK)
        *bytes = (struct bytes){data, size};
    else
        free(data);
    return status;
}

static int write_all(int descriptor, struct bytes part) {
    for (size_t done = 0; done < part.size;) {
        ssize_t put = injected(FAULT_WRITE)
                          ? -1
                          : write(descriptor, (char *)part.data + done, part.size - done);
        if (put >= 0)
            done += (size_t)put;
        else if (errno != EINTR)
            return errno;
    }
    return 0;
}

embc_status disk_write(const char *path, struct bytes bytes, embc_error *error) {
    int descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (descriptor < 0)
        return disk_fail(error, errno, "create", path);
    int number = write_all(descriptor, bytes);
    if (close(descriptor) != 0 && !number)
        number = errno;
    return number ? disk_fail(error, number, "write", path) : EMBC_OK;
}

void bytes_set_checksum(struct bytes bytes) {
    assert(bytes.size >= CHECKSUM_BYTES);
    uint64_t checksum = XXH3_64bits(bytes.data, bytes.size - CHECKSUM_BYTES);
    memcpy((char *)bytes.data + bytes.size - CHECKSUM_BYTES, &checksum, CHECKSUM_BYTES);
}

embc_status disk_read_checksummed(const char *path, struct bytes *bytes, embc_error *error) {
    TRY(disk_read(path, bytes, error));
    if (bytes->size >= CHECKSUM_BYTES) {
        uint64_t checksum = XXH3_64bits(bytes->data, bytes->size - CHECKSUM_BYTES);
        if (memcmp((char *)bytes->data + bytes->size - CHECKSUM_BYTES, &checksum, CHECKSUM_BYTES) ==
            0)
            return EMBC_OK;
    }
    free(bytes->data);
    *bytes = (struct bytes){0};
    return FAIL(error, EMBC_CORRUPT, "%s is damaged: its checksum does not match", path);
}
