#include "daemon/engine/outflow.h"

#include "daemon/engine/state.h"
#include "protocol/base/fault.h"
#include "protocol/base/memory.h"

#include <stdlib.h>
#include <string.h>

embc_status outflow_init(struct engine *engine, embc_error *error) {
    struct outflow *outflow = &engine->outflow;
    TAILQ_INIT(&outflow->idle);
    TAILQ_INIT(&outflow->ready);
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct out_transfer *transfer = &outflow->transfers[i];
        transfer->departures = memory_new(TRANSFER_ROWS, sizeof *transfer->departures);
        transfer->moves = memory_new(TRANSFER_ROWS, sizeof *transfer->moves);
        if (!transfer->departures || !transfer->moves)
            return FAIL_NO_MEMORY(error, "staging");
        TRY(staging_create(engine, &transfer->staging, error));
        TAILQ_INSERT_TAIL(&outflow->idle, transfer, link);
    }
    return EMBC_OK;
}

void outflow_free(struct engine *engine) {
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct out_transfer *transfer = &engine->outflow.transfers[i];
        staging_destroy(engine, &transfer->staging);
        free(transfer->departures);
        free(transfer->moves);
    }
}

/* The RAM tier takes what it can: a row that finds no slot there goes to the store. */
static void make_host_room(struct engine *engine, const struct out_transfer *transfer) {
    struct cache *host = &engine->tiers[TIER_HOST];
    bool begun = false;
    for (uint32_t i = transfer->delivered; i < transfer->count; i++) {
        if (!transfer->departures[i].evicted || !transfer->departures[i].row.table)
            continue;
        if (!begun)
            evict_begin(host);
        begun = true;
        evict_want(host, transfer->moves[i].bytes, 1, 1);
    }
    struct evictor evictor = evictor_for(engine, TIER_HOST, false);
    if (begun)
        evict_for_request(host, &evictor);
}

static bool deliver(struct engine *engine, struct departure *departure, const char *bytes) {
    struct slot *row = &departure->row;
    const struct table *table = table_of(engine, row);
    struct cache *host = &engine->tiers[TIER_HOST];
    uint32_t slot_bytes = table->layout.slot_bytes;
    bool stays = departure->evicted && !table->dead &&
                 host->classes[slot_bytes / MIN_SLOT_BYTES].free_count > 0;
    bool due = stays ? in_cut(&table->model->cut, row) : row->dirty != 0;
    if (due && !save_row(engine, row, bytes))
        return false;
    if (stays)
        memcpy(host_row(engine, cache_claim(host, slot_bytes, row), table), bytes, slot_bytes);
    return true;
}

static bool deliver_transfer(struct engine *engine, struct out_transfer *transfer) {
    struct outflow *outflow = &engine->outflow;
    fault_point("evict_rows");
    if (engine->tiers[TIER_HOST].page_count)
        make_host_room(engine, transfer);
    for (; transfer->delivered < transfer->count; transfer->delivered++) {
        struct departure *departure = &transfer->departures[transfer->delivered];
        const struct row_move *move = &transfer->moves[transfer->delivered];
        if (departure->row.table &&
            !deliver(engine, departure, transfer->staging.host + move->offset))
            return false;
        outflow->delivered++;
        outflow->bytes -= move->bytes;
        engine->moved = true;
    }
    return true;
}

void outflow_advance(struct engine *engine) {
    struct outflow *outflow = &engine->outflow;
    for (struct out_transfer *transfer;
         !outflow->blocked_ns && (transfer = TAILQ_FIRST(&outflow->ready)) &&
         engine->backend->ops->reached(engine->backend, transfer->fence);) {
        if (!deliver_transfer(engine, transfer)) {
            outflow->blocked_ns = monotonic_ns();
            engine->moved = true;
            return;
        }
        TAILQ_REMOVE(&outflow->ready, transfer, link);
        TAILQ_INSERT_HEAD(&outflow->idle, transfer, link);
    }
}

void outflow_unblock(struct engine *engine) {
    if (engine->outflow.blocked_ns)
        engine->counters.back_pressure_ns += monotonic_ns() - engine->outflow.blocked_ns;
    engine->outflow.blocked_ns = 0;
}

embc_status outflow_health(struct engine *engine, embc_error *error) {
    return engine->outflow.blocked_ns ? storage_health(engine->storage, error) : EMBC_OK;
}

void outflow_flush(struct engine *engine) {
    struct outflow *outflow = &engine->outflow;
    struct out_transfer *transfer = outflow->open;
    if (!transfer)
        return;
    struct backend *backend = engine->backend;
    backend->ops->download(backend, &transfer->staging, transfer->moves, transfer->count);
    transfer->fence = backend->ops->fence(backend);
    TAILQ_INSERT_TAIL(&outflow->ready, transfer, link);
    outflow->open = NULL;
    engine->moved = true;
}

static bool open_transfer(struct engine *engine) {
    struct outflow *outflow = &engine->outflow;
    outflow_flush(engine);
    outflow_advance(engine);
    struct out_transfer *transfer = outflow->open = TAILQ_FIRST(&outflow->idle);
    if (!transfer)
        return false;
    TAILQ_REMOVE(&outflow->idle, transfer, link);
    transfer->count = transfer->bytes = transfer->delivered = 0;
    return true;
}

bool outflow_add(struct engine *engine, uint32_t slot, bool evicted) {
    struct outflow *outflow = &engine->outflow;
    const struct cache *cache = &engine->tiers[TIER_DEVICE];
    const struct slot *row = &cache->slots[slot];
    uint32_t bytes = table_of(engine, row)->layout.slot_bytes;
    bool fits = outflow->open && outflow->open->count < TRANSFER_ROWS &&
                outflow->open->bytes + bytes <= engine->transfer_bytes;
    if (!fits && !open_transfer(engine))
        return false;
    struct out_transfer *transfer = outflow->open;
    transfer->departures[transfer->count] = (struct departure){*row, evicted};
    transfer->moves[transfer->count++] =
        (struct row_move){cache_place(cache, slot, bytes), transfer->bytes, bytes};
    transfer->bytes += bytes;
    outflow->added++;
    outflow->bytes += bytes;
    return true;
}

void outflow_visit(struct engine *engine, void (*visit)(void *context, struct slot *),
                   void *context) {
    struct out_transfer *transfer;
    TAILQ_FOREACH(transfer, &engine->outflow.ready, link) {
        for (uint32_t i = transfer->delivered; i < transfer->count; i++)
            if (transfer->departures[i].row.table)
                visit(context, &transfer->departures[i].row);
    }
}
