#include "storage/io/file.h"

#include "protocol/base/memory.h"
#include "storage/io/descriptor_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct file {
    struct io *io;
    uint64_t identity, size;
    struct cached_descriptor descriptor;
    char path[];
};

static int open_with(struct io *io, const char *path, int flags, struct file **out) {
    static _Atomic uint64_t last_identity;
    size_t path_size = strlen(path) + 1;
    struct file *file = memory_new(1, sizeof *file + path_size);
    if (!file)
        return ENOMEM;
    file->io = io;
    file->identity = ++last_identity;
    memcpy(file->path, path, path_size);
    file->descriptor = (struct cached_descriptor){
        .path = file->path, .flags = flags | (io_is_direct(io) ? O_DIRECT : 0), .number = -1};
    int descriptor = file_acquire(file);
    if (descriptor < 0) {
        free(file);
        return -descriptor;
    }
    struct stat about;
    file->size = fstat(descriptor, &about) == 0 ? (uint64_t)about.st_size : 0;
    file_release(file);
    *out = file;
    return 0;
}

int file_open(struct io *io, const char *path, struct file **file) {
    return open_with(io, path, O_RDONLY, file);
}

int file_open_for_writing(struct io *io, const char *path, struct file **file) {
    return open_with(io, path, O_WRONLY | O_CREAT, file);
}

void file_close(struct file *file) {
    if (!file)
        return;
    descriptor_close(io_descriptors(file->io), &file->descriptor);
    free(file);
}

struct io *file_io(const struct file *file) {
    return file->io;
}

uint64_t file_identity(const struct file *file) {
    return file->identity;
}

uint64_t file_size(const struct file *file) {
    return file->size;
}

int file_acquire(struct file *file) {
    return descriptor_acquire(io_descriptors(file->io), &file->descriptor);
}

void file_release(struct file *file) {
    descriptor_release(io_descriptors(file->io), &file->descriptor);
}
