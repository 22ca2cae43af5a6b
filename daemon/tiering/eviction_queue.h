/* The eviction queue: copies of dirty rows on their way from either tier to their stores.
 *
 * It takes rows only when their store has reserved room for them, so it never waits for a disk, and
 * no model can hold up another's rows in it. The back end copies them into a ring, and a thread of
 * the queue's own puts them into the stores, in order. A queued row cannot be looked up, so a fill
 * first waits for the queue: see invariant 7. */
#ifndef EMBC_EVICTION_QUEUE_H
#define EMBC_EVICTION_QUEUE_H

#include "daemon/tiering/slot_lists.h"

#include <pthread.h>
#include <stdatomic.h>

enum { QUEUE_WRITES = 256 };

/* Rows of one model, size and mark. In the ring, their descriptions are followed by their bytes. */
struct queued_write {
    struct store *store;
    struct store_write write;
    const struct stored_row *rows;
    uint64_t fence;    /* the ring has their bytes once this is reached */
    uint64_t ring_end; /* the ring is free up to here once it is delivered */
};

/* Writes are numbered from 1, and write n is at n - 1 modulo QUEUE_WRITES. */
struct eviction_queue {
    struct buffer ring;
    uint64_t ring_begin, ring_end; /* they only rise, and are taken modulo its size */
    struct queued_write writes[QUEUE_WRITES];
    uint64_t added;
    uint64_t delivered;  /* `put`, as of the last eviction_queue_advance() */
    uint64_t refused_ns; /* since when a store has had no room; 0 if the last one asked had some */
    uint64_t back_pressure_ns;

    bool has_thread;
    pthread_t thread;
    pthread_mutex_t lock; /* held to change the next two */
    pthread_cond_t work;
    uint64_t arrived; /* the writes whose fences have been reached */
    bool stopping;
    _Atomic uint64_t put; /* those that the thread has put into their stores */
};

embc_status eviction_queue_init(struct tiering *, embc_error *);
void eviction_queue_free(struct tiering *);
void eviction_queue_advance(struct tiering *);

/* Queues copies of dirty rows that are alike, which makes them clean. It takes as many as it can
 * from the start of the list, and leaves `count` at that many. In the `background`, it leaves room
 * for evictions. */
enum obstacle eviction_queue_add(struct tiering *, struct slot_list *, bool background);

/* The same for any dirty rows of one model. */
enum obstacle eviction_queue_save(struct tiering *, struct slot_list, bool background);

#endif
