/* Where the socket is, and how to reach a path that is too long for a sockaddr_un. */
#ifndef EMBC_ADDRESS_H
#define EMBC_ADDRESS_H

#include "protocol/base/error.h"

#include <linux/limits.h>

/* The daemon's defaults: the system's paths for root and for the user who owns their directory,
 * and the XDG directories for others. Each is "" for a user who has no such directory. */
void default_socket_path(char path[PATH_MAX]);
void default_storage_path(char path[PATH_MAX]);

/* Where a client connects: `argument` unless it is NULL or "", then EMBCACHE_SOCKET, then the
 * user's own default if a daemon listens there, then the system's. */
embc_status socket_find(const char *argument, char path[PATH_MAX], embc_error *error);

/* As connect(), for a path of any length: 0, or -1 with errno. */
int socket_connect(int socket, const char *path);

#endif
