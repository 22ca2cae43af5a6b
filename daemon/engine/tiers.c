#include "daemon/engine/tiers.h"

#include "daemon/engine/state.h"

enum { SLICE_NS = 500 * 1000, SLOTS_PER_CLOCK_READING = 256 };

embc_status staging_create(struct engine *engine, struct buffer *staging, embc_error *error) {
    struct buffer made;
    TRY(engine->backend->ops->create_buffer(engine->backend, BUFFER_STAGING, engine->transfer_bytes,
                                            &made, error));
    *staging = made;
    return EMBC_OK;
}

void staging_destroy(struct engine *engine, struct buffer *staging) {
    if (staging->bytes)
        engine->backend->ops->destroy_buffer(engine->backend, staging);
}

struct table *table_of(const struct engine *engine, const struct slot *row) {
    return engine->tables.tables[row->table];
}

char *host_row(const struct engine *engine, uint32_t slot, const struct table *table) {
    return engine->host_rows +
           cache_place(&engine->tiers[TIER_HOST], slot, table->layout.slot_bytes);
}

void discard_row(struct engine *engine, struct slot *row) {
    if (row->dirty)
        table_of(engine, row)->model->cut.dirty_rows[row->dirty]--;
    row->dirty = 0;
}

bool save_row(struct engine *engine, struct slot *row, const void *bytes) {
    const struct table *table = table_of(engine, row);
    struct stored_row stored = {table->record.store_id, table->layout.row_bytes, row->key,
                                row->stamp, bytes};
    if (!table->dead && !store_put(table->model->store, &stored, in_cut(&table->model->cut, row)))
        return false;
    discard_row(engine, row);
    return true;
}

static bool release_from_device(void *context, uint32_t slot) {
    struct engine *engine = context;
    struct slot *row = &engine->tiers[TIER_DEVICE].slots[slot];
    struct table *table = table_of(engine, row);
    if (table->dead) {
        discard_row(engine, row);
        return true;
    }
    bool exists = row->flags & SLOT_EXISTS;
    if ((row->dirty || (exists && engine->tiers[TIER_HOST].page_count)) &&
        !outflow_add(engine, slot, true))
        return false;
    table->spilled |= exists || row->dirty;
    count_eviction(table, TIER_DEVICE);
    return true;
}

static bool release_from_host(void *context, uint32_t slot) {
    struct engine *engine = context;
    struct slot *row = &engine->tiers[TIER_HOST].slots[slot];
    struct table *table = table_of(engine, row);
    if (row->dirty && !save_row(engine, row, host_row(engine, slot, table)))
        return false;
    count_eviction(table, TIER_HOST);
    return true;
}

struct evictor evictor_for(struct engine *engine, enum tier tier, bool spare_named) {
    return (struct evictor){tier == TIER_DEVICE ? release_from_device : release_from_host, engine,
                            spare_named};
}

void births_flush(struct engine *engine, struct births *births) {
    if (births->count)
        engine->backend->ops->initialize(engine->backend, &births->table->layout, births->rows,
                                         births->count);
    births->count = 0;
}

void births_add(struct engine *engine, struct births *births, const struct table *table,
                uint32_t slot) {
    const struct cache *cache = &engine->tiers[TIER_DEVICE];
    if (births->count == BIRTH_BATCH || (births->count && births->table != table))
        births_flush(engine, births);
    births->table = table;
    births->rows[births->count++] = (struct row_init){
        cache_place(cache, slot, table->layout.slot_bytes), cache->slots[slot].key};
}

enum sweep_end sweep_slice(struct engine *engine, struct sweep *sweep,
                           bool (*visit)(void *context, enum tier, uint32_t slot), void *context) {
    uint64_t deadline = monotonic_ns() + SLICE_NS;
    for (; sweep->tiers_done < TIER_COUNT; sweep->tiers_done++, sweep->slot = 0) {
        enum tier tier = sweep->tiers_done ? TIER_DEVICE : TIER_HOST;
        const struct cache *cache = &engine->tiers[tier];
        while (sweep->slot < cache_slot_end(cache)) {
            const struct slot *row = &cache->slots[sweep->slot];
            if (row->table && !(row->flags & SLOT_LOST) && !visit(context, tier, sweep->slot))
                return SWEEP_STOPPED;
            if (++sweep->slot % SLOTS_PER_CLOCK_READING == 0 && monotonic_ns() > deadline)
                return SWEEP_PAUSED;
        }
    }
    return SWEEP_DONE;
}
