/* An immutable list of a database's sorted runs, newest first, with their files open for point
 * reads. A run is a set of SST files whose key ranges do not overlap. The list is what LevelDB
 * calls a version: each change to the files makes a new one.
 *
 * Lists that follow each other share the files that they have in common, so only one thread at a
 * time may create or free them. Any thread may search one. */
#ifndef EMBC_STORAGE_SST_RUN_LIST_H
#define EMBC_STORAGE_SST_RUN_LIST_H

#include "storage/io/file.h"
#include "storage/sst/entry.h"
#include "storage/sst/sst_file.h"

struct index_cache;
struct run_list;

/* An SST file's place in the database. */
struct listed_sst {
    struct sst_file *sst;
    uint32_t run; /* from 0 for the newest, with no gaps */
    struct entry_key first, last;
};

/* An SST file that is open for point reads. */
struct open_sst {
    struct sst_file *sst; /* a reference */
    struct sst_metadata metadata;
    struct file *file;
    uint64_t first_page_id; /* of its hash index, in the index cache */
    uint32_t page_count;
    uint32_t lists; /* how many run lists have it */
};

/* `files` are sorted by run, and within a run by key. Those that are in `previous`, which may be
 * NULL, stay open and keep their cached index pages. */
embc_status run_list_create(struct index_cache *, const struct run_list *previous,
                            const struct listed_sst *files, size_t count, struct run_list **,
                            embc_error *);
void run_list_free(struct run_list *);

uint32_t run_list_run_count(const struct run_list *);
/* The file of this run whose key range covers the key, or NULL. */
const struct open_sst *run_list_find(const struct run_list *, uint32_t run,
                                     const struct entry_key *);

#endif
