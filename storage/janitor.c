/* The janitor samples the free space, which other programs change too. And it deletes the recycled
 * files that new ones will not soon take the place of. Unless space is short, it then pauses for
 * twice as long as the deletion took, which leaves the disk to reads and writes. */
#include "storage/store.h"

#include "protocol/base/util.h"
#include "storage/io/recycler.h"

#include <unistd.h>

#define BALLAST_BYTES (2 * MIB)
#define SAMPLE_PAUSE_NS UINT64_C(500000000)
#define SHORT_SAMPLE_PAUSE_NS UINT64_C(50000000)

/* A level-0 compaction frees about as much as the files before the next one take: LEVEL0_TRIGGER
 * files of a little over half the write-back buffer. No more than that is worth keeping. Nor may
 * recycled files make a model take more of the disk than it has needed before. */
static bool has_too_many(struct store *store) {
    uint64_t free_bytes = space_pressure(store) == SPACE_AMPLE ? space_room_bytes(store) : 0;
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

void janitor_drop_ballast(struct storage *storage) {
    int descriptor = atomic_exchange(&storage->ballast, -1);
    if (descriptor >= 0)
        close(descriptor);
}

static void sample_directory(struct storage *storage, bool is_short) {
    const char *path = storage->directory.path;
    storage->free_bytes = disk_space(path).free_bytes;
    if (storage->ballast < 0 && !is_short && storage->free_bytes > 3 * BALLAST_BYTES)
        storage->ballast = disk_set_aside(path, BALLAST_BYTES);
}

static struct store *sampled_before(struct storage *storage, uint64_t time_ns) {
    struct store *store;
    TAILQ_FOREACH(store, &storage->stores, turn) {
        if (!store->closing && store->space.sampled_ns < time_ns)
            break;
    }
    return store;
}

static bool any_is_short(const struct storage *storage) {
    const struct store *store;
    TAILQ_FOREACH(store, &storage->stores, turn) {
        if (space_pressure(store) != SPACE_AMPLE)
            return true;
    }
    return false;
}

static void sample_all(struct storage *storage) {
    uint64_t began_ns = monotonic_ns();
    bool is_short = any_is_short(storage);
    storage->next_sample_ns = began_ns + (is_short ? SHORT_SAMPLE_PAUSE_NS : SAMPLE_PAUSE_NS);
    pthread_mutex_unlock(&storage->lock);
    sample_directory(storage, is_short);
    pthread_mutex_lock(&storage->lock);
    for (struct store *store; (store = sampled_before(storage, began_ns));) {
        store->workers++; /* not store_enter(), which would cost the store its turn */
        pthread_mutex_unlock(&storage->lock);
        space_sample(store);
        pthread_mutex_lock(&storage->lock);
        store_leave(store);
    }
    pthread_mutex_unlock(&storage->lock);
    storage_wake_refused(storage);
    pthread_mutex_lock(&storage->lock);
}

static struct store *next_store(struct storage *storage) {
    struct store *store;
    TAILQ_FOREACH(store, &storage->stores, turn) {
        if (!store->closing && has_too_many(store))
            break;
    }
    return store;
}

/* Returns the time before which no more should be deleted. */
static uint64_t delete_some(struct store *store) {
    struct storage *storage = store->storage;
    bool is_short = space_pressure(store) != SPACE_AMPLE;
    store_enter(store);
    pthread_mutex_unlock(&storage->lock);
    uint64_t began_ns = monotonic_ns();
    recycler_delete_some(sst_registry_recycler(store->registry));
    uint64_t until_ns = is_short ? 0 : began_ns + 3 * (monotonic_ns() - began_ns);
    space_update(store);
    pthread_mutex_lock(&storage->lock);
    store_leave(store);
    return until_ns;
}

void *janitor_main(void *argument) {
    struct storage *storage = argument;
    uint64_t pause_until_ns = 0;
    pthread_setname_np(pthread_self(), "embc-janitor");
    pthread_mutex_lock(&storage->lock);
    while (!storage->stopping) {
        uint64_t now_ns = monotonic_ns();
        struct store *store = next_store(storage);
        if (now_ns >= storage->next_sample_ns)
            sample_all(storage);
        else if (store && now_ns >= pause_until_ns)
            pause_until_ns = delete_some(store);
        else
            storage_wait(storage,
                         min_u64(storage->next_sample_ns, store ? pause_until_ns : UINT64_MAX));
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}
