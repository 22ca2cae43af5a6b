/* Key ranges (C++ only): the sets of files below level 0 that can be compacted on their own. */
#ifndef EMBC_STORAGE_ROCKSDB_KEY_RANGES_H
#define EMBC_STORAGE_ROCKSDB_KEY_RANGES_H

#include "storage/rocksdb/database_internal.h"

namespace embc {

/* Files from several levels, whose keys overlap those of no other range. */
struct KeyRange {
    std::vector<const LevelFile *> files;
    unsigned output; /* the level that its compaction writes */
    uint64_t bytes = 0;
    uint64_t newer_bytes = 0; /* in the levels above `output` */
    std::string first_key, last_key;
};

/* Groups the files of the levels from `first` to before `end` into ranges, in key order. Where a
 * file is to be avoided, the ranges have only the files above it, and their output is the level
 * just above it. */
std::vector<KeyRange> ranges_of(const Levels &, unsigned first, unsigned end);

/* The keys at which a compaction of level 0 must end its files, to keep the ranges apart. */
std::vector<std::string> boundaries_of(const Levels &);

/* Whether compacting the range may drop rows that are below these watermarks. */
bool may_expire(const KeyRange &, const watermarks *);

} // namespace embc

#endif
