/* Fills: bringing the bytes of claimed slots in, from the RAM tier, the store or the initial value.
 * A slot is SLOT_LOADING until the back end has been told to write it. If its read fails it is
 * dropped, so that nobody ever takes a row that could not be read for a new one. */
#ifndef EMBC_FILL_H
#define EMBC_FILL_H

#include "daemon/engine/tiers.h"

#include <stdatomic.h>
#include <sys/queue.h>

/* Who waits for a fill. It may leave early, by fill_disown(). */
struct fill_owner {
    struct fill *fill; /* NULL once that has ended */
    embc_error *error; /* filled if it fails */
    embc_status status;
};

struct fill {
    struct fill_owner *owner; /* may be NULL */
    bool urgent;              /* else a prefetch's, which gives way */
    bool failed;
    uint64_t barrier; /* the outflow must have delivered this many rows */
    uint32_t count;
    uint32_t started;
    uint32_t transfers; /* that are reading for it */
    TAILQ_ENTRY(fill) link;
    uint32_t slots[];
};

struct in_transfer {
    struct engine *engine;
    struct buffer staging;
    struct store_read read;
    uint32_t *slots;   /* [TRANSFER_ROWS], beside read.rows */
    struct fill *fill; /* while it is reading */
    atomic_bool read_done;
    uint64_t fence; /* it is free again when this is reached */
};

struct inflow {
    struct in_transfer transfers[TRANSFERS];
    struct row_move *moves;    /* [TRANSFER_ROWS] */
    TAILQ_HEAD(, fill) queued; /* those with rows that are not started */
    uint64_t loading;          /* slots */
};

embc_status inflow_init(struct engine *, embc_error *);
void inflow_free(struct engine *);
void inflow_advance(struct engine *);

/* With room for `capacity` slots; NULL when out of memory. */
struct fill *fill_create(uint32_t capacity, uint64_t barrier);
/* Marks the slot as loading. All of a fill's slots are of one model. */
void fill_add(struct engine *, struct fill *, struct table *, uint32_t slot);
/* Takes the fill over, even an empty one. Without an owner it is a prefetch's. */
void fill_start(struct engine *, struct fill *, struct fill_owner *);
void fill_disown(struct fill_owner *);

#endif
