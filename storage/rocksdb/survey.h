/* A database's files and key ranges, as plain data, for choosing where to reclaim space. */
#ifndef EMBC_STORAGE_ROCKSDB_SURVEY_H
#define EMBC_STORAGE_ROCKSDB_SURVEY_H

#include "storage/rocksdb/levels.h"

/* The files below level 0 whose keys overlap those of no other range. */
struct surveyed_range {
    struct entry_key last;
    uint64_t bytes;
    uint64_t run_bytes;   /* in its largest level, all of whose keys are distinct */
    uint64_t newer_bytes; /* above the level that its compaction writes */
    /* Of `run_bytes`, what may have expired or been dropped since it was last filtered. */
    uint64_t expirable_bytes;
    uint64_t unfiltered_for; /* by how many versions of the watermarks */
};

enum { NO_RANGE = -1 };

struct surveyed_file {
    uint64_t id, bytes;
    int range; /* NO_RANGE in level 0, and for a file that compactions go round */
};

/* Release the two arrays with free(). */
struct survey {
    struct level_sizes levels;
    struct surveyed_range *ranges; /* by key */
    struct surveyed_file *files;   /* those of level 0 come first, from the oldest */
    size_t range_count, file_count;
};

#endif
