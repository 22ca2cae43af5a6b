#include "storage/io/descriptor_cache.h"

#include "protocol/base/util.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MOST_OPEN = 16384 };

void descriptor_cache_init(struct descriptor_cache *cache) {
    struct rlimit limit = {.rlim_cur = 1024};
    getrlimit(RLIMIT_NOFILE, &limit);
    cache->open_count = 0;
    cache->open_limit = min_u64(limit.rlim_cur / 4, MOST_OPEN);
    pthread_mutex_init(&cache->lock, NULL);
    TAILQ_INIT(&cache->idle);
}

void descriptor_cache_destroy(struct descriptor_cache *cache) {
    assert(cache->open_count == 0);
    pthread_mutex_destroy(&cache->lock);
}

bool descriptor_cache_has_room(struct descriptor_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    bool has_room = cache->open_count < cache->open_limit || !TAILQ_EMPTY(&cache->idle);
    pthread_mutex_unlock(&cache->lock);
    return has_room;
}

static void evict(struct descriptor_cache *cache, struct cached_descriptor *descriptor) {
    TAILQ_REMOVE(&cache->idle, descriptor, idle);
    close(descriptor->number);
    descriptor->number = -1;
    cache->open_count--;
}

int descriptor_acquire(struct descriptor_cache *cache, struct cached_descriptor *descriptor) {
    pthread_mutex_lock(&cache->lock);
    if (descriptor->number < 0) {
        while (cache->open_count >= cache->open_limit && !TAILQ_EMPTY(&cache->idle))
            evict(cache, TAILQ_FIRST(&cache->idle));
        int flags = descriptor->flags | O_CLOEXEC;
        descriptor->number = open(descriptor->path, flags | O_NOATIME, 0600);
        if (descriptor->number < 0 && errno == EPERM) /* only the file's owner may use O_NOATIME */
            descriptor->number = open(descriptor->path, flags, 0600);
        cache->open_count += descriptor->number >= 0;
        descriptor->flags &= ~O_CREAT;
    } else if (!descriptor->users) {
        TAILQ_REMOVE(&cache->idle, descriptor, idle);
    }
    int result = descriptor->number < 0 ? -errno : descriptor->number;
    descriptor->users += result >= 0;
    pthread_mutex_unlock(&cache->lock);
    return result;
}

void descriptor_release(struct descriptor_cache *cache, struct cached_descriptor *descriptor) {
    pthread_mutex_lock(&cache->lock);
    assert(descriptor->users > 0);
    if (--descriptor->users == 0)
        TAILQ_INSERT_TAIL(&cache->idle, descriptor, idle);
    pthread_mutex_unlock(&cache->lock);
}

void descriptor_close(struct descriptor_cache *cache, struct cached_descriptor *descriptor) {
    pthread_mutex_lock(&cache->lock);
    assert(descriptor->users == 0);
    int number = descriptor->number;
    if (number >= 0) {
        TAILQ_REMOVE(&cache->idle, descriptor, idle);
        cache->open_count--;
    }
    pthread_mutex_unlock(&cache->lock);
    /* The last close of a deleted file frees its blocks, which is too slow to do under the lock. */
    if (number >= 0)
        close(number);
}
