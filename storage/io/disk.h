/* Directories and small files, through ordinary blocking calls. Every error names the path, and
 * everything that is created is private to the user. Any thread may call. */
#ifndef EMBC_STORAGE_IO_DISK_H
#define EMBC_STORAGE_IO_DISK_H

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

/* Turns an errno value into "cannot VERB PATH: cause". Storage opens only files that must exist, so
 * ENOENT becomes EMBC_CORRUPT. */
embc_status disk_fail(embc_error *, int number, const char *verb, const char *path);

/* True also where the answer is unknown, so that the next call on the path reports the cause. */
bool disk_exists(const char *path);
/* It is no error if the directory exists already. */
embc_status disk_make_directory(const char *path, embc_error *);
embc_status disk_rename(const char *from, const char *to, embc_error *);
/* Removes a file or a whole tree. Whatever cannot be removed is left, with no error. */
void disk_remove(const char *path);
/* The total size of the files under a directory. */
uint64_t disk_usage(const char *path);
struct disk_space {
    uint64_t device;     /* tells file systems apart */
    uint64_t free_bytes; /* UINT64_MAX if the file system does not report it */
};
struct disk_space disk_space(const char *path);

/* Takes `bytes` of the directory's file system with a file that has no name. Returns a descriptor,
 * whose closing frees them, or -1. */
int disk_set_aside(const char *directory, uint64_t bytes);

/* Makes a file or a directory durable. `safeguard` names this sync, so that a test can leave it out
 * and show that a power loss then does harm. */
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

/* Reads a whole file, and puts a zero byte after it. Release the data with free(). */
embc_status disk_read(const char *path, struct bytes *, embc_error *);
/* Creates or replaces a whole file, and does not sync it. */
embc_status disk_write(const char *path, struct bytes, embc_error *);

/* A checksummed file ends with the XXH3 checksum of all that comes before. */
enum { CHECKSUM_BYTES = 8 };
/* Fills the last CHECKSUM_BYTES. */
void bytes_set_checksum(struct bytes);
/* As disk_read(), but a wrong checksum is EMBC_CORRUPT. The size includes the checksum. */
embc_status disk_read_checksummed(const char *path, struct bytes *, embc_error *);

#ifdef __cplusplus
}
#endif
#endif
