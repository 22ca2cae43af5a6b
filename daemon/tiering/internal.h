/* Tiering's state, for the files of this folder alone. */
#ifndef EMBC_TIERING_INTERNAL_H
#define EMBC_TIERING_INTERNAL_H

#include "daemon/cache/advisor.h"
#include "daemon/cache/evict.h"
#include "daemon/tiering/eviction_queue.h"
#include "daemon/tiering/fill.h"
#include "protocol/base/util.h"

enum {
    BATCH_ROWS = 1 << 17, /* the most rows that one round of passes works on */
    BATCH_LISTS = 4096,   /* and the most ranges */
    BLOCK_ROWS = 256, /* few enough that their slots stay in the first-level cache and the TLB */
    AHEAD = 16,       /* how many rows a loop prefetches ahead of itself */
};

/* Arrays for one round of passes. Nothing is kept in them from one call of tiering to the next. */
struct tiering_scratch {
    uint32_t listed[TIER_COUNT][BATCH_ROWS];
    uint32_t partitioned[BATCH_ROWS];
    struct tier_move tier_moves[BATCH_ROWS];
    struct row_init inits[BATCH_ROWS];
    struct row_move row_moves[TRANSFER_ROWS];
    struct move_list move_lists[BATCH_LISTS];
    struct init_list init_lists[BATCH_LISTS];
    /* For admit.c: a range's share of the round. */
    struct admission {
        struct row_range *range;
        const uint32_t *slots; /* the free ones that it gets */
        uint32_t first;        /* where its rows are in the arrays above */
        uint32_t count;
    } admissions[BATCH_LISTS];
};

TAILQ_HEAD(plan_list, plan);

struct tiering {
    struct pool *pool;
    struct backend *backend;
    const struct table_registry *tables;
    uint32_t transfer_bytes;
    void (*wake)(void *context);
    void *wake_context;
    bool changed; /* since tiering_changed() was last called */

    struct cache tiers[TIER_COUNT];
    uint64_t size_bytes[TIER_COUNT];   /* as configured */
    uint64_t memory_bytes[TIER_COUNT]; /* as allocated: whole pages, and more during a resize */
    struct tiering_scratch *scratch;

    struct ranking *ranking;
    struct table_rule *rules; /* [TIER_COUNT][rule_capacity] */
    uint32_t rule_capacity;
    embc_error passed_over; /* why a store that the last eviction passed over fails, if one does */
    struct advisor *advisor;
    LIST_HEAD(, lookahead) lookaheads; /* those that have forecasts */
    uint16_t last_forecast;

    struct eviction_queue evictions;
    struct fills fills;
    struct plan_list pinning; /* the plans that hold pins, oldest first */
    TAILQ_HEAD(, room_turn) room_queue;
    struct room_turn *room_holder; /* only it evicts and admits; may be NULL */

    /* These only rise. */
    uint64_t wakes;          /* when a store or the eviction queue may have gained room */
    uint64_t releases;       /* when slots or pins may have become free to take */
    uint64_t purges;         /* when a table dies */
    uint64_t admissions;     /* when rows enter the first tier */
    uint64_t host_evictions; /* when rows are evicted from the RAM tier */
    uint64_t demoted;        /* the back end's fence after the last demotion */
};

static inline struct table *table_of(const struct tiering *tiering, const struct slot *row) {
    return tiering->tables->tables[row->table];
}

/* The steps that a key of the first tier has waited for so far. */
static inline uint32_t waiting_count(const struct cache *cache, const struct table *table,
                                     uint32_t slot) {
    const struct slot *row = &cache->slots[slot];
    if (!(row->flags & SLOT_ABSENT) ||
        age_is_below(row->key, row->stamp, table->record.info.expiry.waiting))
        return 0;
    return (uint32_t)cache->absences[slot].count;
}

/* Whether it has no row even after the step in hand. */
static inline bool goes_on_waiting(const struct cache *cache, const struct table *table,
                                   uint32_t slot) {
    return !(cache->slots[slot].flags & SLOT_EXISTS) &&
           waiting_count(cache, table, slot) + 1 < table->record.info.spec.admit_after;
}

/* The mark of the rows that the model's open checkpoint needs. Without one, no row has it. */
static inline uint8_t checkpoint_mark(const struct model *model) {
    return MARK_END - model->rows.mark;
}

static inline bool checkpoint_has_rows(const struct model *model) {
    return model->rows.dirty_counts[checkpoint_mark(model)] > 0;
}

static inline void note_release(struct tiering *tiering) {
    tiering->releases++;
    tiering->changed = true;
}

static inline void note_wake(struct tiering *tiering) {
    tiering->wakes++;
    tiering->changed = true;
}

/* How many rows a round takes, of those that are `left`: a slice for the pool. */
uint32_t batch_rows(const struct tiering *, uint64_t left);

/* Notes an obstacle, or that there is none, and returns what that means for the caller. */
enum outcome hold_up(const struct tiering *, struct holdup *, enum obstacle);
/* Whether nothing has happened that could have removed the obstacle. */
bool is_held_up(const struct tiering *, const struct holdup *);
/* Fails with the cause if the obstacle is a store that cannot write. `model` may be NULL. */
embc_status check_obstacle(struct tiering *, struct model *, enum obstacle, embc_error *);

/* admit.c: gives the claim's missing rows the free slots that there are, a round of them, and
 * starts to bring their bytes in. `count` is how many that was. */
embc_status admit_rows(struct tiering *, struct claim *, uint32_t *count);

/* prepare.c: readies the rows of a claim that is past the gate. */
enum obstacle prepare_rows(struct tiering *, struct claim *);
/* prepare.c: undoes a step's update of the keys that go on waiting. False if the turn ends first.
 */
bool reset_waiting(struct tiering *, struct claim *);

/* lookahead.c: ranks the forecasts, and sets the ceilings of their models' tables in `rules`. */
void rank_forecasts(struct tiering *, struct table_rule *rules);

#endif
