/* Records what a power loss would leave. With EMBC_FAULT_POWER=FOLDER, a sync does nothing but copy
 * there what it promises to keep: a file's bytes to "fINODE", or a directory's entries to "dINODE",
 * a line "fINODE NAME" or "dINODE NAME" for each. tests/harness/power.py rebuilds the tree. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static void require(int holds) {
    if (!holds) {
        perror("fault: cannot record a sync");
        abort();
    }
}

/* A link keeps the inode's number from being used again. False if the file has gone. */
static int pin(int journal, int directory, const char *name, ino_t inode) {
    char pinned[32];
    snprintf(pinned, sizeof pinned, "pin%lu", inode);
    return linkat(directory, name, journal, pinned, AT_SYMLINK_FOLLOW) == 0 || errno == EEXIST;
}

static void record_entries(int journal, const char *path, int record) {
    DIR *directory = opendir(path);
    require(directory != NULL);
    for (struct dirent *entry; (entry = readdir(directory));) {
        struct stat about;
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0 ||
            fstatat(dirfd(directory), entry->d_name, &about, 0) != 0)
            continue;
        if (S_ISDIR(about.st_mode) || pin(journal, dirfd(directory), entry->d_name, about.st_ino))
            require(dprintf(record, "%c%lu %s\n", S_ISDIR(about.st_mode) ? 'd' : 'f', about.st_ino,
                            entry->d_name) > 0);
    }
    closedir(directory);
}

static void record_bytes(const char *path, int record) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t copied;
    while ((copied = sendfile(record, file, NULL, INT_MAX / 2)) > 0)
        ;
    require(copied == 0);
    close(file);
}

static int sync_or_record(long call, int descriptor) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    const char *folder = getenv("EMBC_FAULT_POWER");
    if (!folder)
        return (int)syscall(call, descriptor);
    pthread_mutex_lock(&lock);
    struct stat about;
    int journal = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int record = openat(journal, "draft", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    require(record >= 0 && fstat(descriptor, &about) == 0);
    char path[32], name[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    snprintf(name, sizeof name, "%c%lu", S_ISDIR(about.st_mode) ? 'd' : 'f', about.st_ino);
    if (S_ISDIR(about.st_mode))
        record_entries(journal, path, record);
    else if (pin(journal, AT_FDCWD, path, about.st_ino))
        record_bytes(path, record);
    require(renameat(journal, "draft", journal, name) == 0);
    close(record);
    close(journal);
    pthread_mutex_unlock(&lock);
    return 0;
}

/* These take the place of the C library's, so what counts is the calls that are really made. */
int fsync(int descriptor) {
    return sync_or_record(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    return sync_or_record(SYS_fdatasync, descriptor);
}
