/* The write-back buffer: rows on their way to disk, in pages that all stores share. A row stays
 * readable here until its SST file is in the database, so a reader that looks here first never sees
 * an older version. Nothing is allocated after the start. The caller locks, but the rows of a
 * sealed batch never change. */
#ifndef EMBC_STORAGE_WRITEBACK_H
#define EMBC_STORAGE_WRITEBACK_H

#include "storage/sst/row_sort.h"
#include "storage/storage.h"

#include <sys/queue.h>

enum { WRITEBACK_PAGE_BYTES = 64 << 10 };

struct writeback;
struct buffer_page;

/* The rows that will become one SST file. */
struct write_batch {
    struct backlog *backlog;
    uint64_t checkpoint; /* the number of the checkpoint that it belongs to, or 0 */
    uint64_t sequence;   /* of its changes */
    struct buffer_page *first, *last;
    uint32_t pages;
    size_t entries;
    size_t absences; /* among those */
    bool has_deletions;
    uint64_t bytes;
    STAILQ_ENTRY(write_batch) queue;
};

/* One store's batches. They must be written in the order that they were sealed. */
struct backlog {
    struct write_batch *open, *open_for_checkpoint;
    uint64_t sequence, checkpoint_sequence; /* that the next of those two get */
    STAILQ_HEAD(, write_batch) sealed;
    uint64_t sealed_count, written_count; /* ever */
    uint32_t pages, reserved_pages;
    LIST_ENTRY(backlog) all;
};

/* NULL when out of memory. */
struct writeback *writeback_create(uint64_t bytes);
void writeback_destroy(struct writeback *);
/* With what it takes to sort a batch, and to build its hash index. */
uint64_t writeback_memory_bound(uint64_t bytes);
/* These two need no lock. */
uint64_t writeback_used_bytes(const struct writeback *);
uint32_t writeback_page_rows(uint32_t row_size);

/* Sets up to `pages` free pages aside, and returns how many. A store's share is three quarters of
 * what the others leave, or 15/16 if it is alone, and in the `background` a quarter less. One that
 * has no page gets one even from a full buffer. While a store gets none, some batch is sealed or
 * some page is reserved. */
uint32_t writeback_reserve(struct writeback *, struct backlog *, uint32_t pages, bool background);
void writeback_unreserve(struct writeback *, struct backlog *, uint32_t pages);

void writeback_join(struct writeback *, struct backlog *);
/* Forgets its rows. */
void writeback_leave(struct writeback *, struct backlog *);

/* It may take a free page, so there must be one. Returns whether it sealed any batch. */
bool writeback_put(struct writeback *, struct backlog *, const struct stored_row *,
                   uint64_t checkpoint);
/* Fills the read, and says whether the key has an entry here. */
bool writeback_get(const struct writeback *, const struct backlog *, struct row_read *);

void writeback_seal(struct writeback *, struct backlog *);
void writeback_seal_checkpoint(struct writeback *, struct backlog *);

/* These three need no lock. `rows` has room for all of a sealed batch. */
void writeback_list(const struct writeback *, const struct write_batch *,
                    struct sortable_row *rows);
struct stored_row writeback_row(const struct writeback *, uint32_t place);
void writeback_prefetch(const struct writeback *, uint32_t place, uint32_t likely_size);

/* Frees one page of the oldest sealed batch, and says whether it has more. */
bool writeback_retire_page(struct writeback *, struct backlog *);

#endif
