/* The levels of a database's LSM tree, and a compaction between them, as plain data.
 *
 * New SST files go into level 0, where each is a sorted run of its own and may overlap the others.
 * Every other level is one sorted run, or is empty. A higher number means older rows, and the
 * bottommost level has the oldest. */
#ifndef EMBC_STORAGE_ROCKSDB_LEVELS_H
#define EMBC_STORAGE_ROCKSDB_LEVELS_H

#include "storage/sst/entry.h"

/* There are many more levels than runs, so that a new run usually finds an empty level above the
 * newest one, and nothing older has to be rewritten to make room. */
enum { LEVEL_COUNT = 64, BOTTOMMOST_LEVEL = LEVEL_COUNT - 1 };

/* The most rows in one output file of a compaction. It bounds the RAM of the file's index builder.
 */
enum { MOST_COMPACTED_ROWS = 1 << 19 };

struct level_sizes {
    unsigned level0_files;
    uint64_t bytes[LEVEL_COUNT];
    uint64_t largest_level0_file;
    uint64_t largest_range; /* the input of the largest compaction of one key range */
    /* Compactions go round a file that they have failed to read, and try it again later. */
    uint64_t unreadable_file; /* the id of one, or 0 */
    unsigned first_avoided;   /* the first level that has a file to go round, or LEVEL_COUNT */
    uint64_t stuck_bytes;     /* above the bottommost level, that must stay there meanwhile */
};

/* All zeros means no compaction. */
struct compaction {
    unsigned level0_files; /* it takes this many files from level 0, the oldest ones */
    unsigned first, end;   /* and the levels from `first`, which is at least 1, to before `end` */
    unsigned output;       /* the level that it writes; never 0 */
    uint64_t input_bytes;  /* an estimate, for all keys */
    /* A compaction that takes nothing from level 0 goes one key range at a time. It ends once it
     * has taken more than `enough_bytes` from the levels above its output, or before a further
     * range would bring its input above `most_bytes`. */
    uint64_t enough_bytes, most_bytes;
    const struct entry_key *only_key; /* unless it is NULL, it takes just the range with this key */
};

/* The bytes in the levels from `first` to before `end`. */
static inline uint64_t level_bytes(const struct level_sizes *sizes, unsigned first, unsigned end) {
    uint64_t bytes = 0;
    for (unsigned level = first; level < end; level++)
        bytes += sizes->bytes[level];
    return bytes;
}

/* The first level from `level` on that has rows, or LEVEL_COUNT. */
static inline unsigned level_next_used(const struct level_sizes *sizes, unsigned level) {
    while (level < LEVEL_COUNT && !sizes->bytes[level])
        level++;
    return level;
}

/* How many levels from 1 to before `end` have rows. */
static inline unsigned level_count_used(const struct level_sizes *sizes, unsigned end) {
    unsigned count = 0;
    for (unsigned level = 1; level < end; level++)
        count += sizes->bytes[level] != 0;
    return count;
}

#endif
