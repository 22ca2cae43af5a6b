/* The watermarks of each table: compaction may drop the table's entries that are dead by them. This
 * is how expired rows, deletions and dropped tables leave the disk. The caller does any locking. */
#ifndef EMBC_STORAGE_ROCKSDB_WATERMARKS_H
#define EMBC_STORAGE_ROCKSDB_WATERMARKS_H

#include "storage/sst/expiry.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The stamp in the watermark of a dropped table's rows. */
#define WATERMARK_DROPPED UINT64_MAX

static inline bool is_dropped(const struct expiry *expiry) {
    return expiry->rows.stamp == WATERMARK_DROPPED;
}

/* A commit manifest stores this as it is, so its layout is part of the format. */
struct table_watermark {
    uint64_t table;
    struct expiry expiry;
};

/* All zeros is an empty set, in which every table's watermarks are 0. */
struct watermarks {
    struct table_watermark *items; /* sorted by table */
    size_t count;
    uint64_t version; /* rises with each change; it is not stored */
};

/* The result lasts until the set changes. */
const struct expiry *watermarks_get(const struct watermarks *, uint32_t table);
/* Whether any table from `first` to `last` has a watermark. */
bool watermarks_cover(const struct watermarks *, uint32_t first, uint32_t last);
/* These two return false when out of memory. A watermark is never lowered, and the table is
 * covered from then on, even if all of its watermarks are 0. */
bool watermarks_raise(struct watermarks *, uint32_t table, struct expiry);
bool watermarks_copy(struct watermarks *to, const struct watermarks *from);
void watermarks_free(struct watermarks *);

#ifdef __cplusplus
}
#endif
#endif
