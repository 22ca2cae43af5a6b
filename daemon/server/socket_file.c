#include "daemon/server/socket_file.h"

#include "protocol/address.h"
#include "protocol/base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

static embc_status fail_to(const char *action, const char *path, embc_error *error) {
    return FAIL(error, EMBC_IO, "server.socket: cannot %s %s: %s", action, path, strerror(errno));
}

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* New directories let everybody through, whatever the umask: the socket's mode alone decides. */
static embc_status make_parents(const char *path, char parent[PATH_MAX], embc_error *error) {
    snprintf(parent, PATH_MAX, "%s", path[0] == '/' ? "/" : ".");
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(parent, PATH_MAX, "%.*s", (int)(slash - path), path);
        if (access(parent, F_OK) == 0)
            continue;
        if (mkdir(parent, 0755) == 0 ? chmod(parent, 0755) != 0 : errno != EEXIST)
            return fail_to("make the directory", parent, error);
    }
    return EMBC_OK;
}

/* Daemons that start together take turns, or both would find the path free. Any user can hold this
 * lock, so it is not waited for long. Close the result to unlock. */
static int lock_directory(const char *path) {
    int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (int tries = 0; directory >= 0 && tries < 2000; tries++) {
        if (flock(directory, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
            break;
        usleep(1000);
    }
    return directory;
}

static embc_status remove_stale(const char *path, embc_error *error) {
    struct stat status;
    if (lstat(path, &status) != 0)
        return errno == ENOENT ? EMBC_OK : fail_to("look at", path, error);
    if (!S_ISSOCK(status.st_mode))
        return FAIL(error, EMBC_CONFLICT, "server.socket: %s exists, and is not a socket", path);
    int probe = new_socket();
    if (probe < 0)
        return fail_to("make a socket for", path, error);
    int outcome = socket_connect(probe, path) == 0 ? 0 : errno;
    close(probe);
    if (outcome == 0 || outcome == EAGAIN || outcome == EPROTOTYPE)
        return FAIL(error, EMBC_CONFLICT,
                    "server.socket: %s is in use: another daemon is already listening on it", path);
    errno = outcome;
    if (outcome != ECONNREFUSED)
        return fail_to("tell whether a daemon listens on", path, error);
    if (unlink(path) != 0)
        return fail_to("remove the stale socket", path, error);
    log_line(LEVEL_INFO, "replacing the stale socket %s", path);
    return EMBC_OK;
}

static embc_status prepare_draft(struct socket_file *file, const char *draft, mode_t mode,
                                 gid_t group, embc_error *error) {
    const char *path = file->path;
    struct stat status;
    if (lstat(draft, &status) != 0)
        return fail_to("create", path, error);
    file->device = status.st_dev;
    file->inode = status.st_ino;
    if (group != (gid_t)-1 && lchown(draft, (uid_t)-1, group) != 0)
        return FAIL(error, EMBC_IO,
                    "server.socket_group: cannot give %s to group %u: %s; the daemon's user must "
                    "be in that group",
                    path, group, strerror(errno));
    if (chmod(draft, mode) != 0)
        return fail_to("set the mode of", path, error);
    return listen(file->descriptor, SOMAXCONN) == 0 ? EMBC_OK : fail_to("listen on", path, error);
}

/* It is made under another name, so that a script may connect the moment that the path exists. */
static embc_status create(struct socket_file *file, const char *parent, mode_t mode, gid_t group,
                          embc_error *error) {
    int directory = open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return fail_to("open the directory", parent, error);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char *draft = address.sun_path;
    size_t room = sizeof address.sun_path;
    if ((size_t)snprintf(draft, room, "%s/.embcached-%d", parent, getpid()) >= room)
        snprintf(draft, room, "/proc/self/fd/%d/.embcached-%d", directory, getpid());
    unlink(draft);
    embc_status status = bind(file->descriptor, (struct sockaddr *)&address, sizeof address) == 0
                             ? prepare_draft(file, draft, mode, group, error)
                             : fail_to("create", file->path, error);
    if (!status && rename(draft, file->path) != 0)
        status = fail_to("create", file->path, error);
    if (status)
        unlink(draft);
    close(directory);
    return status;
}

embc_status socket_file_open(const char *path, mode_t mode, gid_t group, struct socket_file *file,
                             embc_error *error) {
    char parent[PATH_MAX];
    TRY(make_parents(path, parent, error));
    *file = (struct socket_file){.descriptor = new_socket()};
    if (file->descriptor < 0)
        return fail_to("make a socket for", path, error);
    snprintf(file->path, sizeof file->path, "%s", path);
    int lock = lock_directory(parent);
    embc_status status = remove_stale(path, error);
    if (!status)
        status = create(file, parent, mode, group, error);
    if (status)
        close(file->descriptor);
    if (lock >= 0)
        close(lock);
    return status;
}

void socket_file_close(struct socket_file *file) {
    struct stat status;
    if (lstat(file->path, &status) == 0 && status.st_dev == file->device &&
        status.st_ino == file->inode)
        unlink(file->path);
    close(file->descriptor);
}
