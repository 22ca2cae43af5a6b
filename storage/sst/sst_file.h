/* The SST files in a model's directory. Each is a RocksDB table followed by its hash index.
 *
 * A finished file never changes. It is reference-counted, and shared by the open model, its commit,
 * its snapshots and its views. When the last reference goes, the file passes to the recycler. Any
 * thread may call. */
#ifndef EMBC_STORAGE_SST_SST_FILE_H
#define EMBC_STORAGE_SST_SST_FILE_H

#include "storage/io/disk.h"
#include "storage/io/io.h"

#ifdef __cplusplus
extern "C" {
#endif

struct recycler;
struct sst_registry; /* all the files of one model */
struct sst_file;

/* Enough for a table's properties, its list of meta blocks and its footer. */
enum { SST_TAIL_BYTES = 4096 };

/* A commit manifest stores this as it is, so its layout is part of the format. */
struct sst_metadata {
    uint64_t id; /* names the file */
    uint64_t size;
    uint64_t checksum;    /* of the whole file */
    uint64_t table_bytes; /* where RocksDB's table ends, and the hash index begins */
    /* Of the table's last SST_TAIL_BYTES, or all of it if it is smaller. No client can foresee this
     * value, so it is also the seed of the hash index. */
    uint64_t tail_checksum;
};

/* ---- The registry ---- */

/* Returns NULL when out of memory. `on_garbage` is called, from any thread, when the recycler may
 * have more files than it should keep. */
struct sst_registry *sst_registry_create(struct io *, const char *directory,
                                         void (*on_garbage)(void *context), void *context);
/* No file may have a reference. Deletes the recycled files. */
void sst_registry_destroy(struct sst_registry *);

/* Call this once the commit and the snapshots have their references. Each SST file in the listing
 * that has none goes to the recycler as an orphan. Before this call no file is ever deleted, and
 * none may be created. */
void sst_registry_sweep(struct sst_registry *, const struct listing *);
/* From now on, a file stays on disk when its last reference goes. This is for closing a model. */
void sst_registry_keep_files(struct sst_registry *);

struct io *sst_registry_io(const struct sst_registry *);
struct recycler *sst_registry_recycler(const struct sst_registry *);

struct sst_usage {
    uint64_t files;            /* that have a reference */
    uint64_t referenced_bytes; /* in those */
    uint64_t peak_bytes;       /* the most of that since the model was opened */
};
struct sst_usage sst_registry_usage(struct sst_registry *);

/* ---- One file ---- */

/* These two return a new reference, or NULL when out of memory. The first gives out the next id,
 * and may put a recycled file at its path, unless `likely_bytes` is 0. The second is for a file
 * that a commit manifest lists. */
struct sst_file *sst_file_new(struct sst_registry *, uint64_t likely_bytes);
struct sst_file *sst_file_find(struct sst_registry *, struct sst_metadata);

/* Gives a new reference to the file of this name in the directory, or NULL if it is no SST file.
 * It only keeps the file: nothing may read it until a commit manifest has listed it. */
embc_status sst_file_named(struct sst_registry *, const char *name, struct sst_file **,
                           embc_error *);

struct sst_file *sst_file_ref(struct sst_file *);
/* Takes NULL too. It may call `on_garbage`, so the caller must hold no lock that that takes. */
void sst_file_unref(struct sst_file *);

struct io *sst_file_io(const struct sst_file *);
struct path sst_file_path(const struct sst_file *);
struct sst_metadata sst_file_metadata(const struct sst_file *);
/* Records all but the id of a new file, once it is written and before other threads see it. */
void sst_file_set_metadata(struct sst_file *, struct sst_metadata);

/* What is known of a file only in memory. */
struct sst_notes {
    /* For sst_sync(), which one thread at a time calls. */
    bool durable, sync_failed;
    /* The version of the watermarks at which a bottommost compaction wrote it, or 0. */
    uint64_t filtered_at;
    /* After a compaction has failed to read it, others leave it alone until `avoid_until_ns`. */
    uint64_t avoid_until_ns;
    unsigned read_failures;
};
struct sst_notes sst_file_notes(const struct sst_file *);
void sst_file_note_sync(struct sst_file *, bool worked);
void sst_file_note_filtered(struct sst_file *, uint64_t version);
void sst_file_note_read_failure(struct sst_file *);

#ifdef __cplusplus
}
#endif
#endif
