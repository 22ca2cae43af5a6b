/* The mergers, and the back pressure that keeps rows from coming faster than they merge. */
#include "storage/state.h"

#include "protocol/base/fault.h"
#include "protocol/base/util.h"

#include <stdlib.h>

struct job {
    struct store *store;
    struct merging *merging;
    bool forced;
};

static struct merge next_merge(const struct store *store, enum merge_kind kind) {
    const struct merging *other = &store->merging[kind == MERGE_YOUNG ? MERGE_FULL : MERGE_YOUNG];
    return shape_next_merge(&store->shape, kind, &other->merge, store->merging[kind].forced);
}

/* A merge that fails holds nothing up. */
static bool sets_the_pace(const struct merging *merging) {
    return merging->merge.output && merging->setback.error.status == EMBC_OK;
}

/* The bytes that may have come since a merge began, for it to end before the next is due. */
static uint64_t allowance(const struct store *store, enum merge_kind kind) {
    const struct merging *merging = &store->merging[kind];
    if (kind == MERGE_FULL)
        return merging->merge.input_bytes / 32 + merging->read_bytes / 3;
    double done = (double)merging->read_bytes / (double)(merging->merge.input_bytes + 1);
    uint64_t run_bytes = store->storage->options.write_buffer_bytes / 2;
    return (uint64_t)((0.125 + done) * YOUNG_RUNS * (double)run_bytes);
}

bool merger_holds_puts(const struct store *store) {
    for (enum merge_kind kind = 0; kind < MERGE_KINDS; kind++)
        if (sets_the_pace(&store->merging[kind]) &&
            store->merging[kind].put_bytes > allowance(store, kind))
            return true;
    return false;
}

bool merger_holds_runs(const struct store *store) {
    const struct merging *young = &store->merging[MERGE_YOUNG], *full = &store->merging[MERGE_FULL];
    uint64_t buffer_bytes = store->storage->options.write_buffer_bytes;
    if (sets_the_pace(full) &&
        full->added_bytes > 2 * (allowance(store, MERGE_FULL) + buffer_bytes))
        return true;
    if (young->setback.error.status != EMBC_OK)
        return false;
    if (!young->merge.output)
        return store->shape.new_runs >= 2 * YOUNG_RUNS;
    return young->added_runs >
           YOUNG_RUNS * 2 / 3 + YOUNG_RUNS * young->read_bytes / (young->merge.input_bytes + 1);
}

static void count_bytes(void *context, uint64_t bytes) {
    struct job *job = context;
    struct store *store = job->store;
    struct storage *storage = store->storage;
    store->progress++;
    fault_point("merge.reading");
    pthread_mutex_lock(&storage->lock);
    bool held_puts = merger_holds_puts(store), held_runs = merger_holds_runs(store);
    job->merging->read_bytes += bytes;
    if (held_runs && !merger_holds_runs(store))
        storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    if (held_puts)
        storage_wake(storage);
}

static embc_status run_merge(struct job *job, struct merge merge, const struct floors *floors,
                             embc_error *error) {
    struct store *store = job->store;
    const char *path = store->storage->directory.path;
    /* Its output is seldom under half of its input, and filling the disk would stop the writer. */
    uint64_t needed = merge.input_bytes / 2;
    if (!job->forced &&
        disk_room(path) < needed - min_u64(needed, runs_usage(store->runs).spare_bytes))
        return FAIL(error, EMBC_IO, "%s has no space left to merge %s", path,
                    size_text(merge.input_bytes).text);
    embc_status status =
        database_merge(store->database, &merge, floors, (struct progress){count_bytes, job}, error);
    fault_point("merge.done");
    store_update_shape(store);
    return status;
}

/* A merge that failed may have read for long, so the pause before the next grows with that. */
static void pause_after(struct setback *setback, uint64_t began_ns) {
    if (setback->retry_ns)
        setback->retry_ns += 10 * (monotonic_ns() - began_ns);
}

static void merge_store(struct store *store, enum merge_kind kind) {
    struct storage *storage = store->storage;
    struct merging *merging = &store->merging[kind];
    struct merge merge = next_merge(store, kind);
    bool forced = merging->forced;
    *merging = (struct merging){.merge = merge, .forced = forced, .setback = merging->setback};
    /* Rows that have expired since a cut began are still part of it. */
    bool cutting = store->cut.number && !store->cut.captured;
    struct floors floors;
    embc_error error = {0};
    uint64_t began_ns = monotonic_ns();
    if (floors_copy(&floors, cutting ? &store->cut.image.floors : &store->floors)) {
        storage_announce(storage);
        pthread_mutex_unlock(&storage->lock);
        run_merge(&(struct job){store, merging, forced}, merge, &floors, &error);
        free(floors.items);
        pthread_mutex_lock(&storage->lock);
    } else {
        (void)FAIL_NO_MEMORY(&error, "a merge");
    }
    merging->merge = (struct merge){0};
    merging->forced &= !forced;
    setback_note(&merging->setback, store, "compaction", &error);
    pause_after(&merging->setback, began_ns);
    pthread_mutex_unlock(&storage->lock);
    storage_wake(storage);
    pthread_mutex_lock(&storage->lock);
}

static struct store *next_store(struct storage *storage, enum merge_kind kind, uint64_t *until_ns) {
    struct store *store;
    TAILQ_FOREACH(store, &storage->stores, turn) {
        const struct merging *merging = &store->merging[kind];
        if (!store->closing && next_merge(store, kind).output &&
            (merging->forced || setback_over(&merging->setback, until_ns)))
            break;
    }
    return store;
}

void *merger_main(void *argument) {
    const struct merger *merger = argument;
    struct storage *storage = merger->storage;
    pthread_setname_np(pthread_self(), "embc-merger");
    pthread_mutex_lock(&storage->lock);
    while (!storage->stopping) {
        uint64_t until_ns = UINT64_MAX;
        struct store *store = next_store(storage, merger->kind, &until_ns);
        if (!store) {
            storage_wait(storage, until_ns);
            continue;
        }
        store_enter(store);
        merge_store(store, merger->kind);
        store_leave(store);
    }
    pthread_mutex_unlock(&storage->lock);
    return NULL;
}

static bool has_input(const struct shape *shape, enum merge_kind kind) {
    return kind == MERGE_YOUNG ? shape->new_runs : shape_bytes(shape, 1, LEVELS);
}

void merger_merge_all(struct store *store) {
    for (enum merge_kind kind = 0; kind < MERGE_KINDS; kind++) {
        struct merging *merging = &store->merging[kind];
        merging->forced = true;
        storage_announce(store->storage);
        while (merging->forced && has_input(&store->shape, kind))
            storage_wait(store->storage, UINT64_MAX);
        merging->forced = false;
    }
}
