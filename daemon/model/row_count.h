/* How many rows a table has. With expiry, rows are counted in groups of adjacent stamps, and a
 * group leaves the count when all of it has expired: exact up to a ttl of STAMP_GROUPS steps, late
 * by at most one group beyond that, and never dependent on the cache or on compaction. */
#ifndef EMBC_ROW_COUNT_H
#define EMBC_ROW_COUNT_H

#include "protocol/base/table_spec.h"

enum { STAMP_GROUPS = 1024, STAMP_RING = STAMP_GROUPS + 2 };

static inline bool has_expired(const struct table_info *table, uint64_t stamp) {
    return table->spec.ttl_steps && table->step - stamp >= table->spec.ttl_steps;
}

/* The lowest stamp that has not expired. */
uint64_t oldest_live_stamp(const struct table_info *);

/* `ring` has the count of each group, at the group's number modulo STAMP_RING. It is NULL for a
 * table without expiry. Several threads may call these two at once. */

/* It ignores a stamp that has expired. */
void row_count_add(struct table_info *, uint64_t *ring, uint64_t stamp, uint32_t rows);
/* For rows that were counted. It ignores those whose groups have left the count since. */
void row_count_remove(struct table_info *, uint64_t *ring, const uint64_t *stamps, uint32_t count);

/* Raises the table's step count, and says whether a group has expired. */
bool row_count_advance(struct table_info *, uint64_t *ring, uint64_t step);

#endif
