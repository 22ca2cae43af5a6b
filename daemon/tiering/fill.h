/* Fills: bringing the bytes of admitted rows in from their store, or else their initial values.
 * A slot is SLOT_LOADING until the back end has been told to write it. If its read fails it is
 * SLOT_LOST, so that nobody ever takes a row that could not be read for a new one. */
#ifndef EMBC_FILL_H
#define EMBC_FILL_H

#include "daemon/tiering/tiering.h"

#include <stdatomic.h>
#include <sys/queue.h>

enum {
    TRANSFERS = 8, /* how many are under way in each direction */
    TRANSFER_PIECES = 256,
};

/* Some slots of one table. */
struct fill_piece {
    struct table *table;
    const uint32_t *slots;
    uint32_t count;
    uint32_t first_read; /* these two: where they are in a transfer */
    uint32_t offset;
};

/* The rows of one model that one round of admissions has to read. */
struct fill {
    uint64_t number;
    struct model *model;
    struct claim *owner; /* it is told of a failure; may be NULL */
    bool urgent;         /* a claim waits for it, so it goes ahead of those of preloads */
    bool failed;
    uint64_t last_write; /* the eviction queue must have delivered this one first */
    uint32_t *slots;
    uint32_t piece_count;
    uint32_t started;   /* how many of its pieces have been given to transfers */
    uint32_t transfers; /* how many are still reading for it */
    TAILQ_ENTRY(fill) link;
    struct fill_piece pieces[];
};

/* The missed rows that are read together, into one staging buffer. */
struct in_transfer {
    struct tiering *tiering;
    struct buffer staging;
    struct store_read read;
    struct fill_piece pieces[TRANSFER_PIECES];
    uint32_t piece_count;
    struct fill *fill; /* while it is reading */
    atomic_bool read_done;
    uint64_t fence; /* it is free again when this is reached */
};

struct fills {
    struct in_transfer transfers[TRANSFERS];
    TAILQ_HEAD(, fill) live; /* oldest first */
    uint64_t last_number;
    uint64_t loading; /* how many slots are SLOT_LOADING */
};

embc_status fills_init(struct tiering *, embc_error *);
void fills_free(struct tiering *);
void fills_advance(struct tiering *);

/* With room for `capacity` slots, in as many pieces as the claim's plan has ranges. NULL when out
 * of memory. */
struct fill *fill_create(struct tiering *, struct claim *, uint32_t capacity, uint64_t last_write);
/* Makes a piece of `count` of its slots, from `first` on, which are SLOT_LOADING. */
void fill_add(struct tiering *, struct fill *, struct table *, uint32_t first, uint32_t count);
/* Takes the fill over, even an empty one, and returns how many rows it has. */
uint32_t fill_start(struct tiering *, struct fill *);

/* Whether any fill is still loading rows of the claim's plan. Those become urgent. */
bool fills_awaited(struct tiering *, const struct claim *);
/* Its fills go on without telling it anything more. */
void fills_disown(struct tiering *, const struct claim *);

/* A buffer for transfers in either direction. Destroying one that is still zeroed does nothing. */
embc_status staging_create(struct tiering *, size_t bytes, struct buffer *, embc_error *);
void staging_destroy(struct tiering *, struct buffer *);

#endif
