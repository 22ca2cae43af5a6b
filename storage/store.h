/* A store, and what all stores share, as the files of this folder see them.
 *
 * One lock guards the write-back buffer and every field marked below. It is never held during a
 * wait for the disk. These threads serve all stores in turn:
 *
 *     batch_writer.c   one, which turns sealed batches into SST files
 *     compactor.c      one for each kind of compaction; the second also runs reclaimer.c
 *     janitor.c        one, which watches the free space, and deletes the recycled files not needed
 *     readers.c        several, which serve store_read() */
#ifndef EMBC_STORAGE_STORE_H
#define EMBC_STORAGE_STORE_H

#include "storage/commits.h"
#include "storage/compactor.h"
#include "storage/directory.h"
#include "storage/reclaimer.h"
#include "storage/rocksdb/database.h"
#include "storage/writeback.h"

#include <pthread.h>
#include <stdatomic.h>

struct store_checkpoint {
    uint64_t number;          /* 0 while none is open */
    uint64_t earlier_batches; /* how many had been sealed when it began */
    uint64_t put_bytes;       /* for it so far */
    uint64_t active_ns;       /* when a row for it was last put or refused */
    bool yields;              /* ordinary rows now get what its own would */
    bool ending;              /* all its rows have been put */
    bool captured;
    struct level_sizes levels; /* when it was captured */
    uint64_t on_top_bytes;     /* of its files since then */
    /* The captured database, followed by the files of the rows that were put for the checkpoint. */
    struct commit_manifest manifest;
    embc_error error;
};

/* A store's reads that wait for a reader. */
struct read_queue {
    STAILQ_HEAD(, read_progress) readings;
    STAILQ_HEAD(, read_part) parts;
    bool listed; /* among the queues that take turns */
    STAILQ_ENTRY(read_queue) turn;
};

struct store {
    struct storage *storage;
    struct sst_registry *registry;
    struct commits *commits;
    struct database *database;
    struct point_reader *reader;
    _Atomic uint64_t rows_read, rows_written, progress;
    /* Keeps an older `levels` from replacing a newer one. Take it before the storage's lock. */
    pthread_mutex_t levels_lock;
    char name[EMBC_MAX_NAME + 1];
    bool salvage;
    bool is_private;
    struct holders holders;
    pthread_mutex_t views_lock;
    LIST_HEAD(, store_view) views;
    struct read_queue reads; /* under the readers' lock */

    /* Under the storage's lock. */
    TAILQ_ENTRY(store) turn;
    unsigned workers; /* the background threads that are using it */
    bool closing;
    bool switching; /* `database` is about to be replaced, so no compaction begins */
    struct backlog backlog;
    struct retry writing;
    struct store_checkpoint checkpoint;
    uint64_t last_checkpoint;
    bool finishing; /* a checkpoint has ended, and is becoming a commit or a view */
    struct watermarks watermarks;
    struct level_sizes levels;
    struct compaction_state compactions[COMPACTION_KINDS];
    struct reclaim_state reclaim;
    struct space_account space;
    uint64_t failed_compactions;
    embc_error compaction_error; /* the last */
};

struct storage {
    struct storage_options options;
    struct directory directory;
    struct io *io;
    struct index_cache *indexes;
    struct readers *readers;
    struct compactor compactors[COMPACTION_KINDS];
    pthread_t threads[2 + COMPACTION_KINDS];
    unsigned thread_count;
    _Atomic bool refused; /* some reservation was, since the last `wake` for it */
    /* Keeps an older sample of the disk from replacing a newer one. Take it before `lock`. */
    pthread_mutex_t sample_lock;
    _Atomic uint64_t free_bytes; /* where the directory is */
    _Atomic int ballast;         /* see janitor_drop_ballast() */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct writeback *buffer;
    TAILQ_HEAD(, store) stores; /* the one that was served longest ago comes first */
    struct storage_limits limits;
    uint64_t next_sample_ns;
    bool stopping;
};

/* ---- background.c: call these with the lock held ---- */

/* Waits for an announcement, or until a time on the monotonic clock. UINT64_MAX means never. */
void storage_wait(struct storage *, uint64_t until_ns);
void storage_announce(struct storage *);

/* As retry_note(), for work on this store. */
bool store_note_attempt(const struct store *, struct retry *, const char *work, const embc_error *);

/* The same for a compaction that began at this time. */
void store_note_compaction(struct store *, struct retry *, const embc_error *, uint64_t began_ns);
/* The watermarks that a compaction may use now. Returns false when out of memory. */
bool store_copy_watermarks(const struct store *, struct watermarks *);

/* Between these two a background thread may let go of the lock, and the store will not close. */
void store_enter(struct store *);
void store_leave(struct store *);

/* ---- background.c: call these without the lock ---- */

/* Calls the engine's `wake`. */
void storage_wake(struct storage *);
/* The same, if a reservation has been refused. */
void storage_wake_refused(struct storage *);
/* Copies the sizes of the database's levels, after its files have changed. */
void store_update_levels(struct store *);
struct progress_hook store_progress(struct store *);

/* ---- batch_writer.c ---- */

void *batch_writer_main(void *storage);
/* With the lock held. Whether the checkpoint must be captured before another batch is written. */
bool batch_writer_may_capture(const struct store *);
/* With the lock held. Waits until every sealed batch is written, and an open checkpoint is
 * captured. */
embc_status batch_writer_drain(struct store *, embc_error *);

/* ---- janitor.c ---- */

void *janitor_main(void *storage);
/* Without the lock. */
void janitor_wake(void *storage);
/* Without the lock. The janitor holds a little of the disk as ballast. This frees it, so that a
 * table can be dropped, and that committed, on a disk that others have filled to the last byte. */
void janitor_drop_ballast(struct storage *);

/* ---- readers.c ---- */

enum { MOST_READERS = 16 };
embc_status readers_start(struct storage *, embc_error *);
void readers_stop(struct readers *);

/* ---- store_checkpoint.c ---- */

/* Ends the open checkpoint once all its rows are in files, and hands over its manifest. If that
 * works, call store_forget_checkpoint() once the manifest is a holder's, or is freed. */
embc_status store_finish_checkpoint(struct store *, struct commit_manifest *, embc_error *);
void store_forget_checkpoint(struct store *);
/* With the lock held, after a captured checkpoint has got more files. */
void store_count_checkpoint_debt(struct store *);

/* ---- view.c: as commits_read_holder() and commits_replace_holder() ---- */

embc_status views_read_holder(struct store *, uint64_t serial, struct commit_manifest *,
                              embc_error *);
/* It swaps the view's manifest with this one. */
embc_status views_replace_holder(struct store *, uint64_t serial, struct commit_manifest *,
                                 embc_error *);

#endif
