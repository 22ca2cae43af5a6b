/* What is wrong with a store, for the engine and for those who watch it. */
#include "storage/store.h"

#include "protocol/base/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static embc_status health_of(const struct store *store, embc_error *error) {
    if (retry_is_failing(&store->writing))
        return FAIL(error, store->writing.error.status, "%s", store->writing.error.message);
    return space_health(store, error);
}

embc_status store_health(struct store *store, embc_error *error) {
    pthread_mutex_lock(&store->storage->lock);
    embc_status status = health_of(store, error);
    pthread_mutex_unlock(&store->storage->lock);
    return status;
}

embc_status storage_health(struct storage *storage, embc_error *error) {
    embc_status status = EMBC_OK;
    const struct store *store;
    pthread_mutex_lock(&storage->lock);
    TAILQ_FOREACH(store, &storage->stores, turn) {
        if (status == EMBC_OK && !store->closing)
            status = health_of(store, error);
    }
    pthread_mutex_unlock(&storage->lock);
    return status;
}

void store_retry(struct store *store) {
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    if (retry_is_failing(&store->writing))
        retry_at_once(&store->writing);
    if (space_pressure(store) != SPACE_AMPLE) {
        store->space.doubt_until_ns = max_u64(store->space.doubt_until_ns, monotonic_ns());
        store->space.changes++;
        storage->next_sample_ns = 0;
    }
    storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
}

static bool compaction_is_failing(const struct store *store) {
    bool failing = store->levels.unreadable_file || store->reclaim.retry.error.status != EMBC_OK;
    for (enum compaction_kind kind = 0; kind < COMPACTION_KINDS; kind++)
        failing |= store->compactions[kind].retry.error.status != EMBC_OK &&
                   pick_compaction(&store->levels, kind, &(struct compaction){0}).output;
    return failing && store->compaction_error.status != EMBC_OK;
}

/* A stat has little room for text, and the end of a path says the most. */
static void shorten_paths(const struct store *store, char *text) {
    struct path prefix = path_of("%s/", store->storage->directory.path);
    size_t length = strlen(prefix.text);
    for (char *at; length > 2 && (at = strstr(text, prefix.text)); text = at)
        memmove(at, at + length, strlen(at + length) + 1);
}

static struct store_status status_of(const struct store *store) {
    const struct space_account *space = &store->space;
    struct store_status status = {
        .disk_bytes = space->used_bytes,
        .files = space->files,
        .live_bytes = space->live_bytes == LIVE_BYTES_UNKNOWN ? 0 : space->live_bytes,
        .pending_compaction_bytes = pending_compaction_bytes(&store->levels),
        .failed_compactions = store->failed_compactions,
        .space_short = space_pressure(store) != SPACE_AMPLE,
        .compaction_failing = compaction_is_failing(store),
    };
    status.writes_failing = health_of(store, &status.cause) != EMBC_OK;
    if (status.writes_failing) {
        status.trouble = status.cause.status == EMBC_LIMIT ? TROUBLE_LIMIT : TROUBLE_DISK;
    } else if (status.compaction_failing) {
        status.trouble = TROUBLE_COMPACTION;
        error_set(&status.cause, store->compaction_error.status, "compaction fails: %s",
                  store->compaction_error.message);
    } else if (status.space_short) {
        status.trouble = TROUBLE_SPACE_SHORT;
        error_set(&status.cause, EMBC_IO, "model \"%s\" is short of disk space: it takes %s",
                  store->name, size_text(space->used_bytes).text);
    }
    shorten_paths(store, status.cause.message);
    if (store->levels.unreadable_file)
        snprintf(status.failing_file, sizeof status.failing_file, "%06" PRIu64 ".sst",
                 store->levels.unreadable_file);
    return status;
}

struct store_status store_status(struct store *store) {
    pthread_mutex_lock(&store->storage->lock);
    struct store_status status = status_of(store);
    pthread_mutex_unlock(&store->storage->lock);
    return status;
}

struct store_status storage_worst_status(struct storage *storage) {
    struct store_status worst = {0};
    const struct store *store;
    pthread_mutex_lock(&storage->lock);
    TAILQ_FOREACH(store, &storage->stores, turn) {
        struct store_status status = status_of(store);
        if (status.trouble > worst.trouble && !store->closing)
            worst = status;
    }
    pthread_mutex_unlock(&storage->lock);
    return worst;
}
