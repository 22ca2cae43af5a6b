/* Decides which compaction is due. The scheme is size-tiered, like RocksDB's universal compaction,
 * with two kinds that may run at the same time:
 *
 * - A level-0 compaction makes one sorted run of the files in level 0, and takes the newest levels
 *   along if there are too many.
 * - A bottommost compaction merges all other levels into the bottommost. It takes one range of the
 *   keys at a time, so that only that range ever has as many stale rows as live ones. */
#ifndef EMBC_STORAGE_COMPACTION_PICKER_H
#define EMBC_STORAGE_COMPACTION_PICKER_H

#include "storage/rocksdb/levels.h"

#include <stdbool.h>

enum {
    LEVEL0_TRIGGER = 16,      /* a level-0 compaction is due at this many files */
    MOST_LEVEL0_INPUTS = 48,  /* and takes at most this many */
    FEWEST_LEVEL0_INPUTS = 4, /* fewer files are not worth a compaction */
};

enum compaction_kind { COMPACT_LEVEL0, COMPACT_BOTTOMMOST, COMPACTION_KINDS };

/* The compaction of this kind that is due, or all zeros. `other` is the running one of the other
 * kind, whose inputs it must leave alone. */
struct compaction pick_compaction(const struct level_sizes *, enum compaction_kind,
                                  const struct compaction *other);

/* The bytes in levels that are waiting to be merged into the bottommost. */
uint64_t pending_compaction_bytes(const struct level_sizes *);

#endif
