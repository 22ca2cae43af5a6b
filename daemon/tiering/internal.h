/* Tiering's state, for the files of this folder alone. */
#ifndef EMBC_TIERING_INTERNAL_H
#define EMBC_TIERING_INTERNAL_H

#include "daemon/cache/advisor.h"
#include "daemon/tiering/eviction_queue.h"
#include "daemon/tiering/fill.h"
#include "protocol/base/util.h"

struct claims {
    TAILQ_HEAD(, room_turn) queue;
    LIST_HEAD(, claim) pinning; /* those that hold pins */
    uint64_t releases;          /* rises when slots become evictable */
    uint64_t purges;            /* rises when a table dies */
};

struct tiering {
    struct pool *pool;
    struct backend *backend;
    struct storage *storage;
    const struct table_registry *tables;
    uint32_t transfer_bytes;
    void (*wake)(void *context);
    void *wake_context;
    bool changed; /* since tiering_changed() was last called */

    struct policy policy;
    struct reservations reservations;
    struct advisor *advisor;
    struct cache tiers[TIER_COUNT];
    uint64_t size_bytes[TIER_COUNT];   /* as configured */
    uint64_t memory_bytes[TIER_COUNT]; /* as allocated: whole pages, and more during a resize */
    char *host_rows;                   /* the RAM tier's memory */

    struct eviction_queue evictions;
    struct fills fills;
    struct claims claims;
};

static inline struct table *table_of(const struct tiering *tiering, const struct slot *row) {
    return tiering->tables->tables[row->table];
}

/* Joins the queue for room if need be, and says whether it is at the head. */
bool room_take_turn(struct tiering *, struct room_turn *);
void room_end_turn(struct tiering *, struct room_turn *);

#endif
