/* A plan in the making, and the passes that planner.c describes. For those two files alone. */
#ifndef EMBC_PASSES_H
#define EMBC_PASSES_H

#include "daemon/plan/dedup.h"
#include "daemon/plan/plan.h"

#include <stdatomic.h>

enum { MAX_PART_BITS = 10 };

/* What the copy pass finds in a piece. */
struct piece_summary {
    float largest_weight;
    uint32_t *cursors; /* in a split table: its count of keys in each part, later where they go */
};

struct part {
    uint32_t table;
    uint32_t begin;
    uint32_t end;
    uint32_t first_row;
    uint32_t row_count;
    uint32_t most_uses;
};

/* The keys, their rows and their uses: in the order of the request, or grouped by part. */
struct key_arrays {
    uint64_t *keys;
    uint32_t *rows;
    struct use_arrays uses;
};

struct planning {
    struct planner *planner;
    const struct plan_source *sources;
    unsigned flags;
    struct plan *plan;
    bool weighted, scaled, shared, split; /* whether any feature or table is */
    atomic_bool bad_offsets;
    uint32_t pass; /* the one in hand, in `passes` */
    bool pass_begun;
    uint32_t progress;

    struct account *account;
    struct block own;         /* has this struct, and then what number_tables() needs */
    uint32_t *feature_tables; /* [feature_count]: each one's index among the tables */

    struct block scratch;
    struct piece_summary *summaries; /* by piece */
    struct part *parts;
    uint32_t part_count;
    uint32_t *cursors;
    uint64_t cursor_count;
    struct key_arrays given;
    struct key_arrays sorted; /* for split tables */
    uint64_t *distinct;

    /* Each thread's: a hash table, and later the bags and scales of a direct table. */
    struct block workspaces;
    uint64_t workspace_size;
};

static inline bool is_direct(const struct plan *plan, uint32_t table) {
    return plan->batch.tables[table].feature_count == 1 && !plan->tables[table].part_bits;
}

static inline struct plan_table *table_of_piece(const struct plan *plan, uint32_t piece) {
    return &plan->tables[plan->batch.features[plan->pieces[piece].feature].table];
}

/* Each takes the planning as its context. These are over pieces, ... */
pool_task offsets_pass, copy_pass, split_pass, join_pass;
/* ... and these over parts. */
pool_task dedup_pass, transpose_pass;

/* It follows offsets_pass(), on the caller's thread. */
embc_status check_offsets(struct planning *, embc_error *);

#endif
