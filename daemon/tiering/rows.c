#include "daemon/tiering/rows.h"

#include "daemon/tiering/internal.h"

enum { SLICE_NS = 500 * 1000, SLOTS_PER_CLOCK_READING = 256 };

embc_status staging_create(struct tiering *tiering, struct buffer *staging, embc_error *error) {
    struct buffer made;
    TRY(tiering->backend->ops->create_buffer(tiering->backend, BUFFER_STAGING,
                                             tiering->transfer_bytes, &made, error));
    *staging = made;
    return EMBC_OK;
}

void staging_destroy(struct tiering *tiering, struct buffer *staging) {
    if (staging->bytes)
        tiering->backend->ops->destroy_buffer(tiering->backend, staging);
}

char *host_row(const struct tiering *tiering, uint32_t slot, const struct table *table) {
    return tiering->host_rows +
           cache_place(&tiering->tiers[TIER_HOST], slot, table->layout.slot_bytes);
}

void discard_row(struct tiering *tiering, struct slot *row) {
    if (row->dirty)
        table_of(tiering, row)->model->dirty.counts[row->dirty]--;
    row->dirty = 0;
}

bool save_row(struct tiering *tiering, struct slot *row, const void *bytes) {
    const struct table *table = table_of(tiering, row);
    struct stored_row stored = {table->record.store_id, table->layout.row_bytes, row->key,
                                row->stamp, bytes};
    struct store_write write = {1, stored.size,
                                .for_checkpoint = is_for_checkpoint(table->model, row)};
    if (!table->dead) {
        if (!store_reserve(table->model->store, &write))
            return false;
        store_put(table->model->store, &write, &stored);
    }
    discard_row(tiering, row);
    return true;
}

static bool release_from_device(void *context, uint32_t slot) {
    struct tiering *tiering = context;
    struct slot *row = &tiering->tiers[TIER_DEVICE].slots[slot];
    struct table *table = table_of(tiering, row);
    if (table->dead) {
        discard_row(tiering, row);
        return true;
    }
    bool exists = row->flags & SLOT_EXISTS;
    if ((row->dirty || (exists && tiering->tiers[TIER_HOST].page_count)) &&
        !eviction_queue_add(tiering, slot, true))
        return false;
    table->spilled |= exists || row->dirty;
    count_evictions(table, TIER_DEVICE, 1);
    return true;
}

static bool release_from_host(void *context, uint32_t slot) {
    struct tiering *tiering = context;
    struct slot *row = &tiering->tiers[TIER_HOST].slots[slot];
    struct table *table = table_of(tiering, row);
    if (row->dirty && !save_row(tiering, row, host_row(tiering, slot, table)))
        return false;
    count_evictions(table, TIER_HOST, 1);
    return true;
}

static struct evictor evictor_for(struct tiering *tiering, enum tier tier, bool keep_reserved) {
    return (struct evictor){tier == TIER_DEVICE ? release_from_device : release_from_host, tiering,
                            keep_reserved};
}

/* Whether an eviction that ended with `room` can go on at once. The queue is drained here, between
 * evictions and never inside one, because delivering rows evicts from the RAM tier. */
static bool may_go_on(struct tiering *tiering, enum tier tier, enum room room) {
    if (tier == TIER_HOST)
        return false;
    eviction_queue_flush(tiering);
    if (room == ROOM_LATER)
        eviction_queue_advance(tiering);
    return room == ROOM_LATER && eviction_queue_has_room(&tiering->evictions);
}

enum room make_room_in(struct tiering *tiering, enum tier tier, bool keep_reserved) {
    struct evictor evictor = evictor_for(tiering, tier, keep_reserved);
    enum room room;
    do
        room = evict_for_request(&tiering->tiers[tier], &evictor);
    while (may_go_on(tiering, tier, room));
    return room;
}

enum room empty_pages_of(struct tiering *tiering, enum tier tier, uint32_t first_page) {
    struct evictor evictor = evictor_for(tiering, tier, false);
    enum room room;
    do
        room = evict_pages_from(&tiering->tiers[tier], first_page, &evictor);
    while (may_go_on(tiering, tier, room));
    return room;
}

void row_inits_flush(struct tiering *tiering, struct row_inits *inits) {
    if (inits->count)
        tiering->backend->ops->initialize(
            tiering->backend, &(struct init_list){&inits->table->layout, inits->rows, inits->count},
            1);
    inits->count = 0;
}

void row_inits_add(struct tiering *tiering, struct row_inits *inits, const struct table *table,
                   uint32_t slot) {
    const struct cache *cache = &tiering->tiers[TIER_DEVICE];
    if (inits->count == INIT_BATCH || (inits->count && inits->table != table))
        row_inits_flush(tiering, inits);
    inits->table = table;
    inits->rows[inits->count++] = (struct row_init){
        cache_place(cache, slot, table->layout.slot_bytes), cache->slots[slot].key};
}

enum sweep_end sweep_slice(struct tiering *tiering, struct sweep *sweep,
                           bool (*visit)(void *context, enum tier, uint32_t slot), void *context) {
    uint64_t deadline = monotonic_ns() + SLICE_NS;
    for (; sweep->tiers_done < TIER_COUNT; sweep->tiers_done++, sweep->slot = 0) {
        enum tier tier = sweep->tiers_done ? TIER_DEVICE : TIER_HOST;
        const struct cache *cache = &tiering->tiers[tier];
        while (sweep->slot < cache_slot_end(cache)) {
            const struct slot *row = &cache->slots[sweep->slot];
            if (row->table && !(row->flags & SLOT_LOST) && !visit(context, tier, sweep->slot))
                return SWEEP_BLOCKED;
            if (++sweep->slot % SLOTS_PER_CLOCK_READING == 0 && monotonic_ns() > deadline)
                return SWEEP_PAUSED;
        }
    }
    return SWEEP_DONE;
}
