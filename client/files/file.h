/* Whole reads and writes. Errors here and in the parsers leave the file's name out: whoever opened
 * the file puts it in front, with file_blame(). */
#ifndef EMBC_FILE_H
#define EMBC_FILE_H

#include "protocol/base/error.h"

#include <linux/limits.h>
#include <stddef.h>

/* Fills the error from errno: "cannot VERB it: No such file or directory". Never EMBC_OK. */
embc_status file_failure(const char *verb, embc_error *error);

/* Puts `path` in front of the message, unless `status` is EMBC_OK. */
embc_status file_blame(const char *path, embc_status status, embc_error *error);

embc_status file_path(char path[PATH_MAX], const char *folder, const char *name, embc_error *error);

/* Opens a regular file for reading. `*file` is -1 on failure. */
embc_status file_open(const char *path, int *file, uint64_t *size, embc_error *error);

/* Reads a whole file of UTF-8, adds a NUL, and names the file in its errors. Free `*text`. */
embc_status file_read_text(const char *path, char **text, size_t *size, embc_error *error);

/* What was not in the page cache does not stay there: a checkpoint may be larger than the RAM. */
embc_status file_read(int file, void *bytes, size_t size, uint64_t offset, embc_error *error);
embc_status file_write(int file, const void *bytes, size_t size, uint64_t offset,
                       embc_error *error);

/* Makes a file, or a folder's entries, durable. */
embc_status file_sync_path(const char *path, embc_error *error);
/* As mkdir -p, durably. It names the folder in its errors. */
embc_status file_make_folder(const char *path, bool *made, embc_error *error);

#endif
