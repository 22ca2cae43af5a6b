#include "storage/compactor.h"

#include "protocol/base/fault.h"
#include "protocol/base/util.h"
#include "storage/store.h"

struct compaction_job {
    struct store *store;
    struct compaction_state *state;
};

static struct compaction next_compaction(const struct store *store, enum compaction_kind kind) {
    const struct compaction_state *other =
        &store->compactions[kind == COMPACT_LEVEL0 ? COMPACT_BOTTOMMOST : COMPACT_LEVEL0];
    return pick_compaction(&store->levels, kind, &other->running);
}

/* Its inputs may stay for a commit or a snapshot, so all of its output must fit. */
static bool can_start(const struct store *store, enum compaction_kind kind, uint64_t *until_ns) {
    struct compaction compaction = next_compaction(store, kind);
    return compaction.output && !store->reclaim.running &&
           compaction.most_bytes <= space_room_bytes(store) &&
           retry_is_due(&store->compactions[kind].retry, until_ns);
}

bool compactor_lacks_room(const struct store *store) {
    return !store->compactions[COMPACT_LEVEL0].running.output &&
           next_compaction(store, COMPACT_LEVEL0).most_bytes > space_room_bytes(store);
}

/* A compaction that keeps failing holds nothing up. */
static bool sets_the_pace(const struct compaction_state *state) {
    return state->running.output && state->retry.error.status == EMBC_OK;
}

/* The bytes that may have been put since a compaction began, so that it ends before the next one is
 * due. Each kind has a head start, which lets puts go on while the compaction opens its inputs.
 *
 * - Bottommost: a 32nd of its input, and then one byte for every three that it has read. The key
 *   range whose turn it is gives up about half of what is read, so the newer levels shrink.
 * - Level 0: the next is due after LEVEL0_TRIGGER files, each of half the write-back buffer. An
 *   eighth of that is the head start, and the rest comes in step with the share that is done. */
static uint64_t allowance(const struct store *store, enum compaction_kind kind) {
    const struct compaction_state *state = &store->compactions[kind];
    if (kind == COMPACT_BOTTOMMOST)
        return state->running.input_bytes / 32 + state->read_bytes / 3;
    double done = (double)state->read_bytes / (double)(state->running.input_bytes + 1);
    uint64_t file_bytes = store->storage->options.write_buffer_bytes / 2;
    return (uint64_t)((0.125 + done) * LEVEL0_TRIGGER * (double)file_bytes);
}

bool compactor_holds_puts(const struct store *store) {
    for (enum compaction_kind kind = 0; kind < COMPACTION_KINDS; kind++)
        if (sets_the_pace(&store->compactions[kind]) &&
            store->compactions[kind].put_bytes > allowance(store, kind))
            return true;
    return false;
}

/* These limits are wider than those on puts, so that only checkpoints reach them: twice the
 * allowance and the buffer during a bottommost compaction, a head start of two thirds of the
 * trigger during a level-0 one, and twice the trigger while that waits for its thread. */
bool compactor_holds_files(const struct store *store) {
    const struct compaction_state *level0 = &store->compactions[COMPACT_LEVEL0],
                                  *bottommost = &store->compactions[COMPACT_BOTTOMMOST];
    uint64_t buffer_bytes = store->storage->options.write_buffer_bytes;
    if (sets_the_pace(bottommost) &&
        bottommost->added_bytes > 2 * (allowance(store, COMPACT_BOTTOMMOST) + buffer_bytes))
        return true;
    if (level0->retry.error.status != EMBC_OK)
        return false;
    if (!level0->running.output) {
        bool reclaiming = store->reclaim.busy && !store->checkpoint.captured;
        return store->levels.level0_files >= 2 * LEVEL0_TRIGGER &&
               store->levels.first_avoided > 1 && (reclaiming || !compactor_lacks_room(store));
    }
    return level0->added_files > LEVEL0_TRIGGER * 2 / 3 + LEVEL0_TRIGGER * level0->read_bytes /
                                                              (level0->running.input_bytes + 1);
}

static void count_bytes(void *context, uint64_t bytes) {
    struct compaction_job *job = context;
    struct store *store = job->store;
    struct storage *storage = store->storage;
    store->progress++;
    fault_point("compaction.reading");
    pthread_mutex_lock(&storage->lock);
    bool held_puts = compactor_holds_puts(store), held_files = compactor_holds_files(store);
    job->state->read_bytes += bytes;
    if (held_files && !compactor_holds_files(store))
        storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    if (held_puts)
        storage_wake(storage);
}

static void compact_store(struct store *store, enum compaction_kind kind) {
    struct storage *storage = store->storage;
    struct compaction_state *state = &store->compactions[kind];
    struct compaction compaction = next_compaction(store, kind);
    *state = (struct compaction_state){.running = compaction, .retry = state->retry};
    struct watermarks watermarks;
    embc_error error = {0};
    uint64_t began_ns = monotonic_ns();
    if (store_copy_watermarks(store, &watermarks)) {
        storage_announce(storage);
        pthread_mutex_unlock(&storage->lock);
        struct compaction_job job = {store, state};
        database_compact(store->database, &compaction, &watermarks,
                         (struct progress_hook){count_bytes, &job}, &error);
        fault_point("compaction.done");
        store_update_levels(store);
        space_update(store);
        watermarks_free(&watermarks);
        pthread_mutex_lock(&storage->lock);
    } else {
        (void)FAIL_NO_MEMORY(&error, "a compaction");
    }
    state->running = (struct compaction){0};
    store_note_compaction(store, &state->retry, &error, began_ns);
    pthread_mutex_unlock(&storage->lock);
    storage_wake(storage);
    pthread_mutex_lock(&storage->lock);
}

static bool can_reclaim(const struct store *store, uint64_t *until_ns) {
    return !store->compactions[COMPACT_LEVEL0].running.output &&
           !can_start(store, COMPACT_LEVEL0, until_ns) && reclaimer_is_due(store, until_ns);
}

static struct store *next_store(struct storage *storage, enum compaction_kind kind,
                                bool *to_reclaim, uint64_t *until_ns) {
    struct store *store;
    TAILQ_FOREACH(store, &storage->stores, turn) {
        if (store->closing || store->switching || store->is_private)
            continue;
        *to_reclaim = kind == COMPACT_BOTTOMMOST && can_reclaim(store, until_ns);
        if (*to_reclaim || can_start(store, kind, until_ns))
            break;
    }
    return store;
}

void *compactor_main(void *argument) {
    const struct compactor *compactor = argument;
    struct storage *storage = compactor->storage;
    pthread_setname_np(pthread_self(), "embc-compactor");
    pthread_mutex_lock(&storage->lock);
    while (!storage->stopping) {
        uint64_t until_ns = UINT64_MAX;
        bool to_reclaim;
        struct store *store = next_store(storage, compactor->kind, &to_reclaim, &until_ns);
        if (!store) {
            storage_wait(storage, until_ns);
            continue;
        }
        store_enter(store);
        if (to_reclaim)
            reclaimer_step(store);
        else
            compact_store(store, compactor->kind);
        store_leave(store);
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}
