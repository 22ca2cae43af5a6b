/* A watermark for each table: compaction may drop the table's rows whose stamps are below it. This
 * is how expired rows and dropped tables leave the disk. The caller does any locking. */
#ifndef EMBC_STORAGE_ROCKSDB_WATERMARKS_H
#define EMBC_STORAGE_ROCKSDB_WATERMARKS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The watermark of a dropped table. */
#define WATERMARK_DROPPED UINT64_MAX

/* A commit manifest stores this as it is, so its layout is part of the format. */
struct table_watermark {
    uint64_t table;
    uint64_t stamp;
};

/* All zeros is an empty set, in which every table's watermark is 0. */
struct watermarks {
    struct table_watermark *items; /* sorted by table */
    size_t count;
    uint64_t version; /* rises with each change; it is not stored */
};

uint64_t watermarks_get(const struct watermarks *, uint32_t table);
/* Whether any table from `first` to `last` has a watermark. */
bool watermarks_cover(const struct watermarks *, uint32_t first, uint32_t last);
/* These two return false when out of memory. A watermark is never lowered. */
bool watermarks_raise(struct watermarks *, uint32_t table, uint64_t stamp);
bool watermarks_copy(struct watermarks *to, const struct watermarks *from);
void watermarks_free(struct watermarks *);

#ifdef __cplusplus
}
#endif
#endif
