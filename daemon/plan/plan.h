/* A plan: a private copy of some features' keys, their distinct rows, and the transpose, which
 * lists for each row where it is used.
 * Making one reads nothing of the cache, so it can be made early and kept. Tiering finds its slots.
 * Its contents do not depend on the number of threads. */
#ifndef EMBC_PLAN_H
#define EMBC_PLAN_H

#include "daemon/model/table.h"
#include "daemon/plan/budget.h"
#include "kernels/batch.h"
#include "kernels/pool.h"

#include <sys/queue.h>

/* A feature, as a client or another plan has it. A client's arrays may change at any time. */
struct plan_source {
    struct table *table;
    embc_pooling pooling;
    uint32_t key_count;
    uint32_t bag_count;
    const uint64_t *keys;
    const int64_t *offsets;          /* as a client gave them, unchecked */
    const uint32_t *checked_offsets; /* or those of a plan, in their place */
    const float *weights;
};

struct plan_table {
    struct table *table;
    uint32_t first_key;
    uint32_t key_count;
    uint32_t most_uses;   /* the most that one row has */
    float largest_weight; /* in magnitude; infinite if one is not finite */
    uint32_t missing;     /* rows that had no slot when tiering last looked for them */
    uint32_t first_part;  /* planning splits its keys into 2^part_bits parts, from this one on */
    uint32_t part_bits;
};

/* Some keys and bags of one feature: the unit in which passes over keys are spread over threads.
 * The two ranges are equal shares of the feature's, and need not match each other. */
struct key_piece {
    uint32_t feature;
    uint32_t begin;
    uint32_t end;
    uint32_t first_bag;
    uint32_t end_bag;
};

enum { RANGE_ROWS = 2048 };

/* Up to RANGE_ROWS rows of one table: the unit in which passes over rows are spread. */
struct row_range {
    uint32_t table;
    uint32_t begin;
    uint32_t end;

    /* Tiering's. They start as zeros. */
    bool pinned;      /* its slots have been looked for, and those that were found are pinned */
    bool touched;     /* the policy has counted this use of its rows */
    uint32_t missing; /* how many of its slots are NO_SLOT */
    uint64_t fills;   /* a bit, by number modulo 64, for each fill that was loading one of them */
};

/* Where a plan's rows are in the first tier. The planner only makes room for this, and tiering
 * fills it in: see tiering/pins.h. */
struct placement {
    uint32_t *slots;     /* [row_count] */
    uint64_t *places;    /* [row_count]: see kernels/backend.h */
    uint16_t *next_uses; /* [row_count]: for each row's slot, if `forecast` */
    bool forecast;
    bool touch; /* finding its rows counts as a use of them */

    bool listed; /* it may hold pins, so it is in tiering's list of such plans */
    bool firm;   /* its pins may not be revoked */
    TAILQ_ENTRY(plan) link;
    uint32_t progress; /* of the pass that finds its rows */
    uint64_t losses;   /* its model's count, when it was listed */

    bool located; /* all ranges are pinned, and the fields below are set */
    uint32_t missing;
    uint32_t first_missing; /* no range before this one has misses */
    uint64_t fills;         /* as in a range */
    uint64_t newest_fill;   /* no later one counts */
    /* Tiering's counts from when its misses were found: see admit.c. */
    uint64_t admissions, host_evictions, last_write, demoted;
};

struct plan {
    struct batch batch;
    struct plan_table *tables; /* [batch.table_count] */
    uint64_t *keys;            /* [key_count]; NULL once the plan is thin */
    uint32_t *uses; /* [row_count + 1]: as batch.row_uses, but also without a transpose */
    struct key_piece *pieces;
    uint32_t piece_count;
    struct row_range *ranges;
    uint32_t range_count;
    uint64_t row_bytes; /* the slot bytes of all its rows */

    struct placement placement;
    bool attached; /* the back end has its copy of the batch */

    uint32_t references;
    struct account *account;
    struct block head_block;      /* has this struct, and the arrays by table and feature */
    struct block key_block;       /* has the arrays by key */
    struct block row_block;       /* has the arrays by row */
    struct block placement_block; /* has those of the placement */
};

struct planner {
    struct pool *pool;
    uint64_t seed;
};

enum plan_flag {
    PLAN_TRANSPOSE = 1, /* a step can use it */
    PLAN_OPTIONAL = 2,  /* it fails rather than have prefetches dropped to make room for it */
};

/* ---- planner.c ---- */

/* A plan in the making. */
struct planning;

/* The sources, and their arrays, must stay until planning_end(). */
embc_status planning_begin(struct planner *, struct account *, const struct plan_source *,
                           uint32_t count, unsigned flags, struct planning **, embc_error *);
/* Goes on until the plan is made, or the pool's turn is over, which leaves `made` NULL. The plan
 * starts with one reference, and holds one to each of its tables. */
embc_status planning_advance(struct planning *, struct plan **made, embc_error *);
/* NULL is allowed. */
void planning_end(struct planning *);

/* All three in one call, for a plan that is small. */
embc_status plan_make(struct planner *, struct account *, const struct plan_source *,
                      uint32_t count, unsigned flags, struct plan **, embc_error *);

/* ---- plan.c ---- */

void plan_free(struct plan *);

/* Allocates the arrays of its placement, unless it has them. */
embc_status plan_make_placement(struct plan *, embc_error *);

/* Frees its arrays by key, which are most of it. A thin plan still knows its rows, so it can bring
 * them into the cache, but no kernel can use it. */
void plan_thin(struct plan *);

/* Fails if one of its tables has been dropped. */
embc_status plan_check_tables(const struct plan *, embc_error *);

/* One of a plan's features, to make another plan from. */
struct plan_source plan_feature(const struct plan *, uint32_t feature);

/* ---- joining.c ---- */

/* Makes one plan for a step over several, which have transposes and no table in common. It has
 * their rows in their order, and no keys: it is thin, but the kernels of a step can use it. */
embc_status plan_join(struct pool *, struct plan *const *parts, uint32_t count, struct plan **,
                      embc_error *);

/* ---- matching.c ---- */

/* A hash of the features' shapes, and of a few of their keys. */
uint64_t plan_digest(const struct plan_source *, uint32_t count);

/* Finding whether making a plan of some features would give a plan that exists, and is not thin.
 * The caller sets the first three and zeroes the rest. */
struct plan_comparison {
    const struct plan *plan;
    const struct plan_source *sources;
    uint32_t count;

    uint32_t progress;
    _Atomic bool differs; /* the answer */
};

/* False if the pool's turn ended first. */
bool plan_compare(struct pool *, struct plan_comparison *);

#endif
