/* Files that are no longer needed. Each is either renamed and overwritten by a new file, because
 * many disks write faster to blocks that are already allocated, or deleted a piece at a time,
 * because many disks hold up reads while they free a large file. Any thread may call. */
#ifndef EMBC_STORAGE_IO_RECYCLER_H
#define EMBC_STORAGE_IO_RECYCLER_H

#include "storage/io/progress.h"

#include <stdbool.h>
#include <stdint.h>

struct recycler;

/* Returns NULL when out of memory. */
struct recycler *recycler_create(void);
/* Deletes all the files that it still has. */
void recycler_destroy(struct recycler *);

/* Takes a file over, or deletes it at once when out of memory. An `orphan` is a file that an
 * earlier daemon left behind. It is never reused, because the last writes of a daemon that was
 * killed may still be on their way to it. */
void recycler_add(struct recycler *, const char *path, uint64_t size, bool orphan);

/* Renames a recycled file to `path`, if there is one that is not much larger than `likely_bytes`.
 */
void recycler_reuse(struct recycler *, const char *path, uint64_t likely_bytes);

/* While any pause lasts, files are only deleted. */
void recycler_pause(struct recycler *);
void recycler_resume(struct recycler *);

/* Deletes up to 16 MiB from the end of one file, taking orphans first. */
void recycler_delete_some(struct recycler *);
/* Returns when none is left, also of those that other threads were deleting. */
void recycler_delete_all(struct recycler *, struct progress_hook);

struct recycler_usage {
    uint64_t files, bytes; /* orphans included */
    uint64_t orphans;
};
struct recycler_usage recycler_usage(struct recycler *);

#endif
