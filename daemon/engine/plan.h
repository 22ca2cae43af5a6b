/* A plan: a private copy of some features' keys, their distinct rows, and the transpose.
 * Making one reads nothing of the cache, so it can be made early and kept; claim.h finds its slots.
 * Its contents do not depend on the number of threads. */
#ifndef EMBC_PLAN_H
#define EMBC_PLAN_H

#include "daemon/engine/budget.h"
#include "daemon/engine/table.h"
#include "kernels/batch.h"
#include "kernels/pool.h"

/* A feature, as a client or another plan has it. A client's arrays may change at any time. */
struct plan_source {
    struct table *table;
    embc_pooling pooling;
    uint32_t key_count;
    uint32_t bag_count;
    const uint64_t *keys;
    const int64_t *offsets;          /* a client's */
    const uint32_t *checked_offsets; /* or a plan's */
    const float *weights;
};

struct plan_table {
    struct table *table;
    uint32_t first_key;
    uint32_t key_count;
    uint32_t most_uses;   /* of one row */
    float largest_weight; /* in magnitude; infinite if one is not finite */
    uint32_t missing;     /* rows without a slot, when they were last looked for */
    uint32_t first_part;  /* the planner's */
    uint32_t part_bits;
};

/* Some rows of one table: the unit in which passes over rows are spread over threads. */
struct row_range {
    uint32_t table;
    uint32_t begin;
    uint32_t end;
    uint32_t counts[2]; /* what the pass counted */
};

struct plan {
    struct batch batch;
    struct plan_table *tables; /* beside batch.tables */
    uint64_t *keys;            /* [key_count] */
    uint32_t *uses;            /* [row_count + 1]: batch.row_uses, in every plan */
    struct row_range *ranges;
    uint32_t range_count;

    uint32_t *slots;   /* [row_count] */
    uint64_t *places;  /* [row_count] */
    bool searched;     /* `slots` has been filled, however long ago */
    bool located;      /* all rows were in those slots, and loaded, when ... */
    uint64_t removals; /* ... the cache had this count */
    uint32_t name;     /* see names.h; 0 if it has none */
    bool attached;     /* to the back end */

    uint32_t references;
    struct account *account;
    struct block key_block; /* the plan itself is in it */
    struct block row_block;
};

struct planner {
    struct pool *pool;
    uint64_t seed;
    uint64_t plans_made;
};

enum plan_flag {
    PLAN_TRANSPOSE = 1,
    PLAN_OPTIONAL = 2, /* nothing gives way to its memory */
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

/* Calls `visit` for items 0 to count - 1, on several threads if `work` (about a key's worth each)
 * is enough to repay that. */
void spread(struct pool *, uint32_t count, uint64_t work, pool_task *visit, void *context);

#endif
