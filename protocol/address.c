#include "protocol/address.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define SYSTEM_RUNTIME "/run/embcached"
#define SYSTEM_SOCKET SYSTEM_RUNTIME "/embcached.sock"
#define SYSTEM_STORAGE "/var/lib/embcached"

static bool serves_system(const char *directory) {
    struct stat status;
    return geteuid() == 0 || (stat(directory, &status) == 0 && status.st_uid == geteuid());
}

/* The XDG specification has relative paths ignored. */
static bool under_variable(char path[PATH_MAX], const char *variable, const char *rest) {
    const char *base = getenv(variable);
    if (base && base[0] == '/' && snprintf(path, PATH_MAX, "%s/%s", base, rest) < PATH_MAX)
        return true;
    path[0] = '\0';
    return false;
}

void default_socket_path(char path[PATH_MAX]) {
    if (serves_system(SYSTEM_RUNTIME))
        snprintf(path, PATH_MAX, SYSTEM_SOCKET);
    else if (!under_variable(path, "XDG_RUNTIME_DIR", "embcached/embcached.sock") &&
             !under_variable(path, "XDG_STATE_HOME", "embcached/embcached.sock"))
        under_variable(path, "HOME", ".local/state/embcached/embcached.sock");
}

void default_storage_path(char path[PATH_MAX]) {
    if (serves_system(SYSTEM_STORAGE))
        snprintf(path, PATH_MAX, SYSTEM_STORAGE);
    else if (!under_variable(path, "XDG_DATA_HOME", "embcached"))
        under_variable(path, "HOME", ".local/share/embcached");
}

static int close_keeping_errno(int descriptor, int result) {
    int cause = errno;
    close(descriptor);
    errno = cause;
    return result;
}

/* A crash leaves a socket file behind, which must not hide the system's daemon. */
static bool is_listened_on(const char *path) {
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return false;
    return close_keeping_errno(probe, socket_connect(probe, path)) == 0 || errno == EAGAIN;
}

embc_status socket_find(const char *argument, char path[PATH_MAX], embc_error *error) {
    const char *given = argument && argument[0] ? argument : getenv("EMBCACHE_SOCKET");
    if (given && given[0]) {
        if (snprintf(path, PATH_MAX, "%s", given) >= PATH_MAX)
            return FAIL(error, EMBC_INVALID, "the socket's path is longer than %d bytes",
                        PATH_MAX - 1);
        return EMBC_OK;
    }
    default_socket_path(path);
    bool system_exists = access(SYSTEM_RUNTIME, F_OK) == 0;
    bool own = path[0] && strcmp(path, SYSTEM_SOCKET) != 0;
    if (!own || (system_exists && !is_listened_on(path)))
        snprintf(path, PATH_MAX, SYSTEM_SOCKET);
    return EMBC_OK;
}

static bool address_of(const char *path, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t length = strlen(path);
    if (length >= sizeof address->sun_path)
        return false;
    memcpy(address->sun_path, path, length);
    return true;
}

int socket_connect(int socket, const char *path) {
    struct sockaddr_un address;
    if (address_of(path, &address))
        return connect(socket, (struct sockaddr *)&address, sizeof address);
    int file = open(path, O_PATH | O_CLOEXEC);
    if (file < 0)
        return -1;
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", file);
    return close_keeping_errno(file, connect(socket, (struct sockaddr *)&address, sizeof address));
}
