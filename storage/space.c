#include "storage/space.h"

#include "protocol/base/util.h"
#include "storage/io/recycler.h"
#include "storage/store.h"

enum {
    PAGE_ON_DISK_BYTES = 104 << 10, /* the most that a page of the buffer becomes */
    /* A row needs room twice: for itself, and for the reserve that grows with level 0. */
    ROOM_PER_PAGE = 2 * PAGE_ON_DISK_BYTES,
    SLACK_BYTES = 256 << 10, /* for small files, and for the file system's own use */
    DOUBT_NS = 200 * 1000 * 1000,
};
#define PLENTY_BYTES (UINT64_C(1) << 60)

static void sample(struct store *store, bool changed) {
    struct storage *storage = store->storage;
    struct space_account *space = &store->space;
    pthread_mutex_lock(&storage->sample_lock);
    uint64_t now_ns = monotonic_ns();
    struct disk_space disk = disk_space(directory_of_model(&storage->directory, store->name).text);
    struct sst_usage usage = sst_registry_usage(store->registry);
    uint64_t recycled_bytes = recycler_usage(sst_registry_recycler(store->registry)).bytes;
    struct holder_totals holders = holders_totals(&store->holders);
    pthread_mutex_lock(&storage->lock);
    space->debts_waived &= holders.last_serial == space->holders.last_serial;
    space->holders = holders;
    space->used_bytes = usage.referenced_bytes + recycled_bytes;
    space->files = usage.files;
    space->disk = disk;
    space->sampled_ns = now_ns;
    struct store *other;
    TAILQ_FOREACH(other, &storage->stores, turn) {
        if (other->space.disk.device == disk.device)
            other->space.disk = disk;
    }
    if (changed) {
        space->changes++;
        space->doubt_until_ns = now_ns + DOUBT_NS;
        storage_announce(storage);
    }
    pthread_mutex_unlock(&storage->lock);
    pthread_mutex_unlock(&storage->sample_lock);
}

void space_sample(struct store *store) {
    sample(store, false);
}

void space_update(struct store *store) {
    sample(store, true);
    storage_wake_refused(store->storage);
}

/* ---- The account ---- */

/* Each level keeps more back than the one before it. */
enum kept_back { KEEP_NOTHING, KEEP_MANIFESTS, KEEP_RESERVE };

static uint64_t pending_bytes(const struct store *store) {
    return (uint64_t)(store->backlog.pages + store->backlog.reserved_pages) * PAGE_ON_DISK_BYTES;
}

/* All of level 0 may fall into one key range. Half a range more is for the next holder. */
static uint64_t reserve_bytes(const struct store *store) {
    const struct level_sizes *levels = &store->levels;
    uint64_t live = store->space.live_bytes, pending = pending_bytes(store);
    uint64_t range = min_u64(levels->largest_range + levels->bytes[0], live);
    return max_u64(range, levels->largest_level0_file) + pending +
           min_u64(levels->largest_range, live) / 2;
}

static uint64_t needed_bytes(const struct store *store, enum kept_back kept) {
    const struct space_account *space = &store->space;
    if (store->is_private)
        return 0;
    uint64_t bytes = store->reclaim.claimed_bytes;
    for (enum compaction_kind kind = 0; kind < COMPACTION_KINDS; kind++)
        bytes += store->compactions[kind].running.most_bytes;
    /* Rows that cannot be written must not keep the reclaimer from making room for them. */
    if (kept > KEEP_NOTHING || store->writing.error.status == EMBC_OK)
        bytes += pending_bytes(store);
    if (kept >= KEEP_MANIFESTS)
        bytes += 2 * space->manifest_bytes;
    if (kept >= KEEP_RESERVE)
        bytes += space->staging_bytes + reserve_bytes(store) + space->checkpoint_debt +
                 (space->debts_waived ? 0 : space->holders.debt_bytes);
    return bytes;
}

static uint64_t less(uint64_t bytes, uint64_t taken) {
    return bytes - min_u64(bytes, taken);
}

static bool shares_disk(const struct store *a, const struct store *b) {
    return a->space.disk.device == b->space.disk.device;
}

static uint64_t left_of_disk(const struct store *store, enum kept_back kept) {
    uint64_t needed = (uint64_t)kept * SLACK_BYTES;
    const struct store *other;
    TAILQ_FOREACH(other, &store->storage->stores, turn) {
        needed += shares_disk(store, other) ? needed_bytes(other, kept) : 0;
    }
    return less(min_u64(store->space.disk.free_bytes, PLENTY_BYTES), needed);
}

static uint64_t left_of_limit(const struct store *store, enum kept_back kept) {
    uint64_t limit = store->storage->limits.model_bytes;
    uint64_t needed = store->space.used_bytes + needed_bytes(store, kept);
    return limit ? less(limit, needed + (uint64_t)kept * SLACK_BYTES) : PLENTY_BYTES;
}

static uint64_t left(const struct store *store, enum kept_back kept) {
    return min_u64(left_of_disk(store, kept), left_of_limit(store, kept));
}

/* It may pass storage.model_limit, or a model that is over a lowered limit could not shrink. */
uint64_t space_spare_bytes(const struct store *store) {
    return left_of_disk(store, KEEP_NOTHING);
}

enum space_pressure space_pressure(const struct store *store) {
    if (store->is_private)
        return SPACE_AMPLE;
    uint64_t room = left(store, KEEP_RESERVE);
    if (room < ROOM_PER_PAGE)
        return SPACE_EXHAUSTED;
    return room < level_bytes(&store->levels, 0, LEVEL_COUNT) / 6 + 2 * ROOM_PER_PAGE ? SPACE_SHORT
                                                                                      : SPACE_AMPLE;
}

static uint64_t capture_bytes(const struct store *store) {
    return 4 * (store->levels.bytes[0] + store->levels.largest_range);
}

/* An ordinary put makes the batch writer capture an open checkpoint, whose remaining rows then go
 * into files that nothing can shrink until it ends. So that needs room for all of them, with their
 * debt. On a disk with less, the checkpoint goes first. */
uint64_t space_room_bytes(const struct store *store) {
    const struct store_checkpoint *checkpoint = &store->checkpoint;
    uint64_t room = left(store, KEEP_RESERVE);
    if (!checkpoint->number || checkpoint->yields)
        return room;
    uint64_t most =
        min_u64(checkpoint->manifest.live_bytes, 2 * store->storage->limits.cache_bytes);
    return less(room, 3 * less(most, checkpoint->put_bytes) +
                          (checkpoint->captured ? 0 : capture_bytes(store)));
}

bool space_wants_level0_empty(const struct store *store) {
    return store->levels.bytes[0] > store->levels.largest_range / 4 + SLACK_BYTES &&
           left(store, KEEP_RESERVE) < capture_bytes(store);
}

static bool is_at_rest(const struct store *store) {
    for (enum compaction_kind kind = 0; kind < COMPACTION_KINDS; kind++)
        if (store->compactions[kind].running.output)
            return false;
    return !store->finishing && reclaimer_is_spent(store);
}

static uint64_t room_for(const struct store *store, bool for_checkpoint) {
    if (!for_checkpoint && !store->checkpoint.yields)
        return space_room_bytes(store);
    uint64_t room = left(store, KEEP_RESERVE);
    if (room >= ROOM_PER_PAGE || !is_at_rest(store) || pending_bytes(store))
        return room;
    /* Other stores may still be able to make room. */
    const struct store *other;
    TAILQ_FOREACH(other, &store->storage->stores, turn) {
        if (shares_disk(store, other) && left_of_disk(store, KEEP_RESERVE) < ROOM_PER_PAGE &&
            !is_at_rest(other))
            return room;
    }
    return left(store, KEEP_MANIFESTS);
}

uint32_t space_room_pages(const struct store *store, bool for_checkpoint) {
    return (uint32_t)min_u64(room_for(store, for_checkpoint) / ROOM_PER_PAGE, UINT32_MAX);
}

uint32_t space_most_batch_pages(const struct store *store) {
    uint64_t limit = store->storage->limits.model_bytes;
    uint64_t bytes = min_u64(store->space.disk.free_bytes, limit ? limit : PLENTY_BYTES);
    return (uint32_t)min_u64(max_u64(bytes / 16 / WRITEBACK_PAGE_BYTES, 8), UINT32_MAX);
}

/* ---- Health ---- */

static bool has_settled(const struct store *store) {
    bool writing = store->backlog.reserved_pages || !STAILQ_EMPTY(&store->backlog.sealed);
    return is_at_rest(store) && (!writing || store->writing.error.status != EMBC_OK) &&
           store->space.sampled_ns >= store->space.doubt_until_ns;
}

embc_status space_health(const struct store *store, embc_error *error) {
    enum kept_back kept = store->checkpoint.number ? KEEP_MANIFESTS : KEEP_RESERVE;
    if (store->is_private || left(store, kept) >= ROOM_PER_PAGE || !has_settled(store))
        return EMBC_OK;
    const struct storage *storage = store->storage;
    if (left_of_limit(store, kept) < ROOM_PER_PAGE)
        return FAIL(error, EMBC_LIMIT,
                    "model \"%s\" has reached storage.model_limit, which is %s: its files take %s, "
                    "and it keeps the rest free for compaction; raise the limit, or drop a "
                    "snapshot or a table",
                    store->name, size_text(storage->limits.model_bytes).text,
                    size_text(store->space.used_bytes).text);
    const struct store *other;
    TAILQ_FOREACH(other, &storage->stores, turn) {
        if (shares_disk(store, other) && !has_settled(other))
            return EMBC_OK;
    }
    return FAIL(error, EMBC_IO,
                "cannot write to %s: No space left on device (%s is free, and kept for compaction)",
                directory_of_model(&storage->directory, store->name).text,
                size_text(store->space.disk.free_bytes).text);
}
