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
embc_status disk_rename(const char *from, const char *to, embc_error *);
/* A file or a whole tree, as far as it can be removed. */
void disk_remove(const char *path);
/* The bytes of the files under a directory. */
uint64_t disk_usage(const char *path);
/* The bytes free on its file system, or UINT64_MAX where that does not say. */
uint64_t disk_room(const char *path);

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

/* Release the data with free(). A zero byte follows it. */
embc_status disk_read(const char *path, struct bytes *, embc_error *);
/* It does not sync. */
embc_status disk_write(const char *path, struct bytes, embc_error *);

/* The last bytes of a sealed file are the checksum of the rest. */
enum { SEAL_BYTES = 8 };
void bytes_seal(struct bytes);
embc_status disk_read_sealed(const char *path, struct bytes *, embc_error *);

#ifdef __cplusplus
}
#endif
#endif
