/* Storage: a directory of models, each with a store of opaque rows, commits and snapshots.
 *
 * Calls marked "quick" never wait for the disk, and come from one thread, the engine's. Calls
 * marked "slow" block, and come from other threads, alongside the quick ones and each other. A
 * catalog is the engine's description of a model (tables, step counts), opaque here. */
#ifndef EMBC_STORAGE_H
#define EMBC_STORAGE_H

#include "protocol/base/error.h"
#include "storage/sst/expiry.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct storage;    /* the directory, its threads, and the budgets that all stores share */
struct store;      /* one model's rows */
struct store_view; /* the rows of one checkpoint, read-only */

struct catalog;

/* The newest. A store has format 1 until a catalog that needs more is committed. */
enum { STORAGE_FORMAT = 2 };

#define LIVE_BYTES_UNKNOWN UINT64_MAX

struct storage_options {
    const char *path;            /* made, private to the user, if it is missing */
    uint64_t write_buffer_bytes; /* for all stores together; 128 KiB at least */
    uint64_t index_bytes;        /* for the hash indexes of all stores */
    /* Called from any thread when the write-back buffer has gained room, or a store has failed. */
    void (*wake)(void *context);
    void *wake_context;
    /* Any thread. What store_set_live_bytes() was when this catalog was made. It may be NULL. */
    uint64_t (*live_bytes_of)(const struct catalog *);
};

/* Where a commit stands among its model's changes. The engine gives it, unless the commit was made
 * by a daemon that keeps no history. Then `origin` is an id that follows from that commit,
 * `sequence` is at least that of every entry, and there are no bytes. */
struct catalog_history {
    uint64_t origin, sequence;
    uint64_t size; /* of the engine's opaque history, which follows the catalog's own bytes */
    char forked_from[EMBC_MAX_NAME + 8]; /* the snapshot, in the first commit of a fork */
};

/* Release `bytes` with free(). */
struct catalog {
    void *bytes;
    size_t size;
    uint64_t step_count; /* for listing snapshots */
    uint32_t format;     /* that the store must have to hold it and its rows; 0 stands for 1 */
    struct catalog_history history;
};

/* Slow. Refuses a directory that another daemon has, or that has a newer format. */
embc_status storage_open(const struct storage_options *, struct storage **, embc_error *);
/* Slow. Every store must be closed. */
void storage_close(struct storage *);

struct storage_limits {
    uint64_t model_bytes; /* the most disk that one model may take, or 0 */
    uint64_t cache_bytes; /* the most that the dirty rows of a checkpoint can be */
};

/* Quick. Both are 0 at first. */
void storage_set_limits(struct storage *, struct storage_limits);

/* The most RAM that storage takes with these options. */
uint64_t storage_memory_bound(const struct storage_options *);

/* Slow. Sorted by name, with `connections` 0. Release with free(). */
embc_status storage_list_models(struct storage *, embc_model_info **, uint32_t *count,
                                embc_error *);

struct storage_stats {
    uint64_t buffered_bytes; /* of write_buffer_bytes */
    uint64_t index_bytes;    /* in use */
    uint64_t disk_free_bytes;
    uint64_t disk_read_bytes;
    uint64_t disk_written_bytes; /* compaction included */
    uint64_t ring_reads;         /* operations done through io_uring */
    uint64_t ring_writes;
    bool io_uring; /* false where it had to fall back */
    bool direct_io;
};

/* Any thread; never waits. */
struct storage_stats storage_stats(struct storage *);

/* ---- A model ---- */

struct store_opening {
    const char *name;
    bool create;               /* if it is missing, for `uid` */
    uint32_t uid;              /* of who asks */
    bool privileged;           /* else EMBC_DENIED unless `uid` is the owner */
    bool salvage;              /* with no rows, only to list and promote its snapshots */
    bool is_private;           /* `name` is the folder that store_fork() gave */
    uint32_t owner_uid;        /* out */
    struct catalog catalog;    /* out: of the newest commit; size 0 if there is none yet */
    int64_t committed_unix_ns; /* out: when that was, or when the model was made */
};

/* Slow. Opens a model at its newest commit. A model is open once at most. */
embc_status store_open(struct storage *, struct store_opening *, struct store **, embc_error *);
/* Slow. Forgets what is not committed. No read, checkpoint or other call may be under way, and no
 * view open. */
void store_close(struct store *);
/* Slow. Deletes a model that is not open, whole or not at all, even a damaged one. */
embc_status storage_drop_model(struct storage *, const char *name, embc_error *);

struct store_stats {
    uint64_t rows_read;    /* found in RocksDB; not those found in the write-back buffer */
    uint64_t rows_written; /* to RocksDB */
    uint64_t progress;     /* rises while any of its writing, committing or checking gets on */
};

/* Any thread; never waits. */
struct store_stats store_stats(struct store *);

/* From the mildest to the worst. */
enum store_trouble {
    TROUBLE_NONE,
    TROUBLE_SPACE_SHORT, /* it compacts harder, and slows its writers */
    TROUBLE_COMPACTION,  /* one has failed, or goes round a file that it cannot read */
    TROUBLE_LIMIT,       /* it has reached storage.model_limit */
    TROUBLE_DISK,        /* its disk is full or failing */
};

struct store_status {
    uint64_t disk_bytes, files; /* its SST files, with those of snapshots and views */
    uint64_t live_bytes;
    uint64_t pending_compaction_bytes;
    uint64_t failed_compactions;
    bool space_short, compaction_failing, writes_failing;
    enum store_trouble trouble;
    embc_error cause;      /* of that, with paths from the storage's directory */
    char failing_file[32]; /* the name of a file that compactions cannot read, or empty */
};

/* Quick. The second is that of the store with the worst trouble, or all zeros. */
struct store_status store_status(struct store *);
struct store_status storage_worst_status(struct storage *);

/* Quick. Tells the store what its live rows take, cached ones included, each with
 * ROW_OVERHEAD_BYTES. It is a hint, by which the store knows how much compactions can free. */
void store_set_live_bytes(struct store *, uint64_t bytes);

/* ---- Rows ---- */

/* Rows on their way into the write-back buffer. Room is reserved first, so that whoever holds the
 * rows need not let go of them until the store is sure to take them. */
struct store_write {
    uint32_t count;
    uint32_t largest_size; /* no row's size is above this */
    /* See store_begin_checkpoint(). It is ignored while no checkpoint is open. */
    bool for_checkpoint;
    bool background; /* nobody waits for it, so it leaves ample room for evictions */
    uint32_t private_pages;
};

/* Quick. Lowers `count` to what there is room for, and sets that room aside. It returns false if
 * there is none in the buffer or on the disk, or compactions are behind: `wake` follows when that
 * may have changed. On a short disk, an open checkpoint's rows go before all others. */
bool store_reserve(struct store *, struct store_write *);

/* Ends a reservation by copying `count` rows in, which the caller may have lowered, even to 0. It
 * cannot fail or wait for the disk, and any thread may call. A row that was put is never lost while
 * the store is open, whatever the disk does. */
void store_put(struct store *, const struct store_write *, const struct stored_row *rows);

/* Quick. Sets the sequence number of the rows that are put from now on, which only rises. It is 0
 * at first. Rows for a checkpoint get the number that was set when that began. */
void store_set_sequence(struct store *, uint64_t sequence);

/* Quick. EMBC_OK, or why this store's rows cannot be written at present. Storage keeps trying by
 * itself, and calls `wake` when the answer changes. While a checkpoint is open, the answer is for
 * its rows, which may use space that others may not. */
embc_status store_health(struct store *, embc_error *);
/* Quick. The same for the first store that has a failure, if any has. */
embc_status storage_health(struct storage *, embc_error *);

/* Quick. Has what failed tried again at once. Health is EMBC_OK until that has failed too. */
void store_retry(struct store *);

struct store_read {
    struct row_read *rows; /* distinct, in any order, which is kept */
    uint32_t count;
    void (*done)(struct store_read *); /* called once, from any thread */
    embc_error error;                  /* out; unless its status is EMBC_OK, no row counts */
    uint64_t private_words[8];         /* the store's, so that a read needs no allocation */
};

/* Quick. Starts reading, spread over the readers. It sees every row put before this call. None of
 * its rows is put while it runs. */
void store_read(struct store *, struct store_read *);

/* Quick. Lets compaction drop the table's entries that are dead by these watermarks. It does not
 * touch a checkpoint begun before the call. It is a hint: such entries may still be read. Call it
 * for a table that has deletions too, so that the store looks for the rows that they hide. It
 * returns false when out of memory. */
bool store_expire(struct store *, uint32_t table, struct expiry);

/* Slow. Frees some tables' rows in the working copy. Their ids are never used again, until a
 * restore. No checkpoint is open. */
embc_status store_drop_tables(struct store *, const uint32_t *tables, uint32_t count, embc_error *);

/* ---- Erasing: pause, compact, commit, delete the unused files, and resume ---- */

/* Quick. A recycled file keeps its old bytes until the new one is finished. Those that were taken
 * before the pause are finished before a compaction of everything starts, or by the next commit.
 * Pauses may overlap. */
void store_pause_recycling(struct store *);
void store_resume_recycling(struct store *);

/* Quick. Starts a pass that rewrites the files of the working copy without their hidden and dead
 * entries, and returns its number. */
uint64_t store_start_compaction(struct store *);
/* Slow, but for 0.2 seconds at most. Once the pass has `ended`, this fails if it has left any file
 * out, with EMBC_LIMIT if that was for lack of space. */
embc_status store_await_compaction(struct store *, uint64_t pass, bool *ended, embc_error *);
/* Slow. Deletes every file that neither the working copy nor a commit, snapshot or view holds. */
void store_delete_unused_files(struct store *);

/* ---- Checkpoints ---- */

/* Quick. Begins a checkpoint; a store has one at a time. The checkpoint holds every row put so far,
 * and those put from now on with `for_checkpoint`. A key is put `for_checkpoint` once at most, and
 * before any other put of it since this call. Such a put is an ordinary one too: the row is written
 * once, and serves both. One of the next three calls ends the checkpoint, also when it fails. */
void store_begin_checkpoint(struct store *);

/* Slow. Makes the checkpoint the newest commit, durably, and a snapshot too unless `snapshot` is
 * NULL. */
embc_status store_commit(struct store *, const struct catalog *, const char *snapshot, bool replace,
                         embc_error *);
/* Slow. Opens the checkpoint for reading, and commits nothing. */
embc_status store_view_checkpoint(struct store *, struct store_view **, embc_error *);
/* Slow. */
void store_abandon_checkpoint(struct store *);

/* ---- Stages: all slow, and one thread at a time for each stage ----
 *
 * A stage gathers rows in SST files that no reader sees, until all of them enter the working copy
 * at once. After a failure it can only be closed. */

struct store_stage;

/* Quick. The most RAM that a stage takes, besides what storage_memory_bound() counts. */
uint64_t stage_memory_bound(uint64_t batch_bytes);
/* Quick. Rows are sorted and written `batch_bytes` at a time, which is 256 KiB at least. All get
 * this sequence number, which must be the store's from the switch on. */
embc_status stage_open(struct store *, uint64_t batch_bytes, uint64_t sequence,
                       struct store_stage **, embc_error *);
/* Copies a row in. Of a repeated key, the last wins. Rows that rise are written only once. */
embc_status stage_put(struct store_stage *, const struct stored_row *, embc_error *);
/* Writes the last rows. */
embc_status stage_finish(struct store_stage *, embc_error *);

/* From the first of the next three calls to the last, no row is put and no checkpoint is open. */

typedef void stage_visitor(void *context, const struct stored_row *staged,
                           const struct row_read *present);
/* Visits each staged row of a table, without its bytes, beside what the working copy has for it. */
embc_status stage_compare(struct store_stage *, uint32_t table, uint32_t row_size, stage_visitor *,
                          void *context, embc_error *);
/* Does all that can be done before the switch. No compaction runs from here until that. */
embc_status stage_prepare(struct store_stage *, embc_error *);
/* Later reads and checkpoints have all the staged rows, or after a failure none. */
embc_status stage_switch(struct store_stage *, embc_error *);
/* Quick. Lets compactions go on, after a switch that was prepared and is not going to happen. */
void stage_call_off(struct store_stage *);

/* Deletes the files, unless they were switched in. NULL is allowed. */
void stage_close(struct store_stage *);

/* ---- Snapshots ---- */

/* Slow. Oldest first. Release with free(). */
embc_status store_list_snapshots(struct store *, embc_snapshot_info **, uint32_t *count,
                                 embc_error *);
/* Slow. */
embc_status store_snapshot_catalog(struct store *, const char *name, struct catalog *,
                                   embc_error *);
/* Slow. Views of it go on working. */
embc_status store_delete_snapshot(struct store *, const char *name, embc_error *);

/* Slow. Durably makes a snapshot the newest commit, after checking that it opens. The working
 * copy is unchanged: close the store and open it again to get there. No checkpoint is
 * open. */
embc_status store_promote_snapshot(struct store *, const char *name, embc_error *);

struct store_fork {
    const char *snapshot;
    /* With NULL the fork is private: it has that snapshot too, is never compacted, and is deleted
     * when it is closed, or fails to open. Nothing may be put into it. */
    const char *name;
    uint32_t owner_uid;
    char *folder; /* out, for a private one: [EMBC_MAX_NAME + 1] */
};

/* Slow. Makes a model whose commit is the snapshot, whole or not at all, and copies no row. */
embc_status store_fork(struct store *, const struct store_fork *, embc_error *);

/* Slow. Checks every checksum of the newest commit and of all snapshots. */
embc_status store_verify(struct store *, uint64_t *bytes_checked, embc_error *);

/* ---- Views: all slow, and one thread at a time for each view ---- */

embc_status store_view_snapshot(struct store *, const char *name, struct catalog *,
                                struct store_view **, embc_error *);
/* Quick. The most RAM that it takes, besides what storage_memory_bound() counts. */
uint64_t view_memory_bound(const struct store_view *);
/* Reading a view needs its lock. The reclaimer waits for that, so release it between chunks. */
void view_lock(struct store_view *);
void view_unlock(struct store_view *);
/* Goes to the start of a table. */
embc_status view_seek(struct store_view *, uint32_t table, embc_error *);
/* The same, but then only the entries whose sequence numbers are above `after` are read and given.
 * `size` is that of the table's rows. It costs least to take tables by rising id. */
embc_status view_seek_changes(struct store_view *, uint32_t table, uint32_t size, uint64_t after,
                              embc_error *);
/* The next entry by unsigned key, valid until the next call; `table` is 0 at the table's end. */
embc_status view_next(struct store_view *, struct stored_row *, embc_error *);
void view_close(struct store_view *);

#ifdef __cplusplus
}
#endif
#endif
