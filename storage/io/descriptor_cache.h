/* An LRU cache of file descriptors, so that any number of SST files can be open under the process's
 * limit. A descriptor that nobody is using may be closed, and is opened again by its path when it
 * is next needed. Any thread may call. */
#ifndef EMBC_STORAGE_IO_DESCRIPTOR_CACHE_H
#define EMBC_STORAGE_IO_DESCRIPTOR_CACHE_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

/* Begin with `path` and `flags` set, `number` -1, and the rest 0. */
struct cached_descriptor {
    const char *path;
    int flags; /* for open(). O_CREAT applies only the first time. */
    /* Under the cache's lock. */
    int number; /* -1 while it is closed */
    unsigned users;
    TAILQ_ENTRY(cached_descriptor) idle;
};

struct descriptor_cache {
    pthread_mutex_t lock;
    TAILQ_HEAD(, cached_descriptor) idle; /* open with no users; least recently used first */
    uint64_t open_count, open_limit;
};

/* The cache's limit is a quarter of the process's, which leaves the rest for clients. */
void descriptor_cache_init(struct descriptor_cache *);
void descriptor_cache_destroy(struct descriptor_cache *);

/* Whether one more descriptor can be opened within the limit. descriptor_acquire() never waits, and
 * goes over the limit if all are in use, so a thread that has one should ask before taking more. */
bool descriptor_cache_has_room(struct descriptor_cache *);

/* Returns a descriptor that stays open until descriptor_release(), or minus an errno value. */
int descriptor_acquire(struct descriptor_cache *, struct cached_descriptor *);
void descriptor_release(struct descriptor_cache *, struct cached_descriptor *);
/* Closes it for good. It must have no users. */
void descriptor_close(struct descriptor_cache *, struct cached_descriptor *);

#endif
