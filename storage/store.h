/* A store, and what all stores share, as the files of this folder see them.
 *
 * One lock guards the write-back buffer and every field marked below. It is never held during a
 * wait for the disk. These threads serve all stores in turn:
 *
 *     batch_writer.c   one, which turns sealed batches into SST files
 *     compactor.c      one for each kind of compaction
 *     janitor.c        one, which deletes the recycled files that are not needed
 *     readers.c        several, which serve store_read() */
#ifndef EMBC_STORAGE_STORE_H
#define EMBC_STORAGE_STORE_H

#include "storage/commits.h"
#include "storage/compactor.h"
#include "storage/directory.h"
#include "storage/rocksdb/database.h"
#include "storage/writeback.h"

#include <pthread.h>
#include <stdatomic.h>

struct store_checkpoint {
    uint64_t number; /* 0 while none is open */
    /* The database is captured when this many batches are written, before any later one is. */
    uint64_t capture_at;
    bool captured;
    /* The captured database, followed by the files of the rows that were put for the checkpoint. */
    struct commit_manifest manifest;
    embc_error error;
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

    /* Under the storage's lock. */
    TAILQ_ENTRY(store) turn;
    unsigned workers; /* the background threads that are using it */
    bool closing;
    struct backlog backlog;
    struct retry writing;
    struct store_checkpoint checkpoint;
    uint64_t last_checkpoint;
    struct watermarks watermarks;
    struct level_sizes levels;
    struct compaction_state compactions[COMPACTION_KINDS];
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

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct writeback *buffer;
    TAILQ_HEAD(, store) stores; /* the one that was served longest ago comes first */
    bool stopping;
};

/* ---- background.c: call these with the lock held ---- */

/* Waits for an announcement, or until a time on the monotonic clock. UINT64_MAX means never. */
void storage_wait(struct storage *, uint64_t until_ns);
void storage_announce(struct storage *);

/* As retry_note(), for work on this store. */
bool store_note_attempt(const struct store *, struct retry *, const char *work, const embc_error *);

/* Between these two a background thread may let go of the lock, and the store will not close. */
void store_enter(struct store *);
void store_leave(struct store *);

/* ---- background.c: call these without the lock ---- */

/* Calls the engine's `wake`. */
void storage_wake(struct storage *);
/* Copies the sizes of the database's levels, after its files have changed. */
void store_update_levels(struct store *);
struct progress_hook store_progress(struct store *);

/* ---- batch_writer.c ---- */

void *batch_writer_main(void *storage);
/* With the lock held. Waits until every sealed batch is written, and an open checkpoint is
 * captured. */
embc_status batch_writer_drain(struct store *, embc_error *);

/* ---- janitor.c ---- */

void *janitor_main(void *storage);
/* Without the lock. */
void janitor_wake(void *storage);

/* ---- readers.c ---- */

enum { MOST_READERS = 16 };
embc_status readers_start(struct storage *, embc_error *);
void readers_stop(struct readers *);

/* ---- store_checkpoint.c ---- */

/* Ends the open checkpoint once all its rows are in files, and hands over its manifest. */
embc_status store_finish_checkpoint(struct store *, struct commit_manifest *, embc_error *);

#endif
