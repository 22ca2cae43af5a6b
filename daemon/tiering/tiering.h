/* Tiering: it gets a plan's rows into the first tier, and the rows that they displace out of it.
 * One thread calls. No call waits for the disk or the device: one that cannot finish says so, and
 * is made again after tiering_changed() has been true.
 *
 * The states of a row:
 *
 *            a claim misses           its bytes arrive          a step or a write
 *     absent --------------> loading ------------------> clean -------------------> dirty
 *                            ^  ^  ^                      | ^                        | |
 *                            |  |  |              evicted | '-- copied for a --------' | evicted
 *                            |  |  |                      v     checkpoint             |
 *                            |  |  '------ in RAM <---- queued <-----------------------'
 *                            |  |            |            |
 *                            |  |  evicted,  |            | dirty, and RAM has no room
 *                            |  |  and dirty v            v
 *                            |  '-------- in the write-back buffer
 *                            |                     |
 *                            '----------------- on disk
 *
 * "Loading", "clean" and "dirty" are in the first tier, and "queued" is in the eviction queue. A
 * clean row that leaves the last tier is just forgotten, since the store has the same bytes. A row
 * takes its dirty mark along through the queue and the RAM tier. An absent row, which has never
 * been changed, loads as its initial value.
 *
 * The states of a claim:
 *
 *      .---------- its turn comes ------- QUEUED    EMPTYING ---> NEW, once the tier is empty
 *      v                                    ^          ^
 *     NEW --- misses, and others need room -'          | it cannot get whole pages
 *      |----- misses, and it is first in line ---> EVICTING
 *      |                                               | every row has a slot
 *      |                                               v
 *      |----- no misses, but rows are loading ----> LOADING ----> NEW, if another's fill fails
 *      |                                               |
 *      '--> all rows are loaded: ready, unpinned      HELD: ready, and pinned
 *
 * Invariants. tiering_check() checks 1 to 6, and test builds call it after every pump.
 *  1. A row is in one place at most: loaded in the first tier, evicted in the queue, or in the RAM
 *     tier. That copy is the newest. The queue may also have copies that a checkpoint needs.
 *  2. A model's dirty counts equal its rows that carry each mark, over both tiers and the queue.
 *  3. A slot's pins equal the number of pinning claims whose plans have it.
 *  4. The loading counts, of each table and of all, equal the slots that are SLOT_LOADING. Such a
 *     slot is in the first tier, and is not dirty.
 *  5. Only the claim at the head of the queue for room holds pins while it still lacks slots. All
 *     others that hold pins can finish without room, so no plan that fits by itself starves.
 *  6. A table that has not `spilled` has no row in the RAM tier, and none evicted in the queue.
 *  7. The queue delivers in order, and a fill starts only when the queue has delivered all that it
 *     had when the miss was found. So a fill never reads an older version of a row.
 *  8. A checkpoint switches its model to the other mark, and needs just the rows with the old one.
 *     Each goes to the store once, before it changes again, and is clean from then on. */
#ifndef EMBC_TIERING_H
#define EMBC_TIERING_H

#include "daemon/model/model.h"
#include "daemon/plan/plan.h"
#include "kernels/backend.h"

#include <sys/queue.h>

struct tiering;

enum { TRANSFER_ROWS = 4096 }; /* the most rows that go through one staging buffer at a time */

struct tiering_options {
    struct pool *pool;
    struct backend *backend;
    struct storage *storage;
    const struct table_registry *tables;
    uint32_t transfer_bytes;     /* the size of each staging buffer */
    void (*wake)(void *context); /* called from any thread when tiering_advance() has work */
    void *wake_context;
};

/* Both tiers start with no room: see tiering_resize(). */
embc_status tiering_create(const struct tiering_options *, struct tiering **, embc_error *);
/* The back end must be idle, and no read under way. NULL is allowed. */
void tiering_destroy(struct tiering *);

/* The most RAM that it takes apart from the rows themselves. */
uint64_t tiering_bookkeeping_bound(uint64_t cache_bytes, uint64_t host_bytes);
uint64_t tiering_staging_bound(uint32_t transfer_bytes);

/* Delivers the evicted rows and places the missed rows that have arrived, and starts more reads. */
void tiering_advance(struct tiering *);
/* Says that the write-back buffer may have room again. */
void tiering_unblock(struct tiering *);
/* Whether anything has happened since the last call that could let a waiting caller go on. */
bool tiering_changed(struct tiering *);
bool tiering_is_loading(const struct tiering *);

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

/* ---- Claims: having all of a plan's rows in the first tier at once ---- */

enum claim_purpose {
    CLAIM_LOOKUP, /* counts as hits and misses, and as a use for the eviction policy */
    CLAIM_READ,
    CLAIM_CHANGE,
};

enum claim_state {
    CLAIM_NEW,
    CLAIM_QUEUED,
    CLAIM_EVICTING,
    /* Its hits are so scattered that its misses, of another size, cannot get whole pages. It has
     * let go of them, and empties the tier. */
    CLAIM_EMPTYING,
    CLAIM_LOADING,
    CLAIM_HELD,
};

/* A place in the queue of those who need room in the first tier. */
struct room_turn {
    bool queued;
    TAILQ_ENTRY(room_turn) link;
};

/* How a fill tells the claim that started it of a failure. */
struct fill_owner {
    struct fill *fill; /* NULL once the fill has ended */
    embc_error *error; /* filled if it fails */
    embc_status status;
};

/* The caller sets the first five and zeroes the rest, which is private. */
struct claim {
    struct model *model;
    struct plan *plan;
    enum claim_purpose purpose;
    const char *what;  /* "lookup", for messages */
    embc_error *error; /* where a failure is described; it must stay until claim_end() */

    enum claim_state state;
    struct room_turn turn;
    struct fill_owner filling;
    bool counted; /* its hits and misses have been counted */
    bool pinned;
    LIST_ENTRY(claim) pinning_link;
    bool backed_up; /* its victims wait for room in the eviction queue */
    bool saving;    /* some of its rows still have to be copied for an open checkpoint */
    bool stuck;     /* what it would have to evict is pinned or loading, as of `releases` */
    uint64_t releases;
    uint64_t purges;  /* how many tables had died when it last checked its own */
    uint64_t barrier; /* how many rows the eviction queue had taken when it found its misses */
    uint32_t loaded;  /* the plan's rows before this one are known to be loaded */
    uint64_t since_ns;
};

/* Call it until `ready`. The plan's places then hold the rows' present values, with expired rows
 * reset, and with CLAIM_CHANGE no checkpoint needs them. Use them before any other call that is not
 * about this claim, or else call this again first. */
embc_status claim_advance(struct tiering *, struct claim *, bool *ready);
/* What a claim that is not ready waits for, for the log. */
const char *claim_waits_for(const struct claim *);
/* It is also for a claim that failed, or is all zeros. */
void claim_end(struct tiering *, struct claim *);

/* These three are for the rows of a claim that is ready. `row` is an index into its plan. */

/* Gives a row's stamp, and says whether the row exists. */
bool claim_stamp_of(const struct tiering *, const struct claim *, uint32_t row, uint64_t *stamp);
/* Raises the step count of each of the plan's tables, and notes that this step changed all rows. */
void claim_note_step(struct tiering *, const struct claim *);
void claim_note_write(struct tiering *, const struct claim *, uint32_t row, uint64_t stamp);

/* ---- Hints, which change speed and never a result ---- */

/* Has the plan's rows evicted last, from when they are next looked for until it is unreserved. */
void tiering_reserve(struct tiering *, struct plan *);
void tiering_unreserve(struct tiering *, struct plan *);

/* Call these before a lookup's claim, and after the lookup has been answered. */
void tiering_age_rows(struct tiering *, const struct plan *);
void tiering_observe_lookup(struct tiering *, const struct plan *);
/* As advisor_curve(). */
uint32_t tiering_advice(const struct tiering *, embc_advice *points, uint32_t capacity);

/* Bringing a reserved plan's rows in ahead of its claim. It starts as zeros, and is private. */
struct preload {
    bool backed_up; /* its victims wait for room in the eviction queue */
    bool crowded;   /* all that it could evict was reserved, as of `reservations_ended` */
    uint64_t reservations_ended;
};

/* Starts to load what it can without evicting reserved rows, unless a claim needs room. Returns
 * true when there is nothing more for it to do. */
bool preload_advance(struct tiering *, struct preload *, struct model *, struct plan *);

/* ---- Sweeps over both tiers, which go a short slice at a time ---- */

/* Where a sweep is. It starts as zeros. */
struct sweep {
    uint32_t tiers_done;
    uint32_t slot;
};

enum sweep_end {
    SWEEP_DONE,
    SWEEP_PAUSED,  /* it got on: let others run, and call again */
    SWEEP_BLOCKED, /* call again when something has changed */
};

/* `ready` is false while the eviction queue still has rows of a checkpoint that was abandoned. */
embc_status tiering_may_checkpoint(struct tiering *, const struct model *, bool *ready,
                                   embc_error *);
/* Begins one, in the store too: see invariant 8. */
void tiering_begin_checkpoint(struct model *);
/* Hands the checkpoint's rows to the store. It is done when the store has them all. */
enum sweep_end tiering_save_checkpoint(struct tiering *, struct model *, struct sweep *);
/* The rows that the store did not get stay dirty. The caller abandons it in the store. */
void tiering_abandon_checkpoint(struct tiering *, struct model *);

/* Makes a table dead. Its rows are never saved from now on, and claims on it fail. */
void tiering_kill_table(struct tiering *, struct table *);
/* Drops the rows of a model's dead tables. Start the sweep after the last one was killed. */
enum sweep_end tiering_purge(struct tiering *, struct model *, struct sweep *);

/* ---- Resizing ---- */

/* The caller sets `bytes` and zeroes the rest, which is private. */
struct tier_resize {
    uint64_t bytes[TIER_COUNT];

    struct room_turn turn;
    bool allocated;
    uint32_t page_bytes[TIER_COUNT];
    struct advisor *advisor; /* for a first tier of a new size; else NULL */
};

/* Call it until `done`. Claims that miss wait meanwhile. After a failure the old sizes stay. */
embc_status tiering_resize(struct tiering *, struct tier_resize *, bool *done, embc_error *);
/* It is also for a resize that failed. */
void tiering_end_resize(struct tiering *, struct tier_resize *);

#endif
