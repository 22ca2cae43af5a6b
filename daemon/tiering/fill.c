#include "daemon/tiering/fill.h"

#include "daemon/tiering/internal.h"
#include "protocol/base/memory.h"

#include <stdlib.h>

embc_status staging_create(struct tiering *tiering, size_t bytes, struct buffer *staging,
                           embc_error *error) {
    struct buffer made;
    TRY(tiering->backend->ops->create_buffer(tiering->backend, BUFFER_STAGING, bytes, &made,
                                             error));
    *staging = made;
    return EMBC_OK;
}

void staging_destroy(struct tiering *tiering, struct buffer *staging) {
    if (staging->bytes)
        tiering->backend->ops->destroy_buffer(tiering->backend, staging);
}

static void on_read(struct store_read *read) {
    struct in_transfer *transfer = CONTAINER_OF(read, struct in_transfer, read);
    void (*wake)(void *context) = transfer->tiering->wake;
    void *context = transfer->tiering->wake_context;
    transfer->read_done = true;
    wake(context);
}

embc_status fills_init(struct tiering *tiering, embc_error *error) {
    struct fills *fills = &tiering->fills;
    TAILQ_INIT(&fills->live);
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct in_transfer *transfer = &fills->transfers[i];
        transfer->tiering = tiering;
        transfer->read.done = on_read;
        transfer->read.rows = memory_new(TRANSFER_ROWS, sizeof *transfer->read.rows);
        if (!transfer->read.rows)
            return FAIL_NO_MEMORY(error, "staging");
        TRY(staging_create(tiering, tiering->transfer_bytes, &transfer->staging, error));
    }
    return EMBC_OK;
}

void fills_free(struct tiering *tiering) {
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        staging_destroy(tiering, &tiering->fills.transfers[i].staging);
        free(tiering->fills.transfers[i].read.rows);
    }
}

/* ---- A fill's life ---- */

struct fill *fill_create(struct tiering *tiering, struct claim *claim, uint32_t capacity,
                         uint64_t last_write) {
    size_t pieces = min_u64(claim->plan->range_count, BATCH_LISTS);
    struct fill *fill = memory_resize(
        NULL, 1, sizeof *fill + pieces * sizeof fill->pieces[0] + capacity * sizeof *fill->slots);
    if (!fill)
        return NULL;
    bool preload = claim->purpose == CLAIM_PRELOAD;
    *fill = (struct fill){.number = ++tiering->fills.last_number,
                          .model = claim->model,
                          .owner = preload ? NULL : claim,
                          .urgent = !preload,
                          .last_write = last_write,
                          .slots = (uint32_t *)(fill->pieces + pieces)};
    return fill;
}

void fill_add(struct tiering *tiering, struct fill *fill, struct table *table, uint32_t first,
              uint32_t count) {
    fill->pieces[fill->piece_count++] =
        (struct fill_piece){table, fill->slots + first, .count = count};
    table->loading += count;
    tiering->fills.loading += count;
}

uint32_t fill_start(struct tiering *tiering, struct fill *fill) {
    uint32_t rows = 0;
    for (uint32_t i = 0; i < fill->piece_count; i++)
        rows += fill->pieces[i].count;
    if (rows)
        TAILQ_INSERT_TAIL(&tiering->fills.live, fill, link);
    else
        free(fill);
    return rows;
}

bool fills_awaited(struct tiering *tiering, const struct claim *claim) {
    const struct placement *placement = &claim->plan->placement;
    bool awaited = false;
    for (struct fill *fill = TAILQ_FIRST(&tiering->fills.live);
         fill && placement->fills && fill->number <= placement->newest_fill;
         fill = TAILQ_NEXT(fill, link)) {
        if (fill->model == claim->model && placement->fills >> fill->number % 64 & 1) {
            tiering->changed |= !fill->urgent;
            awaited = fill->urgent = true;
        }
    }
    return awaited;
}

void fills_disown(struct tiering *tiering, const struct claim *claim) {
    struct fill *fill;
    TAILQ_FOREACH(fill, &tiering->fills.live, link) {
        if (fill->owner == claim)
            fill->owner = NULL;
    }
}

static void end_loading(struct tiering *tiering, const struct fill_piece *piece) {
    piece->table->loading -= piece->count;
    tiering->fills.loading -= piece->count;
    note_release(tiering);
}

static void give_up(struct tiering *tiering, const struct fill_piece *piece) {
    for (uint32_t i = 0; i < piece->count; i++)
        cache_lose(&tiering->tiers[TIER_DEVICE], piece->slots[i]);
    piece->table->model->rows.losses++;
    end_loading(tiering, piece);
}

/* ---- Transfers ---- */

static void describe_piece(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct in_transfer *transfer = context;
    const struct fill_piece *piece = &transfer->pieces[index];
    const struct slot *slots = transfer->tiering->tiers[TIER_DEVICE].slots;
    const struct row_layout *layout = &piece->table->layout;
    char *bytes = transfer->staging.host + piece->offset;
    for (uint32_t i = 0; i < piece->count; i++, bytes += layout->slot_bytes) {
        prefetch_line(&slots[piece->slots[min_u64(i + AHEAD, piece->count - 1)]]);
        transfer->read.rows[piece->first_read + i] =
            (struct row_read){.table = piece->table->record.store_id,
                              .size = layout->row_bytes,
                              .key = slots[piece->slots[i]].key,
                              .bytes = bytes};
    }
}

/* Moves as many of the fill's rows to the transfer as it has room for. */
static void take_pieces(struct tiering *tiering, struct fill *fill, struct in_transfer *transfer) {
    transfer->read.count = transfer->piece_count = 0;
    for (uint32_t used = 0;
         fill->started < fill->piece_count && transfer->piece_count < TRANSFER_PIECES;) {
        struct fill_piece *left = &fill->pieces[fill->started];
        if (left->table->dead) {
            give_up(tiering, left);
            fill->started++;
            continue;
        }
        uint32_t bytes = left->table->layout.slot_bytes;
        uint32_t count =
            (uint32_t)min_u64(min_u64(left->count, TRANSFER_ROWS - transfer->read.count),
                              min_u64(BLOCK_ROWS, (tiering->transfer_bytes - used) / bytes));
        if (!count)
            return;
        transfer->pieces[transfer->piece_count++] =
            (struct fill_piece){left->table, left->slots, count, transfer->read.count, used};
        transfer->read.count += count;
        used += count * bytes;
        left->slots += count;
        left->count -= count;
        fill->started += !left->count;
    }
}

static void start_transfer(struct tiering *tiering, struct fill *fill,
                           struct in_transfer *transfer) {
    take_pieces(tiering, fill, transfer);
    if (!transfer->read.count)
        return;
    pool_spread(tiering->pool, transfer->piece_count, transfer->read.count, describe_piece,
                transfer);
    transfer->fill = fill;
    transfer->read_done = false;
    fill->transfers++;
    store_read(fill->model->store, &transfer->read);
}

struct arrival {
    struct in_transfer *transfer;
    _Atomic uint32_t found;
};

static void place_piece(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct arrival *arrival = context;
    const struct fill_piece *piece = &arrival->transfer->pieces[index];
    const struct row_read *reads = arrival->transfer->read.rows + piece->first_read;
    struct tiering_scratch *scratch = arrival->transfer->tiering->scratch;
    struct cache *cache = &arrival->transfer->tiering->tiers[TIER_DEVICE];
    uint32_t bytes = piece->table->layout.slot_bytes;
    struct row_init *inits = scratch->inits + piece->first_read;
    struct row_move moves[BLOCK_ROWS];
    uint32_t found = 0;
    for (uint32_t i = 0; i < piece->count; i++) {
        prefetch_to_write(&cache->slots[piece->slots[min_u64(i + AHEAD, piece->count - 1)]]);
        struct slot *row = &cache->slots[piece->slots[i]];
        uint64_t place = cache_place(cache, piece->slots[i], bytes);
        row->stamp = reads[i].found || reads[i].absent ? reads[i].stamp : 0;
        row->flags = reads[i].found ? SLOT_EXISTS : reads[i].absent ? SLOT_ABSENT : 0;
        if (reads[i].absent)
            cache->absences[piece->slots[i]] = reads[i].absence;
        if (reads[i].found)
            moves[found++] = (struct row_move){place, piece->offset + i * bytes, bytes};
        else
            inits[i - found] = (struct row_init){place, row->key};
    }
    memcpy(scratch->row_moves + atomic_fetch_add(&arrival->found, found), moves,
           found * sizeof *moves);
    scratch->init_lists[index] =
        (struct init_list){&piece->table->layout, inits, piece->count - found};
}

static void place_rows(struct tiering *tiering, struct in_transfer *transfer) {
    struct backend *backend = tiering->backend;
    struct arrival arrival = {.transfer = transfer};
    pool_spread(tiering->pool, transfer->piece_count, transfer->read.count, place_piece, &arrival);
    if (arrival.found) {
        backend->ops->upload(backend, &transfer->staging, tiering->scratch->row_moves,
                             arrival.found);
        transfer->fence = backend->ops->fence(backend);
    }
    if (arrival.found < transfer->read.count)
        backend->ops->initialize(backend, tiering->scratch->init_lists, transfer->piece_count);
}

static void end_transfer(struct tiering *tiering, struct in_transfer *transfer) {
    struct fill *fill = transfer->fill;
    const embc_error *error = &transfer->read.error;
    if (error->status == EMBC_OK)
        place_rows(tiering, transfer);
    else if (fill->owner && fill->owner->fill_status == EMBC_OK)
        fill->owner->fill_status = FAIL(fill->owner->error, error->status, "%s", error->message);
    fill->failed |= error->status != EMBC_OK;
    for (uint32_t i = 0; i < transfer->piece_count; i++)
        (error->status == EMBC_OK ? end_loading : give_up)(tiering, &transfer->pieces[i]);
    transfer->fill = NULL;
    fill->transfers--;
}

/* One model leaves a transfer for the others, and its preloads leave one more for its claims. */
static struct in_transfer *free_transfer(struct tiering *tiering, const struct fill *fill) {
    struct in_transfer *found = NULL;
    uint32_t own = 0;
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        struct in_transfer *transfer = &tiering->fills.transfers[i];
        if (transfer->fill)
            own += transfer->fill->model == fill->model;
        else if (!found && tiering->backend->ops->reached(tiering->backend, transfer->fence))
            found = transfer;
    }
    return own < TRANSFERS - (fill->urgent ? 1U : 2U) ? found : NULL;
}

static void advance_fill(struct tiering *tiering, struct fill *fill) {
    while (fill->failed && fill->started < fill->piece_count)
        give_up(tiering, &fill->pieces[fill->started++]);
    for (struct in_transfer *transfer; fill->started < fill->piece_count &&
                                       tiering->evictions.delivered >= fill->last_write &&
                                       (transfer = free_transfer(tiering, fill));)
        start_transfer(tiering, fill, transfer);
    if (fill->started == fill->piece_count && !fill->transfers) {
        TAILQ_REMOVE(&tiering->fills.live, fill, link);
        free(fill);
    }
}

static void advance_fills(struct tiering *tiering, bool urgent) {
    for (struct fill *fill = TAILQ_FIRST(&tiering->fills.live), *next; fill; fill = next) {
        next = TAILQ_NEXT(fill, link);
        if (fill->urgent == urgent)
            advance_fill(tiering, fill);
    }
}

void fills_advance(struct tiering *tiering) {
    struct fills *fills = &tiering->fills;
    for (uint32_t i = 0; fills->loading && i < TRANSFERS; i++)
        if (fills->transfers[i].fill && fills->transfers[i].read_done)
            end_transfer(tiering, &fills->transfers[i]);
    advance_fills(tiering, true);
    advance_fills(tiering, false);
}
