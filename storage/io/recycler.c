#include "storage/io/recycler.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>

/* The most that is freed at once, by a deletion or by truncating a file that was reused. */
enum { DELETE_STEP_BYTES = 16 << 20 };

struct recycled_file {
    uint64_t size;
    bool orphan;
    LIST_ENTRY(recycled_file) link;
    char path[];
};

struct recycler {
    pthread_mutex_t lock;             /* never held over a system call */
    LIST_HEAD(, recycled_file) files; /* the newest first */
    struct recycler_usage usage;
    _Atomic unsigned pauses;
    pthread_mutex_t deleting; /* held while a file is off the list to be deleted; take it first */
};

struct recycler *recycler_create(void) {
    struct recycler *recycler = memory_new(1, sizeof *recycler);
    if (!recycler)
        return NULL;
    pthread_mutex_init(&recycler->lock, NULL);
    pthread_mutex_init(&recycler->deleting, NULL);
    return recycler;
}

void recycler_destroy(struct recycler *recycler) {
    if (!recycler)
        return;
    while (!LIST_EMPTY(&recycler->files))
        recycler_delete_some(recycler);
    pthread_mutex_destroy(&recycler->deleting);
    pthread_mutex_destroy(&recycler->lock);
    free(recycler);
}

static void insert(struct recycler *recycler, struct recycled_file *file) {
    pthread_mutex_lock(&recycler->lock);
    LIST_INSERT_HEAD(&recycler->files, file, link);
    recycler->usage.files++;
    recycler->usage.bytes += file->size;
    recycler->usage.orphans += file->orphan;
    pthread_mutex_unlock(&recycler->lock);
}

void recycler_add(struct recycler *recycler, const char *path, uint64_t size, bool orphan) {
    size_t path_size = strlen(path) + 1;
    struct recycled_file *file = memory_new(1, sizeof *file + path_size);
    if (!file) {
        unlink(path);
        return;
    }
    file->size = size;
    file->orphan = orphan;
    memcpy(file->path, path, path_size);
    insert(recycler, file);
}

/* A file that is read-only, or has another hard link as in a backup, must keep its contents. */
static bool may_modify(const char *path) {
    struct stat about;
    return lstat(path, &about) == 0 && S_ISREG(about.st_mode) && about.st_uid == geteuid() &&
           (about.st_mode & S_IWUSR) && (about.st_nlink == 1 || fault_sabotaged("link-check"));
}

/* Takes the newest file that fits off the list. Returns NULL if there is none, or if that one may
 * not be modified, in which case it is unlinked. */
static struct recycled_file *take(struct recycler *recycler, bool orphan, uint64_t most_bytes) {
    pthread_mutex_lock(&recycler->lock);
    struct recycled_file *file;
    LIST_FOREACH(file, &recycler->files, link) {
        if (file->orphan == orphan && file->size <= most_bytes)
            break;
    }
    if (file) {
        LIST_REMOVE(file, link);
        recycler->usage.files--;
        recycler->usage.bytes -= file->size;
        recycler->usage.orphans -= orphan;
    }
    pthread_mutex_unlock(&recycler->lock);
    if (file && !may_modify(file->path)) {
        unlink(file->path);
        free(file);
        return NULL;
    }
    return file;
}

void recycler_reuse(struct recycler *recycler, const char *path, uint64_t likely_bytes) {
    struct recycled_file *file =
        recycler->pauses ? NULL : take(recycler, false, likely_bytes + DELETE_STEP_BYTES);
    if (!file)
        return;
    if (rename(file->path, path) != 0)
        unlink(file->path);
    free(file);
    fault_point("recycler.reused");
}

void recycler_pause(struct recycler *recycler) {
    recycler->pauses++;
}

void recycler_resume(struct recycler *recycler) {
    recycler->pauses--;
}

static void delete_some(struct recycler *recycler) {
    struct recycled_file *file = take(recycler, recycler_usage(recycler).orphans > 0, UINT64_MAX);
    if (!file)
        return;
    file->size -= min_u64(file->size, DELETE_STEP_BYTES);
    if (file->size && truncate(file->path, (off_t)file->size) == 0) {
        insert(recycler, file);
        return;
    }
    unlink(file->path);
    free(file);
    fault_point("recycler.deleted");
}

void recycler_delete_some(struct recycler *recycler) {
    pthread_mutex_lock(&recycler->deleting);
    delete_some(recycler);
    pthread_mutex_unlock(&recycler->deleting);
}

void recycler_delete_all(struct recycler *recycler, struct progress_hook progress) {
    pthread_mutex_lock(&recycler->deleting);
    while (recycler_usage(recycler).files) {
        delete_some(recycler);
        progress.report(progress.context, 0);
    }
    pthread_mutex_unlock(&recycler->deleting);
}

struct recycler_usage recycler_usage(struct recycler *recycler) {
    pthread_mutex_lock(&recycler->lock);
    struct recycler_usage usage = recycler->usage;
    pthread_mutex_unlock(&recycler->lock);
    return usage;
}
