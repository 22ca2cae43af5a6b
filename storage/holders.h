/* The holders of a store: its commit, its snapshots and its views. Each keeps old files on disk,
 * and the reclaimer can shrink each to its live rows. Any thread may call, with any lock held. */
#ifndef EMBC_STORAGE_HOLDERS_H
#define EMBC_STORAGE_HOLDERS_H

#include "storage/commit_manifest.h"
#include "storage/rocksdb/levels.h"

#include <pthread.h>
#include <sys/queue.h>

/* It lies in the struct of its commit, snapshot or view. */
struct holder {
    uint64_t serial; /* new whenever its files change; 0 while it is not listed */
    uint64_t origin; /* its first serial, which stays when it is shrunk */
    bool is_view;
    uint64_t bytes;      /* of its files */
    uint64_t live_bytes; /* of its live rows, or LIVE_BYTES_UNKNOWN */
    uint64_t debt_bytes; /* the free space that it takes to stop sharing its files, and to shrink */
    uint64_t watermark_version; /* 0 if it has no watermarks */
    LIST_ENTRY(holder) link;
};

struct holders {
    pthread_mutex_t lock;
    LIST_HEAD(, holder) all;
    uint64_t last_serial;
};

/* Lists the holder of this manifest, in place of what it was listed as before. */
void holders_put(struct holders *, struct holder *, const struct commit_manifest *);
void holders_remove(struct holders *, struct holder *);
void holders_set_debt(struct holders *, uint64_t serial, uint64_t debt_bytes);

/* Copies of all. Returns NULL when out of memory. Release them with free(). */
struct holder *holders_list(struct holders *, size_t *count);

struct holder_totals {
    uint64_t debt_bytes;
    bool mostly_expired; /* of any */
    uint64_t last_serial;
};
struct holder_totals holders_totals(struct holders *);

/* The debt of a holder with these levels, and with more files of `on_top_bytes` to ingest. */
uint64_t debt_of(const struct level_sizes *, uint64_t on_top_bytes, uint64_t live_bytes);
/* Whether files of this size are enough to suspect that most of their rows have expired. */
bool dwarfs_live_rows(uint64_t bytes, uint64_t live_bytes);
bool may_be_mostly_expired(const struct holder *);

#endif
