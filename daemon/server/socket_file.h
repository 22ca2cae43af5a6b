/* The socket's file: claiming its path without harming whatever else may be there. */
#ifndef EMBC_SOCKET_FILE_H
#define EMBC_SOCKET_FILE_H

#include "protocol/base/error.h"

#include <linux/limits.h>
#include <sys/types.h>

struct socket_file {
    int descriptor; /* listening, and not blocking */
    char path[PATH_MAX];
    dev_t device;
    ino_t inode;
};

/* Makes missing directories, and replaces a socket that nobody listens on. The file appears with
 * its mode and group set, and listening. A group of (gid_t)-1 leaves the daemon's own. */
embc_status socket_file_open(const char *path, mode_t mode, gid_t group, struct socket_file *,
                             embc_error *);

/* Removes the file, unless another has taken its place. */
void socket_file_close(struct socket_file *);

#endif
