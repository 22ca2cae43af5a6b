#include "daemon/tiering/eviction_queue.h"

#include "daemon/tiering/internal.h"
#include "protocol/base/fault.h"

#include <string.h>

/* ---- The thread ---- */

static void *deliver(void *context) {
    struct tiering *tiering = context;
    struct eviction_queue *queue = &tiering->evictions;
    pthread_setname_np(pthread_self(), "embc-evict");
    for (;;) {
        pthread_mutex_lock(&queue->lock);
        while (queue->put == queue->arrived && !queue->stopping)
            pthread_cond_wait(&queue->work, &queue->lock);
        bool due = queue->put < queue->arrived;
        pthread_mutex_unlock(&queue->lock);
        if (!due)
            return NULL;
        const struct queued_write *write = &queue->writes[queue->put % QUEUE_WRITES];
        fault_point("evict_rows");
        store_put(write->store, &write->write, write->rows);
        queue->put++;
        tiering->wake(tiering->wake_context);
    }
}

embc_status eviction_queue_init(struct tiering *tiering, embc_error *error) {
    struct eviction_queue *queue = &tiering->evictions;
    TRY(staging_create(tiering, TRANSFERS * (size_t)tiering->transfer_bytes, &queue->ring, error));
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->work, NULL);
    int number = pthread_create(&queue->thread, NULL, deliver, tiering);
    queue->has_thread = number == 0;
    if (number)
        return FAIL(error, EMBC_NO_MEMORY, "cannot start a thread: %s", strerror(number));
    return EMBC_OK;
}

void eviction_queue_free(struct tiering *tiering) {
    struct eviction_queue *queue = &tiering->evictions;
    if (queue->has_thread) {
        pthread_mutex_lock(&queue->lock);
        queue->stopping = true;
        pthread_mutex_unlock(&queue->lock);
        pthread_cond_signal(&queue->work);
        pthread_join(queue->thread, NULL);
    }
    staging_destroy(tiering, &queue->ring);
}

static void hand_on(struct tiering *tiering) {
    struct eviction_queue *queue = &tiering->evictions;
    struct backend *backend = tiering->backend;
    uint64_t arrived = queue->arrived;
    while (arrived < queue->added &&
           backend->ops->reached(backend, queue->writes[arrived % QUEUE_WRITES].fence))
        arrived++;
    if (arrived == queue->arrived)
        return;
    pthread_mutex_lock(&queue->lock);
    queue->arrived = arrived;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->work);
}

void eviction_queue_advance(struct tiering *tiering) {
    struct eviction_queue *queue = &tiering->evictions;
    hand_on(tiering);
    uint64_t put = queue->put;
    if (put == queue->delivered)
        return;
    queue->delivered = put;
    queue->ring_begin = queue->writes[(put - 1) % QUEUE_WRITES].ring_end;
    note_wake(tiering);
}

/* ---- Adding rows ---- */

/* How many rows fit at the ring's end. It moves that to the ring's start if none do, and also when
 * the ring is empty, so that light use stays in the same few pages. */
static uint32_t ring_room(struct tiering *tiering, uint32_t row_bytes, bool background) {
    struct eviction_queue *queue = &tiering->evictions;
    uint64_t size = TRANSFERS * (uint64_t)tiering->transfer_bytes;
    uint64_t share = background ? 2 : 1;
    if (queue->added - queue->delivered >= QUEUE_WRITES / share)
        return 0;
    uint64_t next_lap = round_up(queue->ring_end, size);
    if (queue->added == queue->delivered)
        queue->ring_begin = queue->ring_end = next_lap;
    else if (next_lap - queue->ring_end < row_bytes && next_lap - queue->ring_begin < size)
        queue->ring_end = next_lap;
    uint64_t free_bytes = size / share - min_u64(size / share, queue->ring_end - queue->ring_begin);
    uint64_t bytes = min_u64(free_bytes, size - queue->ring_end % size);
    return (uint32_t)min_u64(min_u64(bytes, tiering->transfer_bytes) / row_bytes, TRANSFER_ROWS);
}

static bool reserve(struct eviction_queue *queue, struct store *store, struct store_write *write) {
    bool granted = store_reserve(store, write);
    if (write->background || (granted && !queue->refused_ns))
        return granted;
    uint64_t now_ns = monotonic_ns();
    queue->back_pressure_ns += queue->refused_ns ? now_ns - queue->refused_ns : 0;
    queue->refused_ns = granted ? 0 : now_ns;
    return granted;
}

struct write_layout {
    struct tiering *tiering;
    struct slot_list list;
    uint32_t slot_bytes;
    struct stored_row *rows;
    uint32_t first_offset; /* of their bytes, in the ring */
};

static void describe_block(void *context, uint32_t block, uint32_t thread) {
    (void)thread;
    const struct write_layout *layout = context;
    struct tiering *tiering = layout->tiering;
    const struct cache *cache = &tiering->tiers[layout->list.tier];
    uint32_t end = (uint32_t)min_u64((block + 1) * (uint64_t)BLOCK_ROWS, layout->list.count);
    for (uint32_t i = block * BLOCK_ROWS; i < end; i++) {
        prefetch_to_write(&cache->slots[layout->list.slots[min_u64(i + AHEAD, end - 1)]]);
        uint32_t slot = layout->list.slots[i];
        struct slot *row = &cache->slots[slot];
        const struct table *table = table_of(tiering, row);
        uint32_t offset = layout->first_offset + i * layout->slot_bytes;
        layout->rows[i] = (struct stored_row){table->record.store_id,
                                              table->layout.row_bytes,
                                              row->key,
                                              row->stamp,
                                              {tiering->evictions.ring.host + offset}};
        if (row->flags & SLOT_ABSENT) {
            layout->rows[i].size = 0;
            layout->rows[i].absence = cache->absences[slot];
        }
        tiering->scratch->row_moves[i] = (struct row_move){
            cache_place(cache, slot, layout->slot_bytes), offset, layout->slot_bytes};
        row->dirty = 0;
    }
}

static void add_write(struct tiering *tiering, struct store *store, struct store_write write,
                      struct slot_list list) {
    struct eviction_queue *queue = &tiering->evictions;
    struct backend *backend = tiering->backend;
    uint32_t offset = (uint32_t)(queue->ring_end % (TRANSFERS * (uint64_t)tiering->transfer_bytes));
    uint32_t rows_bytes = list.count * (uint32_t)sizeof(struct stored_row);
    struct write_layout layout = {tiering, list, write.largest_size,
                                  (struct stored_row *)(queue->ring.host + offset),
                                  offset + rows_bytes};
    pool_spread(tiering->pool, (uint32_t)divide_up(list.count, BLOCK_ROWS), list.count,
                describe_block, &layout);
    (list.tier == TIER_DEVICE ? backend->ops->download : backend->ops->download_host)(
        backend, &queue->ring, tiering->scratch->row_moves, list.count);
    queue->ring_end += rows_bytes + (uint64_t)list.count * write.largest_size;
    queue->writes[queue->added++ % QUEUE_WRITES] = (struct queued_write){
        store, write, layout.rows, backend->ops->fence(backend), queue->ring_end};
    hand_on(tiering);
}

_Static_assert(sizeof(struct stored_row) % MIN_SLOT_BYTES == 0, "rows in the ring are aligned");

enum obstacle eviction_queue_add(struct tiering *tiering, struct slot_list *list, bool background) {
    const struct slot *first = &tiering->tiers[list->tier].slots[list->slots[0]];
    struct model *model = table_of(tiering, first)->model;
    uint32_t slot_bytes = table_of(tiering, first)->layout.slot_bytes;
    uint8_t mark = first->dirty;
    struct slot_list left = *list;
    for (list->count = 0; left.count;) {
        uint32_t room = ring_room(tiering, slot_bytes + sizeof(struct stored_row), background);
        if (!room || model->rows.draining)
            return OBSTACLE_QUEUE;
        struct store_write write = {.count = (uint32_t)min_u64(room, left.count),
                                    .largest_size = slot_bytes,
                                    .for_checkpoint = mark == checkpoint_mark(model),
                                    .background = background};
        if (!reserve(&tiering->evictions, model->store, &write))
            return OBSTACLE_STORE;
        add_write(tiering, model->store, write, slots_take(&left, write.count));
        list->count += write.count;
        model->rows.dirty_counts[mark] -= write.count;
        model->rows.dirty_bytes -= (uint64_t)write.count * slot_bytes;
        model->rows.last_write = tiering->evictions.added;
    }
    return OBSTACLE_NONE;
}

enum obstacle eviction_queue_save(struct tiering *tiering, struct slot_list list, bool background) {
    enum obstacle obstacle = OBSTACLE_NONE;
    while (list.count && obstacle == OBSTACLE_NONE) {
        struct slot_list alike = slots_take_alike(tiering, &list);
        obstacle = eviction_queue_add(tiering, &alike, background);
    }
    return obstacle;
}
