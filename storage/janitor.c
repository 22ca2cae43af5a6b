/* The janitor deletes the recycled files that new ones will not soon take the place of. It pauses
 * for twice as long as each deletion took, which leaves the disk to reads and writes. */
#include "storage/store.h"

#include "protocol/base/util.h"
#include "storage/io/recycler.h"

/* A level-0 compaction frees about as much as the files before the next one take: LEVEL0_TRIGGER
 * files of a little over half the write-back buffer. No more than that is worth keeping. Nor may
 * recycled files make a model take more of the disk than it has needed before. */
static bool has_too_many(struct store *store, uint64_t free_bytes) {
    struct sst_usage used = sst_registry_usage(store->registry);
    struct recycler_usage recycled = recycler_usage(sst_registry_recycler(store->registry));
    uint64_t soon_taken = LEVEL0_TRIGGER * store->storage->options.write_buffer_bytes * 5 / 8;
    uint64_t limit = min_u64(min_u64(soon_taken, used.referenced_bytes / 8), free_bytes);
    limit = min_u64(limit, used.peak_bytes - used.referenced_bytes + 1);
    return recycled.orphans || (recycled.files && recycled.bytes >= limit);
}

void janitor_wake(void *argument) {
    struct storage *storage = argument;
    pthread_mutex_lock(&storage->lock);
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
}

static struct store *next_store(struct storage *storage) {
    pthread_mutex_unlock(&storage->lock);
    uint64_t free_bytes = disk_free_bytes(storage->directory.path);
    pthread_mutex_lock(&storage->lock);
    struct store *store;
    TAILQ_FOREACH(store, &storage->stores, turn) {
        if (!store->closing && has_too_many(store, free_bytes))
            break;
    }
    return store;
}

void *janitor_main(void *argument) {
    struct storage *storage = argument;
    pthread_setname_np(pthread_self(), "embc-janitor");
    pthread_mutex_lock(&storage->lock);
    while (!storage->stopping) {
        struct store *store = next_store(storage);
        if (!store) {
            if (!storage->stopping)
                storage_wait(storage, UINT64_MAX);
            continue;
        }
        store_enter(store);
        pthread_mutex_unlock(&storage->lock);
        uint64_t began_ns = monotonic_ns();
        recycler_delete_some(sst_registry_recycler(store->registry));
        uint64_t until_ns = began_ns + 3 * (monotonic_ns() - began_ns);
        pthread_mutex_lock(&storage->lock);
        store_leave(store);
        while (!storage->stopping && monotonic_ns() < until_ns)
            storage_wait(storage, until_ns);
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}
