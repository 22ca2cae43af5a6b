/* A model's run files. Each is a RocksDB table and its guide, is never changed, and is shared by
 * whatever holds it: the working copy, commits, snapshots and views. When the last lets go, the
 * file is a spare: a new run is written over it, or it is deleted bit by bit. Many disks write
 * faster to blocks that are in use, and hold reads up while they free large files. Any thread may
 * call. */
#ifndef EMBC_STORAGE_RUNS_H
#define EMBC_STORAGE_RUNS_H

#include "storage/disk.h"
#include "storage/readahead.h"

#ifdef __cplusplus
extern "C" {
#endif

struct runs;
struct run;

/* Ample for a table's properties, its list of meta blocks and its footer. */
enum { RUN_TAIL_BYTES = 4096 };

struct run_facts {
    uint64_t id; /* names the file */
    uint64_t size;
    uint64_t checksum;
    uint64_t table_bytes; /* where RocksDB's table ends, and the guide begins */
    /* Of the table's last RUN_TAIL_BYTES, or all if it has fewer. No client can foresee it, so it
     * is the guide's seed too. */
    uint64_t tail_checksum;
};

/* NULL when out of memory. Until runs_sweep(), no file is deleted and none may be made. `on_spare`
 * is called, from any thread, when there may be more spares than are wanted. */
struct runs *runs_create(struct io *, const char *directory, void (*on_spare)(void *context),
                         void *context);
/* Makes leftovers of the files in the listing that nothing holds, unless they are to be kept. They
 * are spares that are only deleted, since a dead daemon's last writes may still be on their way. */
void runs_sweep(struct runs *, const struct listing *, bool keep);
/* From now on the files stay when they are let go. */
void runs_keep_files(struct runs *);
/* Nothing may hold a run. Deletes the spares. */
void runs_destroy(struct runs *);
struct io *runs_io(const struct runs *);

struct runs_usage {
    uint64_t held_bytes, most_held_bytes, spare_bytes;
    bool has_spares, has_leftovers;
};
struct runs_usage runs_usage(struct runs *);
/* Deletes a spare, or some mebibytes of one. */
void runs_trim(struct runs *);

/* Both return a held run, or NULL when out of memory. A new one may have a spare as its file, one
 * that is not much larger than it is likely to be. */
struct run *run_new(struct runs *, uint64_t likely_bytes);
struct run *run_find(struct runs *, struct run_facts);

struct run *run_hold(struct run *);
void run_release(struct run *);

struct path run_path(const struct run *);
struct run_facts run_facts(const struct run *);
/* For its writer, once it is whole and before it is shared. The id stays. */
void run_set_facts(struct run *, struct run_facts);

/* Makes its contents durable, though not its name. One thread at a time. */
embc_status run_sync(struct run *, embc_error *);
/* An error unless the file is there at its full size. */
embc_status run_check_size(const struct run *, embc_error *);
/* RocksDB parses a table's footer and properties before any checksum, and may abort on damage
 * there. So it is given no file that has not passed this. */
embc_status run_check_tail(const struct run *, struct file *, embc_error *);
/* Reads all of it, and compares the checksum. */
embc_status run_verify(const struct run *, struct progress, embc_error *);

#ifdef __cplusplus
}
#endif
#endif
