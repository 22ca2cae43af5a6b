/* When a database's runs are merged. New runs are in level 0, and overlap. Each other level is one
 * sorted run, older than those with lower numbers. Two merges can go on at once: a young one, of
 * new runs and perhaps the newest levels, and a full one, of all levels into the last.
 * A full one takes only the next share of the keys, so that stale rows never fill all at once. */
#ifndef EMBC_STORAGE_SHAPE_H
#define EMBC_STORAGE_SHAPE_H

#include <stdbool.h>
#include <stdint.h>

enum { LEVELS = 64, LAST_LEVEL = LEVELS - 1, YOUNG_RUNS = 16, WIDEST_MERGE = 48 };

/* In one file. It bounds the guide that a merge drafts in memory. */
enum { MOST_MERGED_ROWS = 1 << 19 };

enum merge_kind { MERGE_YOUNG, MERGE_FULL, MERGE_KINDS };

struct shape {
    unsigned new_runs;
    uint64_t bytes[LEVELS];
};

struct merge {
    unsigned new_runs;     /* it takes this many of the oldest, */
    unsigned first, end;   /* and the levels from `first` (1 or more) to before `end` */
    unsigned output;       /* a level; 0 where there is no merge */
    uint64_t input_bytes;  /* about, for all keys */
    uint64_t enough_bytes; /* a full one ends once it has taken this much from the newer levels */
};

uint64_t shape_bytes(const struct shape *, unsigned first, unsigned end);

/* The merge of this kind that is due, given the one of the other kind that is under way. A `forced`
 * one is due if it has anything to take. */
struct merge shape_next_merge(const struct shape *, enum merge_kind, const struct merge *other,
                              bool forced);

#endif
