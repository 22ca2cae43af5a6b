/* How many rows and waiting keys a table has, and which of them have expired. All of it follows
 * from the sequence of requests, and none from the cache or from compaction.
 *
 * A key has expired once its age is below its table's watermark. To know how many that are, a table
 * with ttl_steps or max_rows counts its keys in groups of adjacent ages, and a group leaves the
 * count when all of it is below the watermark.
 *
 * - ttl_steps raises the watermark with each step. Groups start on a grid of stamps, so the count
 * is exact up to a ttl of STAMP_GROUPS steps, and late by at most one group beyond that.
 * - max_rows raises it by whole groups, which steps keep to about a 128th of the bound. Writes can
 *   make a group much larger, and the table is then recounted before that group expires. */
#ifndef EMBC_ROW_COUNT_H
#define EMBC_ROW_COUNT_H

#include "daemon/model/age_groups.h"
#include "daemon/model/catalog.h"

enum {
    STAMP_GROUPS = 1024,
    BOUND_GROUPS = 128, /* a group should have max_rows divided by this */
    MOST_GROUPS = STAMP_GROUPS + 4 + 7 * BOUND_GROUPS,
};

static inline bool has_expired(const struct table_info *table, uint64_t key, uint64_t stamp) {
    return age_is_below(key, stamp, table->expiry.rows);
}

static inline bool has_expired_rows(const struct table_info *table) {
    return table->expiry.rows.stamp || table->expiry.rows.rank;
}

/* Whether no key can wait, and none expires by its rank. */
static inline bool is_plain(const struct table_info *table) {
    return !table->spec.admit_after && !table->spec.max_rows && !table->altered;
}

/* How many stamps lie between two lines of the grid; 0 without ttl_steps. */
static inline uint64_t grid_of(const struct table_spec *spec) {
    return spec->ttl_steps ? (spec->ttl_steps - 1) / STAMP_GROUPS + 1 : 0;
}

/* The lowest stamp that ttl_steps leaves alive at this step. */
uint64_t oldest_live_stamp(const struct table_spec *, uint64_t step);

/* ---- A record's groups ---- */

/* Gives a record that has no groups the empty ones that its spec and step call for. These two
 * return false when out of memory, and leave it with none. */
bool row_count_start(struct table_record *);
/* Gives it the groups of another record instead, which has the same ttl_steps. */
bool row_count_inherit(struct table_record *, const struct table_record *from);
void row_count_free(struct table_record *);

static inline bool row_count_copy(struct table_record *to, const struct table_record *from) {
    *to = (struct table_record){.info = from->info, .store_id = from->store_id};
    return row_count_inherit(to, from);
}

/* ---- Counting ---- */

/* Changes to a table's counts, which one thread gathers and then applies. Several threads may apply
 * theirs at once. */
struct count_changes {
    struct table_record *record;
    int64_t totals[COUNTED_KINDS];
    int32_t by_group[COUNTED_KINDS][MOST_GROUPS];
};

void count_changes_begin(struct count_changes *, struct table_record *);
/* Adds or, with -1, removes a key. It ignores one that has expired. */
void count_changes_add(struct count_changes *, enum counted, uint64_t key, uint64_t stamp,
                       int32_t amount);
/* For a plain table: `count` rows with these stamps go, and `added` of this step come. */
void count_changes_renew(struct count_changes *, const uint64_t *stamps, uint32_t count,
                         uint32_t added);
void count_changes_apply(const struct count_changes *);

/* The same for one entry of the store. A deletion counts as nothing. */
void row_count_add(struct table_record *, const struct stored_row *);
void row_count_remove(struct table_record *, const struct stored_row *);

/* Gives out the serial number of a deletion, after its row has left the count. The newest deletions
 * are remembered, for deltas: as many as the table has rows, and FEWEST_DELETIONS at least. */
uint64_t row_count_delete(struct table_record *);
enum { FEWEST_DELETIONS = 100000 };

/* ---- Steps. Those that return a number give how many rows have expired. ---- */

/* Raises the table's step count by one, before the step's `keys` are counted. */
void row_count_open_step(struct table_record *, uint32_t keys);
/* Lets keys expire by ttl_steps and max_rows, after they have been. */
uint64_t row_count_close_step(struct table_record *);
/* Raises the table's step count with no step, so that only ttl_steps applies. */
uint64_t row_count_advance(struct table_record *, uint64_t step);

/* Whether a step with `keys` keys might let far more expire than max_rows asks for, because a group
 * is too large. `own` has how many of each kind the step leaves, at least. */
bool row_count_is_too_coarse(const struct table_record *, uint32_t keys,
                             const uint32_t own[COUNTED_KINDS]);

#endif
