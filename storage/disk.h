/* Directories and small files. Every error names the path. What is made is private to the user. */
#ifndef EMBC_STORAGE_DISK_H
#define EMBC_STORAGE_DISK_H

#include "protocol/base/error.h"

#include <limits.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct path {
    char text[PATH_MAX];
};

struct path path_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Reports an errno value. We only name files that must exist, so ENOENT is EMBC_CORRUPT. */
embc_status disk_fail(embc_error *, int number, const char *verb, const char *path);

bool disk_has(const char *path);
/* It may exist already. */
embc_status disk_make_directory(const char *path, embc_error *);
embc_status disk_link(const char *from, const char *to, embc_error *);
embc_status disk_rename(const char *from, const char *to, embc_error *);
/* A file or a whole tree, as far as it can be removed. */
void disk_remove(const char *path);
/* The bytes under a directory, a file with several links there counting once. */
embc_status disk_usage(const char *path, uint64_t *bytes, embc_error *);

/* Makes a file or a directory durable. Tests leave a sync out by the name of its `safeguard`. */
embc_status disk_sync(const char *path, const char *safeguard, embc_error *);

struct dirent;
struct listing {
    struct dirent **entries; /* sorted by name, without "." and ".." */
    int count;
};
embc_status disk_list(const char *path, struct listing *, embc_error *);
void listing_free(struct listing *);

struct bytes {
    void *data;
    size_t size;
};

/* A file that ends before `offset + size` is EMBC_CORRUPT. */
embc_status disk_read_at(const char *path, uint64_t offset, void *data, size_t size, embc_error *);
/* Release the data with free(). A zero byte follows it. */
embc_status disk_read(const char *path, struct bytes *, embc_error *);
/* Neither write syncs. */
embc_status disk_write(const char *path, const struct bytes *parts, size_t count, embc_error *);

/* A sealed file is its parts, and then their checksum. */
enum { MAX_SEALED_PARTS = 7 };
embc_status disk_write_sealed(const char *path, const struct bytes *parts, size_t count,
                              embc_error *);
embc_status disk_read_sealed(const char *path, struct bytes *, embc_error *);

#ifdef __cplusplus
}
#endif
#endif
