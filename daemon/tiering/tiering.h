/* Tiering: it gets a plan's rows into the first tier, and the rows that they displace out of it.
 * One thread calls, and all work on rows is spread over the pool. No call waits for the disk or the
 * device. One that cannot finish is blocked, and is made again after tiering_changed() has been
 * true. One that outlasts the pool's turn is paused, and is made again in another.
 *
 * The states of a row:
 *
 *            a claim misses           its bytes arrive          a step or a write
 *     absent --------------> loading ------------------> clean -------------------> dirty
 *                             ^  ^                       | ^ ^                       | |
 *                             |  |               demoted | | '----- queued for ------' | demoted
 *                             |  |                       v | promoted  the store       |
 *                             |  |                      in RAM <-----------------------'
 *                             |  |                         |
 *                             |  |                         | evicted from the last tier, and dirty
 *                             |  |                         v
 *                             |  '-- in the write-back <- queued
 *                             |         buffer
 *                             |            |
 *                             '-------- on disk
 *
 * "Loading", "clean" and "dirty" are in the first tier, and "queued" is in the eviction queue. A
 * row takes its dirty mark to the RAM tier and back. It loses the mark when a copy of it is queued,
 * because the store has reserved room for all that the queue takes. A clean row that leaves the
 * last tier is just forgotten. An absent row, which has never been changed, loads as its initial
 * value. So does a key that waits or was deleted. Its slot is SLOT_ABSENT, and goes through the
 * same states, but the store gets its absence and none of its bytes.
 *
 * The states of a claim:
 *
 *     NEW --> FINDING -- misses --> QUEUED -- its turn --> ADMITTING -- it cannot get --> EMPTYING
 *              ^  |                  |  ^                   |   |       whole pages          |
 *              |  |                  |  '- its store is full'   | every row has a slot       |
 *              |  '---- no misses ---|--------------------> LOADING --> HELD --> READY       |
 *              |                     | others were admitted     | a fill failed              |
 *              '---------------------'--------------------------'----------------------------'
 *
 * Invariants. tiering_check() checks 1 to 6, and test builds call it after every pump.
 *  1. A row is in one tier at most. That copy is the newest.
 *  2. A model's dirty counts equal its rows that carry each mark, over both tiers.
 *  3. A slot's pins equal the number of plans that have it in a pinned range.
 *  4. The loading counts, of each table and of all, equal the slots that are SLOT_LOADING. Such a
 *     slot is in the first tier, and is not dirty.
 *  5. A plan's pins are firm only while its claim can finish without more room, or has the turn to
 *     make it. That claim may revoke all others, so no plan that fits by itself starves.
 *  6. A table's counts of cached rows equal its slots in each tier.
 *  7. The queue delivers in order, and a fill starts only when it has delivered all that could hold
 *     the fill's rows. So a fill never reads an older version of a row.
 *  8. A checkpoint switches its model to the other mark, and needs just the rows with the old one.
 *     Each goes to the store once, before it changes again, and is clean from then on. */
#ifndef EMBC_TIERING_H
#define EMBC_TIERING_H

#include "daemon/model/model.h"
#include "daemon/plan/plan.h"
#include "kernels/backend.h"

#include <sys/queue.h>

struct tiering;

enum { TRANSFER_ROWS = 4096 }; /* the most rows that go to or from the store in one transfer */

struct tiering_options {
    struct pool *pool;
    struct backend *backend;
    const struct table_registry *tables;
    uint32_t transfer_bytes;     /* the most bytes in one transfer */
    void (*wake)(void *context); /* called from any thread; answer it with tiering_wake() */
    void *wake_context;
};

/* Both tiers start with no room: see tiering_resize(). */
embc_status tiering_create(const struct tiering_options *, struct tiering **, embc_error *);
/* The back end must be idle, and tiering not busy. NULL is allowed. */
void tiering_destroy(struct tiering *);

/* The most RAM that it takes apart from the rows themselves. */
uint64_t tiering_bookkeeping_bound(uint64_t cache_bytes, uint64_t host_bytes);
uint64_t tiering_staging_bound(uint32_t transfer_bytes);

/* Hands on the evicted rows and places the missed rows that have arrived, and starts more reads. */
void tiering_advance(struct tiering *);
/* Says that another thread has got on, so that a store or the eviction queue may have room.
 * Blocked calls are then made again. */
void tiering_wake(struct tiering *);
/* Whether anything has happened since the last call that could let a blocked caller go on. */
bool tiering_changed(struct tiering *);
/* Whether rows are on their way to or from a store. */
bool tiering_is_busy(const struct tiering *);

/* Fails with the first invariant that does not hold. It visits every slot. */
embc_status tiering_check(const struct tiering *, embc_error *);

struct tier_usage {
    uint64_t size_bytes;
    uint64_t used_bytes;
    uint64_t rows;
};

struct tier_usage tiering_usage(const struct tiering *, enum tier);
/* The time for which evicted rows have waited for room in the write-back buffer. */
uint64_t tiering_back_pressure_ns(const struct tiering *);

enum outcome { OUTCOME_DONE, OUTCOME_PAUSED, OUTCOME_BLOCKED };

/* What keeps rows from being evicted or saved. */
enum obstacle {
    OBSTACLE_NONE,
    OBSTACLE_TURN,        /* the pool's turn is over */
    OBSTACLE_QUEUE,       /* the eviction queue is full */
    OBSTACLE_STORE,       /* the caller's own store has no room */
    OBSTACLE_OTHER_STORE, /* all that could be evicted is dirty, and its store has no room */
    OBSTACLE_PINS,        /* what is in the way is pinned or loading */
    OBSTACLE_MEMORY,
};

/* Who met an obstacle need not try again until something has changed. It starts as zeros. */
struct holdup {
    enum obstacle obstacle;
    uint64_t wakes; /* tiering's two counts, at that time */
    uint64_t releases;
};

/* ---- Claims: having all of a plan's rows in the first tier at once ---- */

enum claim_purpose {
    CLAIM_LOOKUP, /* counts as hits and misses, and as a use for the eviction policy */
    CLAIM_READ,
    CLAIM_CHANGE,
    /* It brings a prefetch's rows in while no other claim needs room, and revokes no pins. It is
     * done once their reads have been started, or if they cannot all fit. */
    CLAIM_PRELOAD,
};

enum claim_state {
    CLAIM_NEW,
    CLAIM_FINDING,
    CLAIM_QUEUED,
    CLAIM_ADMITTING,
    /* Its hits are so scattered that its misses, of another size, cannot get whole pages. It has
     * let go of them, and empties the tier. */
    CLAIM_EMPTYING,
    CLAIM_LOADING,
    CLAIM_HELD, /* its rows are there, and it passes the model's gate and prepares them */
    CLAIM_READY,
};

/* A place in the queue of those who need room in the first tier. */
struct room_turn {
    bool queued;
    struct model *model; /* NULL for a resize */
    bool stalled;        /* it has set that model's `stalled` */
    TAILQ_ENTRY(room_turn) link;
};

/* The caller sets the first six and zeroes the rest, which is private. */
struct claim {
    struct model *model;
    struct plan *plan;
    enum claim_purpose purpose;
    bool shares_cache; /* other models are connected: see tiering_write_back() */
    const char *what;  /* "lookup", for messages */
    embc_error *error; /* where a failure is described; it must stay until claim_end() */

    enum claim_state state;
    struct room_turn turn;
    struct holdup holdup;
    struct gate_pass pass;
    embc_status fill_status; /* of the fills that it started */
    bool counted;            /* its hits and misses have been counted */
    uint64_t purges;         /* how many tables had died when it last checked its own */
    uint32_t saved;       /* the ranges before this one have no row that a checkpoint needs ... */
    uint64_t saved_as_of; /* ... unless this has changed: see prepare.c */
    uint32_t blanked;     /* the ranges before this one have no expired row */
    uint32_t reset;       /* and those before this one no waiting key that a step has updated */
    uint32_t noted;       /* the progress of claim_note_step() */
    uint64_t admitted;    /* how many rows it has given slots */
    uint64_t find_ns;
    uint64_t since_ns;
};

/* Call it until it is done. The plan's places then hold the rows' present values, with expired rows
 * reset, and with CLAIM_CHANGE no checkpoint needs them. That stays so until claim_end(), and the
 * model's gate is held meanwhile. A plan has one claim at a time. */
embc_status claim_advance(struct tiering *, struct claim *, enum outcome *);
/* What a claim that is blocked waits for, for the log. */
const char *claim_waits_for(const struct claim *);
/* It is also for a claim that failed, or is all zeros. The plan keeps its pins until another claim
 * needs the room, so that its own next claim has nothing to find. */
void claim_end(struct tiering *, struct claim *);

/* Unpins the rows of a plan that has no claim. This must come before the plan is freed. */
void tiering_release(struct tiering *, struct plan *);
/* The same, but false if the pool's turn ends first. `progress` starts as 0. */
bool tiering_release_in_turns(struct tiering *, struct plan *, uint32_t *progress);

/* Gives a plan from plan_join() the pins of its parts, if they have all of theirs and no claims. */
embc_status tiering_pass_pins(struct tiering *, struct plan *const *parts, uint32_t count,
                              struct plan *joined, embc_error *);

/* These are for the rows of a claim that is done. Rows are in the order of its plan. */

/* Gives a row's stamp, and says whether the row exists. */
bool claim_stamp_of(const struct tiering *, const struct claim *, uint32_t row, uint64_t *stamp);
/* How many keys of one of the plan's tables will still wait after a step. */
uint32_t claim_count_waiting(const struct tiering *, const struct claim *, uint32_t table);
/* Raises the step count of each of the plan's tables, notes that this step changed all rows and
 * counts, unpins them, and lets others expire. False if the pool's turn ends first. */
bool claim_note_step(struct tiering *, struct claim *);
/* The same for a write, with each row's stamp. */
void claim_note_writes(struct tiering *, const struct claim *, const uint64_t *stamps);
/* Deletes the rows and counts of a plan of one table and up to TRANSFER_ROWS rows. It says whether
 * there were any. */
bool claim_delete_rows(struct tiering *, const struct claim *);

/* ---- Hints, which change speed and never a result. lookahead.h has more. ---- */

/* Call these before a lookup's claim, and after the lookup has been answered. */
void tiering_age_rows(struct tiering *, const struct plan *);
void tiering_observe_lookup(struct tiering *, const struct plan *);
/* As advisor_curve(). */
uint32_t tiering_advice(const struct tiering *, embc_advice *points, uint32_t capacity);

/* ---- Sweeps over both tiers ---- */

/* It starts as zeros. */
struct sweep {
    uint64_t position; /* in the RAM tier's slots, followed by the first tier's */
    struct holdup holdup;
    uint64_t last_write; /* of its model, when it had queued all its rows; 0 until then */
};

/* False while the eviction queue has rows of the model. It takes no more until this is true. */
bool tiering_may_checkpoint(struct tiering *, struct model *);
/* Begins one, in the store too: see invariant 8. No claim that changes rows may be past the gate.
 */
void tiering_begin_checkpoint(struct model *);
/* Hands the checkpoint's rows to the store. It is done when the store has them all. */
enum outcome tiering_save_checkpoint(struct tiering *, struct model *, struct sweep *);
/* The rows that the store did not get stay dirty. The caller abandons it in the store. */
void tiering_abandon_checkpoint(struct tiering *, struct model *);

/* A model whose store failed could not give up its dirty rows. So while it shares the cache, it
 * keeps no more than fill the RAM tier and seven eighths of the first. This writes the others back
 * early, and leaves room for `more_bytes`. */
enum obstacle tiering_write_back(struct tiering *, struct model *, uint64_t more_bytes);

/* Makes a table dead. Its rows are never saved from now on, and claims on it fail. */
void tiering_kill_table(struct tiering *, struct table *);
/* Drops the rows of a model's dead tables. Start the sweep after the last one was killed. */
enum outcome tiering_purge(struct tiering *, struct model *, struct sweep *);

struct key_filter;
/* Drops the rows that the filter may have, and all rows of tables that are `replaced`. The model
 * must have no dirty row, and no claim but preloads, which wait until the second call. */
enum outcome tiering_forget(struct tiering *, struct model *, const struct key_filter *,
                            struct sweep *);
void tiering_end_forgetting(struct tiering *, struct model *);

/* ---- Resizing ---- */

/* The caller sets `bytes` and zeroes the rest, which is private. */
struct tier_resize {
    uint64_t bytes[TIER_COUNT];

    struct room_turn turn;
    struct holdup holdup;
    bool allocated;
    uint32_t page_bytes[TIER_COUNT];
    struct advisor *advisor; /* for a first tier of a new size; else NULL */
};

/* Call it until it is done. Claims that miss wait meanwhile. After a failure the old sizes stay. */
embc_status tiering_resize(struct tiering *, struct tier_resize *, enum outcome *, embc_error *);
/* It is also for a resize that failed. */
void tiering_end_resize(struct tiering *, struct tier_resize *);

#endif
