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

/* Some rows of one table: the unit in which passes over rows are spread over threads. */
struct row_range {
    uint32_t table;
    uint32_t begin;
    uint32_t end;
    uint32_t counts[2]; /* where the pass in hand leaves its totals */
};

/* Where a plan's rows are in the first tier. The planner only makes room for this, and tiering
 * fills it in. */
struct placement {
    uint32_t *slots;      /* [row_count] */
    uint64_t *places;     /* [row_count]: see kernels/backend.h */
    bool searched;        /* `slots` has been filled at some time, and is a good guess */
    bool complete;        /* every row was loaded in its slot, as of `removals` */
    uint64_t removals;    /* the cache's count of removed rows at that time */
    uint32_t reservation; /* see cache/reservations.h; 0 if it has none */
};

struct plan {
    struct batch batch;
    struct plan_table *tables; /* [batch.table_count] */
    uint64_t *keys;            /* [key_count] */
    uint32_t *uses; /* [row_count + 1]: as batch.row_uses, but also without a transpose */
    struct row_range *ranges;
    uint32_t range_count;

    struct placement placement;
    bool attached; /* the back end has its copy of the batch */

    uint32_t references;
    struct account *account;
    struct block key_block; /* has the arrays by key, and this struct itself */
    struct block row_block; /* has the arrays by row */
};

struct planner {
    struct pool *pool;
    uint64_t seed;
};

enum plan_flag {
    PLAN_TRANSPOSE = 1, /* a step can use it */
    PLAN_OPTIONAL = 2,  /* it fails rather than have prefetches dropped to make room for it */
};

/* The plan starts with one reference, and holds one to each of its tables. */
embc_status plan_make(struct planner *, struct account *, const struct plan_source *,
                      uint32_t count, unsigned flags, struct plan **, embc_error *);
void plan_free(struct plan *);

/* Fails if one of its tables has been dropped. */
embc_status plan_check_tables(const struct plan *, embc_error *);

/* One of a plan's features, to make another plan from. */
struct plan_source plan_feature(const struct plan *, uint32_t feature);

/* Whether making a plan of these features would give this one. */
bool plan_matches(struct pool *, const struct plan *, const struct plan_source *, uint32_t count);

/* Calls `visit` for items 0 to count - 1, on several threads if that pays. `work` is about how many
 * keys or rows all items have together. */
void spread(struct pool *, uint32_t count, uint64_t work, pool_task *visit, void *context);

#endif
