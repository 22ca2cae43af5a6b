#include "storage/state.h"

#include "protocol/base/log.h"
#include "protocol/base/util.h"

#define FIRST_PAUSE_NS UINT64_C(10000000)
#define LONGEST_PAUSE_NS UINT64_C(1000000000)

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

bool setback_note(struct setback *setback, const struct store *store, const char *work,
                  const embc_error *outcome) {
    bool news = setback->error.status != outcome->status;
    setback->error = *outcome;
    if (outcome->status == EMBC_OK) {
        setback->pause_ns = setback->retry_ns = 0;
        if (news)
            log_line(LEVEL_INFO, "model \"%s\": %s works again", store->name, work);
        return news;
    }
    bool first = news;
    news |= ++setback->count == setback->sure_at;
    setback->pause_ns = min_u64(max_u64(2 * setback->pause_ns, FIRST_PAUSE_NS), LONGEST_PAUSE_NS);
    setback->retry_ns = monotonic_ns() + setback->pause_ns;
    if (first && !store->closing)
        log_line(LEVEL_ERROR, "model \"%s\": %s failed, and will be tried again: %s", store->name,
                 work, outcome->message);
    return news;
}

/* An attempt that is under way may fail of a fault that has cleared since, so it takes two. */
void setback_doubt(struct setback *setback) {
    setback->sure_at = setback->count + 2;
    setback->pause_ns = setback->retry_ns = 0;
}

bool setback_stands(const struct setback *setback) {
    return setback->error.status != EMBC_OK && setback->count >= setback->sure_at;
}

bool setback_over(const struct setback *setback, uint64_t *until_ns) {
    if (!setback->retry_ns || setback->retry_ns <= monotonic_ns())
        return true;
    *until_ns = min_u64(*until_ns, setback->retry_ns);
    return false;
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

void store_update_shape(struct store *store) {
    struct shape shape;
    pthread_mutex_lock(&store->shape_lock);
    database_shape(store->database, &shape);
    pthread_mutex_lock(&store->storage->lock);
    store->shape = shape;
    pthread_mutex_unlock(&store->storage->lock);
    pthread_mutex_unlock(&store->shape_lock);
}

static void count_progress(void *store, uint64_t bytes) {
    (void)bytes;
    ((struct store *)store)->progress++;
}

struct progress store_progress(struct store *store) {
    return (struct progress){count_progress, store};
}
