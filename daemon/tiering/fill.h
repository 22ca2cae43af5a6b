/* Fills: bringing the bytes of claimed slots in, from the RAM tier, the store or the initial value.
 * A slot is SLOT_LOADING until the back end has been told to write it. If its read fails it is
 * dropped, so that nobody ever takes a row that could not be read for a new one. */
#ifndef EMBC_FILL_H
#define EMBC_FILL_H

#include "daemon/tiering/rows.h"

#include <stdatomic.h>
#include <sys/queue.h>

struct fill {
    struct fill_owner *owner; /* may be NULL */
    bool urgent;              /* a claim's, which goes ahead of those of preloads */
    bool failed;
    uint64_t barrier; /* the eviction queue must have delivered this many rows first */
    uint32_t count;
    uint32_t started;   /* how many of `slots` have been given to transfers */
    uint32_t transfers; /* how many are still reading for it */
    TAILQ_ENTRY(fill) link;
    uint32_t slots[];
};

/* The missed rows that are fetched together, into one staging buffer. */
struct in_transfer {
    struct tiering *tiering;
    struct buffer staging;
    struct store_read read;
    uint32_t *slots;   /* [TRANSFER_ROWS], beside read.rows */
    struct fill *fill; /* while it is reading */
    atomic_bool read_done;
    uint64_t fence; /* it is free again when this is reached */
};

struct fills {
    struct in_transfer transfers[TRANSFERS];
    struct row_move *moves;    /* [TRANSFER_ROWS] */
    TAILQ_HEAD(, fill) queued; /* those with rows that are not started */
    uint64_t loading;          /* how many slots are SLOT_LOADING */
};

embc_status fills_init(struct tiering *, embc_error *);
void fills_free(struct tiering *);
void fills_advance(struct tiering *);

/* With room for `capacity` slots; NULL when out of memory. */
struct fill *fill_create(uint32_t capacity, uint64_t barrier);
/* Marks the slot as loading. All of a fill's slots are of one model. */
void fill_add(struct tiering *, struct fill *, struct table *, uint32_t slot);
/* Takes the fill over, even an empty one. Without an owner it is a preload's. */
void fill_start(struct tiering *, struct fill *, struct fill_owner *);
/* The fill goes on without telling its owner anything more. */
void fill_disown(struct fill_owner *);

#endif
