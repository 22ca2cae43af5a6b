/* What the parts of storage share. One lock guards the write-back buffer and all that is marked
 * below, and is never held over a wait for the disk.
 *
 * The writer (one thread) turns sealed batches into runs. The mergers (a thread for each kind of
 * merge) keep the runs few, and the janitor the spare files. The readers serve store_read(). */
#ifndef EMBC_STORAGE_STATE_H
#define EMBC_STORAGE_STATE_H

#include "storage/commits.h"
#include "storage/database.h"
#include "storage/directory.h"
#include "storage/guide_cache.h"
#include "storage/writeback.h"

#include <pthread.h>
#include <stdatomic.h>

/* The last failure of work that is tried again. */
struct setback {
    embc_error error; /* EMBC_OK once it has worked */
    uint64_t count;   /* ever */
    uint64_t sure_at; /* the count from which `error` is known to be recent */
    uint64_t pause_ns, retry_ns;
};

struct cut {
    uint64_t number; /* 0 while none is open */
    /* The database is captured when this many batches are written, before any later one is. */
    uint64_t capture_at;
    bool captured;
    struct image image; /* and then the runs that were put for it */
    embc_error error;
};

struct merging {
    struct merge merge; /* under way, unless its output is 0 */
    bool forced;
    uint64_t read_bytes;
    uint64_t put_bytes;   /* since it began, and not for a cut */
    uint64_t added_bytes; /* by the writer, since it began */
    unsigned added_runs;
    struct setback setback;
};

struct store {
    struct storage *storage;
    struct runs *runs;
    struct commits *commits;
    struct database *database;
    struct finder *finder;
    _Atomic uint64_t rows_read, rows_written, progress;
    pthread_mutex_t shape_lock; /* taken first; keeps an older shape from replacing a newer one */
    char name[EMBC_MAX_NAME + 1];

    /* Under the lock. */
    TAILQ_ENTRY(store) turn;
    unsigned workers; /* the threads that are using it */
    bool closing;
    struct backlog backlog;
    struct setback writing;
    struct cut cut;
    uint64_t last_cut;
    struct floors floors;
    struct shape shape;
    struct merging merging[MERGE_KINDS];
};

struct merger {
    struct storage *storage;
    enum merge_kind kind;
};

struct storage {
    struct storage_options options;
    struct directory directory;
    struct io *io;
    struct guide_cache *guides;
    struct readers *readers;
    struct merger mergers[MERGE_KINDS];
    pthread_t threads[2 + MERGE_KINDS];
    unsigned thread_count;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct writeback *buffer;
    TAILQ_HEAD(, store) stores; /* the one served longest ago first */
    bool stopping;
};

/* ---- state.c; under the lock ---- */

/* Waits for a change, or until a time on the monotonic clock; UINT64_MAX is never. */
void storage_wait(struct storage *, uint64_t until_ns);
void storage_announce(struct storage *);

/* Notes how an attempt went, logs what is news, and says whether it was. */
bool setback_note(struct setback *, const struct store *, const char *work, const embc_error *);
/* Ends the pause. The error counts again once setback_stands(). */
void setback_doubt(struct setback *);
bool setback_stands(const struct setback *);
/* Whether to try now. If not, lowers `until_ns` to when. */
bool setback_over(const struct setback *, uint64_t *until_ns);

/* A worker's use of a store, during which the lock is let go. */
void store_enter(struct store *);
void store_leave(struct store *);

/* ---- state.c; not under the lock ---- */

void storage_wake(struct storage *);
void store_update_shape(struct store *);
struct progress store_progress(struct store *);

/* ---- The threads ---- */

void *writer_main(void *storage);
/* Under the lock. Waits until all that is sealed is written, and an open cut is captured. */
embc_status writer_drain(struct store *, embc_error *);

void *merger_main(void *merger);
/* Under the lock. Puts keep step with the progress of merges, row by row, so that they slow and do
 * not stall. Those for a cut never wait, so the writer has a looser limit of its own. */
bool merger_holds_puts(const struct store *);
bool merger_holds_runs(const struct store *);
/* Under the lock. Merges all runs into one, unless that fails. */
void merger_merge_all(struct store *);

void *janitor_main(void *storage);
/* Not under the lock. */
void janitor_wake(void *storage);

enum { MOST_READERS = 16 };
embc_status readers_start(struct storage *, embc_error *);
void readers_stop(struct readers *);

/* ---- cut.c ---- */

/* Ends the cut, and gives its image. */
embc_status cut_finish(struct store *, struct image *, embc_error *);

#endif
