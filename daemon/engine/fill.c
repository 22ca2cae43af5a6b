#include "daemon/engine/fill.h"

#include "daemon/engine/state.h"
#include "protocol/base/memory.h"

#include <stdlib.h>
#include <string.h>

static void on_read(struct store_read *read) {
    struct in_transfer *transfer = CONTAINER_OF(read, struct in_transfer, read);
    uv_async_t *wake = &transfer->engine->wake;
    transfer->read_done = true;
    uv_async_send(wake);
}

embc_status inflow_init(struct engine *engine, embc_error *error) {
    struct inflow *inflow = &engine->inflow;
    TAILQ_INIT(&inflow->queued);
    inflow->moves = memory_new(TRANSFER_ROWS, sizeof *inflow->moves);
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct in_transfer *transfer = &inflow->transfers[i];
        transfer->engine = engine;
        transfer->read.done = on_read;
        transfer->read.rows = memory_new(TRANSFER_ROWS, sizeof *transfer->read.rows);
        transfer->slots = memory_new(TRANSFER_ROWS, sizeof *transfer->slots);
        if (!inflow->moves || !transfer->read.rows || !transfer->slots)
            return FAIL_NO_MEMORY(error, "staging");
        TRY(staging_create(engine, &transfer->staging, error));
    }
    return EMBC_OK;
}

void inflow_free(struct engine *engine) {
    free(engine->inflow.moves);
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct in_transfer *transfer = &engine->inflow.transfers[i];
        staging_destroy(engine, &transfer->staging);
        free(transfer->read.rows);
        free(transfer->slots);
    }
}

/* ---- A fill's life ---- */

struct fill *fill_create(uint32_t capacity, uint64_t barrier) {
    struct fill *fill = memory_resize(NULL, 1, sizeof *fill + capacity * sizeof fill->slots[0]);
    if (fill)
        *fill = (struct fill){.barrier = barrier};
    return fill;
}

void fill_add(struct engine *engine, struct fill *fill, struct table *table, uint32_t slot) {
    engine->tiers[TIER_DEVICE].slots[slot].flags |= SLOT_LOADING;
    table->loading++;
    engine->inflow.loading++;
    fill->slots[fill->count++] = slot;
}

void fill_start(struct engine *engine, struct fill *fill, struct fill_owner *owner) {
    if (!fill->count) {
        free(fill);
        return;
    }
    fill->owner = owner;
    fill->urgent = owner != NULL;
    if (owner)
        owner->fill = fill;
    struct fill *behind = owner ? TAILQ_FIRST(&engine->inflow.queued) : NULL;
    while (behind && behind->urgent)
        behind = TAILQ_NEXT(behind, link);
    if (behind)
        TAILQ_INSERT_BEFORE(behind, fill, link);
    else
        TAILQ_INSERT_TAIL(&engine->inflow.queued, fill, link);
    engine->moved = true;
}

void fill_disown(struct fill_owner *owner) {
    if (owner->fill)
        owner->fill->owner = NULL;
    owner->fill = NULL;
}

static void free_if_over(struct fill *fill) {
    if (fill->started < fill->count || fill->transfers)
        return;
    if (fill->owner)
        fill_disown(fill->owner);
    free(fill);
}

static void fail_fill(struct fill *fill, const embc_error *error) {
    if (fill->owner && !fill->failed) {
        fill->owner->status = error->status;
        *fill->owner->error = *error;
    }
    fill->failed = true;
}

static void end_loading(struct engine *engine, struct slot *row) {
    row->flags &= (uint8_t)~SLOT_LOADING;
    table_of(engine, row)->loading--;
    engine->inflow.loading--;
    engine->claims.releases++;
    engine->moved = true;
}

static void give_up(struct engine *engine, uint32_t slot) {
    end_loading(engine, &engine->tiers[TIER_DEVICE].slots[slot]);
    cache_drop(&engine->tiers[TIER_DEVICE], slot);
}

/* ---- Transfers ---- */

static void upload(struct engine *engine, struct in_transfer *transfer, uint32_t count) {
    if (!count)
        return;
    struct backend *backend = engine->backend;
    backend->ops->upload(backend, &transfer->staging, engine->inflow.moves, count);
    transfer->fence = backend->ops->fence(backend);
}

/* Moves a row out of the RAM tier, dirty mark and all, if it is there. */
static bool take_from_host(struct engine *engine, struct table *table, struct slot *row,
                           char *bytes) {
    struct cache *host = &engine->tiers[TIER_HOST];
    if (!host->page_count)
        return false;
    uint32_t slot = cache_find(host, row->table, row->key);
    count_hits(table, TIER_HOST, slot != NO_SLOT, slot == NO_SLOT);
    if (slot == NO_SLOT)
        return false;
    const struct slot *kept = &host->slots[slot];
    memcpy(bytes, host_row(engine, slot, table), table->layout.slot_bytes);
    row->stamp = kept->stamp;
    row->dirty = kept->dirty;
    row->flags |= kept->flags & SLOT_EXISTS;
    if (policy_rank(&engine->policy, kept->heat) > policy_rank(&engine->policy, row->heat))
        row->heat = policy_touch(&engine->policy, kept->heat, 1);
    cache_drop(host, slot);
    return true;
}

static void start_transfer(struct engine *engine, struct fill *fill, struct in_transfer *transfer) {
    enum { AHEAD = 8 };
    struct cache *cache = &engine->tiers[TIER_DEVICE];
    struct store_read *read = &transfer->read;
    struct store *store = NULL;
    uint32_t moves = 0;
    read->count = 0;
    for (uint32_t used = 0; fill->started < fill->count && read->count + moves < TRANSFER_ROWS;
         fill->started++) {
        const struct slot *later =
            &cache->slots[fill->slots[min_u64(fill->started + AHEAD, fill->count - 1)]];
        cache_prefetch(&engine->tiers[TIER_HOST], later->table, later->key);
        uint32_t slot = fill->slots[fill->started];
        struct slot *row = &cache->slots[slot];
        struct table *table = table_of(engine, row);
        uint32_t bytes = table->layout.slot_bytes;
        if (used + bytes > engine->transfer_bytes)
            break;
        if (table->dead) {
            give_up(engine, slot);
        } else if (take_from_host(engine, table, row, transfer->staging.host + used)) {
            engine->inflow.moves[moves++] =
                (struct row_move){cache_place(cache, slot, bytes), used, bytes};
            end_loading(engine, row);
        } else {
            store = table->model->store;
            transfer->slots[read->count] = slot;
            read->rows[read->count++] = (struct row_read){.table = table->record.store_id,
                                                          .size = table->layout.row_bytes,
                                                          .key = row->key,
                                                          .bytes = transfer->staging.host + used};
        }
        used += bytes;
    }
    upload(engine, transfer, moves);
    if (!read->count)
        return;
    transfer->fill = fill;
    transfer->read_done = false;
    fill->transfers++;
    store_read(store, read);
}

static void place_rows(struct engine *engine, struct in_transfer *transfer) {
    struct cache *cache = &engine->tiers[TIER_DEVICE];
    struct births births;
    births.count = 0;
    uint32_t moves = 0;
    for (uint32_t i = 0; i < transfer->read.count; i++) {
        const struct row_read *read = &transfer->read.rows[i];
        uint32_t slot = transfer->slots[i];
        struct slot *row = &cache->slots[slot];
        const struct table *table = table_of(engine, row);
        uint32_t bytes = table->layout.slot_bytes;
        if (read->found) {
            uint32_t offset = (uint32_t)((char *)read->bytes - transfer->staging.host);
            engine->inflow.moves[moves++] =
                (struct row_move){cache_place(cache, slot, bytes), offset, bytes};
            row->stamp = read->stamp;
            row->flags |= SLOT_EXISTS;
        } else {
            births_add(engine, &births, table, slot);
        }
        end_loading(engine, row);
    }
    upload(engine, transfer, moves);
    births_flush(engine, &births);
}

static void end_transfer(struct engine *engine, struct in_transfer *transfer) {
    struct fill *fill = transfer->fill;
    if (transfer->read.error.status == EMBC_OK) {
        place_rows(engine, transfer);
    } else {
        fail_fill(fill, &transfer->read.error);
        for (uint32_t i = 0; i < transfer->read.count; i++)
            give_up(engine, transfer->slots[i]);
    }
    transfer->fill = NULL;
    fill->transfers--;
    free_if_over(fill);
}

static struct in_transfer *free_transfer(struct engine *engine) {
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct in_transfer *transfer = &engine->inflow.transfers[i];
        if (!transfer->fill && engine->backend->ops->reached(engine->backend, transfer->fence))
            return transfer;
    }
    return NULL;
}

static void advance_fill(struct engine *engine, struct fill *fill) {
    embc_error error;
    bool clear = engine->outflow.delivered >= fill->barrier;
    if (!clear && outflow_health(engine, &error) != EMBC_OK)
        fail_fill(fill, &error);
    while (fill->failed && fill->started < fill->count)
        give_up(engine, fill->slots[fill->started++]);
    for (struct in_transfer *transfer;
         clear && fill->started < fill->count && (transfer = free_transfer(engine));)
        start_transfer(engine, fill, transfer);
    if (fill->started == fill->count) {
        TAILQ_REMOVE(&engine->inflow.queued, fill, link);
        free_if_over(fill);
    }
}

void inflow_advance(struct engine *engine) {
    struct inflow *inflow = &engine->inflow;
    for (uint32_t i = 0; inflow->loading && i < TRANSFERS; i++)
        if (inflow->transfers[i].fill && inflow->transfers[i].read_done)
            end_transfer(engine, &inflow->transfers[i]);
    for (struct fill *fill = TAILQ_FIRST(&inflow->queued), *next; fill; fill = next) {
        next = TAILQ_NEXT(fill, link);
        advance_fill(engine, fill);
    }
}
