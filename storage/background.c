/* What the background threads share: waiting for work, and taking turns among the stores. */
#include "storage/store.h"

#include "protocol/base/util.h"

void storage_wait(struct storage *storage, uint64_t until_ns) {
    struct timespec until = {(time_t)(until_ns / 1000000000), (long)(until_ns % 1000000000)};
    if (until_ns == UINT64_MAX)
        pthread_cond_wait(&storage->changed, &storage->lock);
    else
        pthread_cond_timedwait(&storage->changed, &storage->lock, &until);
}

void storage_announce(struct storage *storage) {
    pthread_cond_broadcast(&storage->changed);
}

void storage_wake(struct storage *storage) {
    if (storage->options.wake)
        storage->options.wake(storage->options.wake_context);
}

void storage_wake_refused(struct storage *storage) {
    if (atomic_exchange(&storage->refused, false))
        storage_wake(storage);
}

bool store_note_attempt(const struct store *store, struct retry *retry, const char *work,
                        const embc_error *outcome) {
    /* Closing a store stops its compactions, and that failure is not worth a log line. */
    return retry_note(retry, store->closing ? NULL : store->name, work, outcome);
}

/* One that failed may have read for long, so the next waits ten times as long as it took. That is
 * needless if a file was to blame, since the next goes round it. */
void store_note_compaction(struct store *store, struct retry *retry, const embc_error *outcome,
                           uint64_t began_ns) {
    store_note_attempt(store, retry, "compaction", outcome);
    if (outcome->status == EMBC_OK)
        return;
    store->failed_compactions++;
    if (outcome->status == EMBC_CORRUPT || !store->levels.unreadable_file ||
        store->compaction_error.status != EMBC_CORRUPT)
        store->compaction_error = *outcome;
    if (store->levels.first_avoided == LEVEL_COUNT)
        retry->retry_ns += 10 * (monotonic_ns() - began_ns);
}

/* Rows that have expired since a checkpoint began are still part of it. */
bool store_copy_watermarks(const struct store *store, struct watermarks *copy) {
    bool capturing = store->checkpoint.number && !store->checkpoint.captured;
    return watermarks_copy(copy,
                           capturing ? &store->checkpoint.manifest.watermarks : &store->watermarks);
}

void store_enter(struct store *store) {
    store->workers++;
    TAILQ_REMOVE(&store->storage->stores, store, turn);
    TAILQ_INSERT_TAIL(&store->storage->stores, store, turn);
}

void store_leave(struct store *store) {
    store->workers--;
    storage_announce(store->storage);
}

void store_update_levels(struct store *store) {
    struct level_sizes levels;
    pthread_mutex_lock(&store->levels_lock);
    database_level_sizes(store->database, &levels);
    pthread_mutex_lock(&store->storage->lock);
    store->levels = levels;
    pthread_mutex_unlock(&store->storage->lock);
    pthread_mutex_unlock(&store->levels_lock);
}

static void count_progress(void *store, uint64_t bytes) {
    (void)bytes;
    ((struct store *)store)->progress++;
}

struct progress_hook store_progress(struct store *store) {
    return (struct progress_hook){count_progress, store};
}
