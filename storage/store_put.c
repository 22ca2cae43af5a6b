/* Reserving room for rows, and putting them. */
#include "storage/store.h"

#include "protocol/base/util.h"

static uint64_t checkpoint_of(const struct store *store, const struct store_write *write) {
    return write->for_checkpoint ? store->checkpoint.number : 0;
}

/* Rows in the buffer count for more than they will take on disk, and only there can they be
 * compacted. Ordinary ones stay during a checkpoint, since writing them would have it captured. */
static void seal_for_space(struct store *store, bool for_checkpoint) {
    if (for_checkpoint)
        writeback_seal_checkpoint(store->storage->buffer, &store->backlog);
    if (!store->checkpoint.number || (for_checkpoint && space_pressure(store) == SPACE_EXHAUSTED &&
                                      STAILQ_EMPTY(&store->backlog.sealed)))
        writeback_seal(store->storage->buffer, &store->backlog);
}

/* If a checkpoint's rows do not come, they may be waiting behind ordinary ones. */
static void yield_if_idle(struct store_checkpoint *checkpoint) {
    enum { PATIENCE_NS = 1000 * 1000 * 1000 };
    checkpoint->yields |=
        !checkpoint->ending && monotonic_ns() - checkpoint->active_ns > PATIENCE_NS;
}

static uint32_t reserve_pages(struct store *store, const struct store_write *write,
                              uint32_t pages) {
    bool for_checkpoint = checkpoint_of(store, write) != 0;
    if (!for_checkpoint && compactor_holds_puts(store))
        return 0;
    if (!for_checkpoint && store->checkpoint.number && space_room_pages(store, true))
        yield_if_idle(&store->checkpoint);
    uint32_t room = space_room_pages(store, for_checkpoint);
    if (!room && !store->backlog.reserved_pages)
        seal_for_space(store, for_checkpoint || store->checkpoint.yields);
    return writeback_reserve(store->storage->buffer, &store->backlog,
                             (uint32_t)min_u64(pages, room), write->background);
}

bool store_reserve(struct store *store, struct store_write *write) {
    struct storage *storage = store->storage;
    uint32_t page_rows = writeback_page_rows(write->largest_size);
    pthread_mutex_lock(&storage->lock);
    uint64_t sealed = store->backlog.sealed_count;
    write->private_pages =
        reserve_pages(store, write, (uint32_t)divide_up(write->count, page_rows));
    if (!write->private_pages)
        storage->refused = true;
    if (!write->private_pages && checkpoint_of(store, write))
        store->checkpoint.active_ns = monotonic_ns();
    if (sealed != store->backlog.sealed_count ||
        (write->private_pages && space_pressure(store) > store->reclaim.idle_pressure))
        storage_announce(storage);
    pthread_mutex_unlock(&storage->lock);
    write->count = (uint32_t)min_u64(write->count, (uint64_t)write->private_pages * page_rows);
    return write->count > 0;
}

static void put_page(struct store *store, const struct stored_row *rows, uint64_t count,
                     uint64_t checkpoint) {
    struct writeback *buffer = store->storage->buffer;
    struct backlog *backlog = &store->backlog;
    bool sealed = false;
    uint64_t bytes = 0;
    writeback_unreserve(buffer, backlog, 1);
    for (uint64_t i = 0; i < count; i++) {
        sealed |= writeback_put(buffer, backlog, &rows[i], checkpoint);
        bytes += sizeof *rows + rows[i].size;
    }
    if (checkpoint && count) {
        store->checkpoint.put_bytes += bytes;
        store->checkpoint.active_ns = monotonic_ns();
    }
    for (int kind = 0; !checkpoint && kind < COMPACTION_KINDS; kind++)
        store->compactions[kind].put_bytes += bytes;
    const struct write_batch *open = checkpoint ? backlog->open_for_checkpoint : backlog->open;
    if (open && open->pages >= space_most_batch_pages(store)) {
        (checkpoint ? writeback_seal_checkpoint : writeback_seal)(buffer, backlog);
        sealed = true;
    }
    if (sealed)
        storage_announce(store->storage);
}

void store_set_sequence(struct store *store, uint64_t sequence) {
    struct storage *storage = store->storage;
    pthread_mutex_lock(&storage->lock);
    if (store->backlog.open) {
        writeback_seal(storage->buffer, &store->backlog);
        storage_announce(storage);
    }
    store->backlog.sequence = sequence;
    pthread_mutex_unlock(&storage->lock);
}

/* A page's worth of rows goes in at a time, so it takes one of the reserved pages at most, and
 * readers do not wait long for the lock. */
void store_put(struct store *store, const struct store_write *write,
               const struct stored_row *rows) {
    struct storage *storage = store->storage;
    uint32_t page_rows = writeback_page_rows(write->largest_size);
    for (uint64_t page = 0, done = 0; page < write->private_pages; page++) {
        uint64_t count = min_u64(write->count - done, page_rows);
        pthread_mutex_lock(&storage->lock);
        put_page(store, count ? rows + done : NULL, count, checkpoint_of(store, write));
        pthread_mutex_unlock(&storage->lock);
        done += count;
    }
    if (write->private_pages)
        storage_wake_refused(storage);
}
