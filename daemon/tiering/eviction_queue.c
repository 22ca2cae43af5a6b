#include "daemon/tiering/eviction_queue.h"

#include "daemon/tiering/internal.h"
#include "protocol/base/fault.h"
#include "protocol/base/memory.h"

#include <stdlib.h>
#include <string.h>

embc_status eviction_queue_init(struct tiering *tiering, embc_error *error) {
    struct eviction_queue *queue = &tiering->evictions;
    TAILQ_INIT(&queue->idle);
    TAILQ_INIT(&queue->ready);
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct out_transfer *transfer = &queue->transfers[i];
        transfer->victims = memory_new(TRANSFER_ROWS, sizeof *transfer->victims);
        transfer->moves = memory_new(TRANSFER_ROWS, sizeof *transfer->moves);
        if (!transfer->victims || !transfer->moves)
            return FAIL_NO_MEMORY(error, "staging");
        TRY(staging_create(tiering, &transfer->staging, error));
        TAILQ_INSERT_TAIL(&queue->idle, transfer, link);
    }
    return EMBC_OK;
}

void eviction_queue_free(struct tiering *tiering) {
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct out_transfer *transfer = &tiering->evictions.transfers[i];
        staging_destroy(tiering, &transfer->staging);
        free(transfer->victims);
        free(transfer->moves);
    }
}

/* The RAM tier takes what it can: a row that finds no slot there goes to the store. */
static void make_host_room(struct tiering *tiering, const struct out_transfer *transfer) {
    struct cache *host = &tiering->tiers[TIER_HOST];
    bool begun = false;
    for (uint32_t i = transfer->delivered; i < transfer->count; i++) {
        if (!transfer->victims[i].evicted || !transfer->victims[i].row.table)
            continue;
        if (!begun)
            evict_begin(host);
        begun = true;
        evict_want(host, transfer->moves[i].bytes, 1, 1);
    }
    if (begun)
        make_room_in(tiering, TIER_HOST, false);
}

static bool deliver(struct tiering *tiering, struct victim *victim, const char *bytes) {
    struct slot *row = &victim->row;
    const struct table *table = table_of(tiering, row);
    struct cache *host = &tiering->tiers[TIER_HOST];
    uint32_t slot_bytes = table->layout.slot_bytes;
    bool stays = victim->evicted && !table->dead &&
                 host->classes[slot_bytes / MIN_SLOT_BYTES].free_count > 0;
    bool due = stays ? is_for_checkpoint(table->model, row) : row->dirty != 0;
    if (due && !save_row(tiering, row, bytes))
        return false;
    if (stays)
        memcpy(host_row(tiering, cache_claim(host, slot_bytes, row), table), bytes, slot_bytes);
    return true;
}

static bool deliver_transfer(struct tiering *tiering, struct out_transfer *transfer) {
    struct eviction_queue *queue = &tiering->evictions;
    fault_point("evict_rows");
    if (tiering->tiers[TIER_HOST].page_count)
        make_host_room(tiering, transfer);
    for (; transfer->delivered < transfer->count; transfer->delivered++) {
        struct victim *victim = &transfer->victims[transfer->delivered];
        const struct row_move *move = &transfer->moves[transfer->delivered];
        if (victim->row.table && !deliver(tiering, victim, transfer->staging.host + move->offset))
            return false;
        queue->delivered++;
        queue->bytes -= move->bytes;
        tiering->changed = true;
    }
    return true;
}

void eviction_queue_advance(struct tiering *tiering) {
    struct eviction_queue *queue = &tiering->evictions;
    for (struct out_transfer *transfer;
         !queue->blocked_ns && (transfer = TAILQ_FIRST(&queue->ready)) &&
         tiering->backend->ops->reached(tiering->backend, transfer->fence);) {
        if (!deliver_transfer(tiering, transfer)) {
            queue->blocked_ns = monotonic_ns();
            tiering->changed = true;
            return;
        }
        TAILQ_REMOVE(&queue->ready, transfer, link);
        TAILQ_INSERT_HEAD(&queue->idle, transfer, link);
    }
}

void tiering_unblock(struct tiering *tiering) {
    if (tiering->evictions.blocked_ns)
        tiering->evictions.back_pressure_ns += monotonic_ns() - tiering->evictions.blocked_ns;
    tiering->evictions.blocked_ns = 0;
}

embc_status eviction_queue_health(struct tiering *tiering, embc_error *error) {
    return tiering->evictions.blocked_ns ? storage_health(tiering->storage, error) : EMBC_OK;
}

void eviction_queue_flush(struct tiering *tiering) {
    struct eviction_queue *queue = &tiering->evictions;
    struct out_transfer *transfer = queue->open;
    if (!transfer)
        return;
    struct backend *backend = tiering->backend;
    backend->ops->download(backend, &transfer->staging, transfer->moves, transfer->count);
    transfer->fence = backend->ops->fence(backend);
    TAILQ_INSERT_TAIL(&queue->ready, transfer, link);
    queue->open = NULL;
    tiering->changed = true;
}

static bool open_transfer(struct tiering *tiering) {
    struct eviction_queue *queue = &tiering->evictions;
    eviction_queue_flush(tiering);
    struct out_transfer *transfer = queue->open = TAILQ_FIRST(&queue->idle);
    if (!transfer)
        return false;
    TAILQ_REMOVE(&queue->idle, transfer, link);
    transfer->count = transfer->bytes = transfer->delivered = 0;
    return true;
}

bool eviction_queue_add(struct tiering *tiering, uint32_t slot, bool evicted) {
    struct eviction_queue *queue = &tiering->evictions;
    const struct cache *cache = &tiering->tiers[TIER_DEVICE];
    const struct slot *row = &cache->slots[slot];
    uint32_t bytes = table_of(tiering, row)->layout.slot_bytes;
    bool fits = queue->open && queue->open->count < TRANSFER_ROWS &&
                queue->open->bytes + bytes <= tiering->transfer_bytes;
    if (!fits && !open_transfer(tiering))
        return false;
    struct out_transfer *transfer = queue->open;
    transfer->victims[transfer->count] = (struct victim){*row, evicted};
    transfer->moves[transfer->count++] =
        (struct row_move){cache_place(cache, slot, bytes), transfer->bytes, bytes};
    transfer->bytes += bytes;
    queue->added++;
    queue->bytes += bytes;
    return true;
}

void eviction_queue_visit(struct tiering *tiering, void (*visit)(void *context, struct slot *),
                          void *context) {
    struct out_transfer *transfer;
    TAILQ_FOREACH(transfer, &tiering->evictions.ready, link) {
        for (uint32_t i = transfer->delivered; i < transfer->count; i++)
            if (transfer->victims[i].row.table)
                visit(context, &transfer->victims[i].row);
    }
}
