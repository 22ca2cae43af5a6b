/* The janitor deletes the spare files that are more than new runs will soon take. It leaves the
 * disk to others for two thirds of the time. */
#include "storage/state.h"

#include "protocol/base/util.h"

/* A young merge frees about as much as the runs before the next one take. Spares must not make the
 * model take more of the disk than it has had to before. */
static bool has_too_many(struct store *store, uint64_t room_bytes) {
    struct runs_usage usage = runs_usage(store->runs);
    uint64_t soon_taken = YOUNG_RUNS * store->storage->options.write_buffer_bytes * 5 / 8;
    uint64_t limit = min_u64(min_u64(soon_taken, usage.held_bytes / 8), room_bytes);
    limit = min_u64(limit, usage.most_held_bytes - usage.held_bytes + 1);
    return usage.has_leftovers || (usage.has_spares && usage.spare_bytes >= limit);
}

void janitor_wake(void *argument) {
    struct storage *storage = argument;
    pthread_mutex_lock(&storage->lock);
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
}

static struct store *next_store(struct storage *storage) {
    pthread_mutex_unlock(&storage->lock);
    uint64_t room_bytes = disk_room(storage->directory.path);
    pthread_mutex_lock(&storage->lock);
    struct store *store;
    TAILQ_FOREACH(store, &storage->stores, turn) {
        if (!store->closing && has_too_many(store, room_bytes))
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
        runs_trim(store->runs);
        uint64_t until_ns = began_ns + 3 * (monotonic_ns() - began_ns);
        pthread_mutex_lock(&storage->lock);
        store_leave(store);
        while (!storage->stopping && monotonic_ns() < until_ns)
            storage_wait(storage, until_ns);
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}
