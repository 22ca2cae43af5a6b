#include "daemon/tiering/fill.h"

#include "daemon/tiering/internal.h"
#include "protocol/base/memory.h"

#include <stdlib.h>
#include <string.h>

static void on_read(struct store_read *read) {
    struct in_transfer *transfer = CONTAINER_OF(read, struct in_transfer, read);
    void (*wake)(void *context) = transfer->tiering->wake;
    void *context = transfer->tiering->wake_context;
    transfer->read_done = true;
    wake(context);
}

embc_status fills_init(struct tiering *tiering, embc_error *error) {
    struct fills *fills = &tiering->fills;
    TAILQ_INIT(&fills->queued);
    fills->moves = memory_new(TRANSFER_ROWS, sizeof *fills->moves);
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct in_transfer *transfer = &fills->transfers[i];
        transfer->tiering = tiering;
        transfer->read.done = on_read;
        transfer->read.rows = memory_new(TRANSFER_ROWS, sizeof *transfer->read.rows);
        transfer->slots = memory_new(TRANSFER_ROWS, sizeof *transfer->slots);
        if (!fills->moves || !transfer->read.rows || !transfer->slots)
            return FAIL_NO_MEMORY(error, "staging");
        TRY(staging_create(tiering, &transfer->staging, error));
    }
    return EMBC_OK;
}

void fills_free(struct tiering *tiering) {
    free(tiering->fills.moves);
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct in_transfer *transfer = &tiering->fills.transfers[i];
        staging_destroy(tiering, &transfer->staging);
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

void fill_add(struct tiering *tiering, struct fill *fill, struct table *table, uint32_t slot) {
    tiering->tiers[TIER_DEVICE].slots[slot].flags |= SLOT_LOADING;
    table->loading++;
    tiering->fills.loading++;
    fill->slots[fill->count++] = slot;
}

void fill_start(struct tiering *tiering, struct fill *fill, struct fill_owner *owner) {
    if (!fill->count) {
        free(fill);
        return;
    }
    fill->owner = owner;
    fill->urgent = owner != NULL;
    if (owner)
        owner->fill = fill;
    struct fill *behind = owner ? TAILQ_FIRST(&tiering->fills.queued) : NULL;
    while (behind && behind->urgent)
        behind = TAILQ_NEXT(behind, link);
    if (behind)
        TAILQ_INSERT_BEFORE(behind, fill, link);
    else
        TAILQ_INSERT_TAIL(&tiering->fills.queued, fill, link);
    tiering->changed = true;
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

static void end_loading(struct tiering *tiering, struct slot *row) {
    row->flags &= (uint8_t)~SLOT_LOADING;
    table_of(tiering, row)->loading--;
    tiering->fills.loading--;
    tiering->claims.releases++;
    tiering->changed = true;
}

static void give_up(struct tiering *tiering, uint32_t slot) {
    end_loading(tiering, &tiering->tiers[TIER_DEVICE].slots[slot]);
    cache_drop(&tiering->tiers[TIER_DEVICE], slot);
}

/* ---- Transfers ---- */

static void upload(struct tiering *tiering, struct in_transfer *transfer, uint32_t count) {
    if (!count)
        return;
    struct backend *backend = tiering->backend;
    backend->ops->upload(backend, &transfer->staging, tiering->fills.moves, count);
    transfer->fence = backend->ops->fence(backend);
}

/* Moves a row out of the RAM tier, dirty mark and all, if it is there. */
static bool take_from_host(struct tiering *tiering, struct table *table, struct slot *row,
                           char *bytes) {
    struct cache *host = &tiering->tiers[TIER_HOST];
    if (!host->page_count)
        return false;
    uint32_t slot = cache_find(host, row->table, row->key);
    count_hits(table, TIER_HOST, slot != NO_SLOT, slot == NO_SLOT);
    if (slot == NO_SLOT)
        return false;
    const struct slot *kept = &host->slots[slot];
    memcpy(bytes, host_row(tiering, slot, table), table->layout.slot_bytes);
    row->stamp = kept->stamp;
    row->dirty = kept->dirty;
    row->flags |= kept->flags & SLOT_EXISTS;
    if (policy_rank(&tiering->policy, kept->heat) > policy_rank(&tiering->policy, row->heat))
        row->heat = policy_touch(&tiering->policy, kept->heat, 1);
    cache_drop(host, slot);
    return true;
}

static void start_transfer(struct tiering *tiering, struct fill *fill,
                           struct in_transfer *transfer) {
    enum { AHEAD = 8 };
    struct cache *cache = &tiering->tiers[TIER_DEVICE];
    struct store_read *read = &transfer->read;
    struct store *store = NULL;
    uint32_t moves = 0;
    read->count = 0;
    for (uint32_t used = 0; fill->started < fill->count && read->count + moves < TRANSFER_ROWS;
         fill->started++) {
        const struct slot *later =
            &cache->slots[fill->slots[min_u64(fill->started + AHEAD, fill->count - 1)]];
        cache_prefetch(&tiering->tiers[TIER_HOST], later->table, later->key);
        uint32_t slot = fill->slots[fill->started];
        struct slot *row = &cache->slots[slot];
        struct table *table = table_of(tiering, row);
        uint32_t bytes = table->layout.slot_bytes;
        if (used + bytes > tiering->transfer_bytes)
            break;
        if (table->dead) {
            give_up(tiering, slot);
        } else if (take_from_host(tiering, table, row, transfer->staging.host + used)) {
            tiering->fills.moves[moves++] =
                (struct row_move){cache_place(cache, slot, bytes), used, bytes};
            end_loading(tiering, row);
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
    upload(tiering, transfer, moves);
    if (!read->count)
        return;
    transfer->fill = fill;
    transfer->read_done = false;
    fill->transfers++;
    store_read(store, read);
}

static void place_rows(struct tiering *tiering, struct in_transfer *transfer) {
    struct cache *cache = &tiering->tiers[TIER_DEVICE];
    struct row_inits inits;
    inits.count = 0;
    uint32_t moves = 0;
    for (uint32_t i = 0; i < transfer->read.count; i++) {
        const struct row_read *read = &transfer->read.rows[i];
        uint32_t slot = transfer->slots[i];
        struct slot *row = &cache->slots[slot];
        const struct table *table = table_of(tiering, row);
        uint32_t bytes = table->layout.slot_bytes;
        if (read->found) {
            uint32_t offset = (uint32_t)((char *)read->bytes - transfer->staging.host);
            tiering->fills.moves[moves++] =
                (struct row_move){cache_place(cache, slot, bytes), offset, bytes};
            row->stamp = read->stamp;
            row->flags |= SLOT_EXISTS;
        } else {
            row_inits_add(tiering, &inits, table, slot);
        }
        end_loading(tiering, row);
    }
    upload(tiering, transfer, moves);
    row_inits_flush(tiering, &inits);
}

static void end_transfer(struct tiering *tiering, struct in_transfer *transfer) {
    struct fill *fill = transfer->fill;
    if (transfer->read.error.status == EMBC_OK) {
        place_rows(tiering, transfer);
    } else {
        fail_fill(fill, &transfer->read.error);
        for (uint32_t i = 0; i < transfer->read.count; i++)
            give_up(tiering, transfer->slots[i]);
    }
    transfer->fill = NULL;
    fill->transfers--;
    free_if_over(fill);
}

static struct in_transfer *free_transfer(struct tiering *tiering) {
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct in_transfer *transfer = &tiering->fills.transfers[i];
        if (!transfer->fill && tiering->backend->ops->reached(tiering->backend, transfer->fence))
            return transfer;
    }
    return NULL;
}

static void advance_fill(struct tiering *tiering, struct fill *fill) {
    embc_error error;
    bool clear = tiering->evictions.delivered >= fill->barrier;
    if (!clear && eviction_queue_health(tiering, &error) != EMBC_OK)
        fail_fill(fill, &error);
    while (fill->failed && fill->started < fill->count)
        give_up(tiering, fill->slots[fill->started++]);
    for (struct in_transfer *transfer;
         clear && fill->started < fill->count && (transfer = free_transfer(tiering));)
        start_transfer(tiering, fill, transfer);
    if (fill->started == fill->count) {
        TAILQ_REMOVE(&tiering->fills.queued, fill, link);
        free_if_over(fill);
    }
}

void fills_advance(struct tiering *tiering) {
    struct fills *fills = &tiering->fills;
    for (uint32_t i = 0; fills->loading && i < TRANSFERS; i++)
        if (fills->transfers[i].fill && fills->transfers[i].read_done)
            end_transfer(tiering, &fills->transfers[i]);
    for (struct fill *fill = TAILQ_FIRST(&fills->queued), *next; fill; fill = next) {
        next = TAILQ_NEXT(fill, link);
        advance_fill(tiering, fill);
    }
}
