/* libembcache: train embedding tables that live in an embcached daemon.
 *
 *     embc_client *client;
 *     embc_connect(NULL, "ranker", NULL, &client, &error);
 *     embc_table_spec spec = embc_default_spec(64, EMBC_ADAM);
 *     embc_declare_table(client, "users", &spec, &users, &error);
 *
 *     embc_feature bags = {.table = users, .keys = keys, .key_count = n,
 *                          .offsets = offsets, .bag_count = b};
 *     embc_lookup(client, &bags, 1, true, &batch, &error);
 *     ... read embc_batch_outputs(batch)[0], and work out `gradient` ...
 *     embc_backward backward = {batch, &gradient};
 *     embc_update update = {NULL, embc_default_hyperparameters(EMBC_ADAM, 0.01)};
 *     embc_step(client, &backward, 1, &update, 1, &error);
 *     embc_batch_free(batch);
 *
 * Errors. A call that can fail returns a status and, unless that is EMBC_OK, fills `error`, which
 * may be NULL. A refused request changes nothing, and the connection goes on.
 *
 * Dead connections. After EMBC_DISCONNECTED, EMBC_TIMEOUT or EMBC_INTERRUPTED, every later call
 * fails with EMBC_DISCONNECTED. The library never reconnects, as the daemon may have gone back to
 * its last commit. Connect again: embc_step_count() tells whether the last step was applied.
 *
 * Order. A connection's requests take effect in the order in which they were made.
 *
 * Threads. Any thread may call, and several at once; a thread that waits holds up no other. A
 * batch, a step in flight or a scan is for one thread at a time. embc_close() comes last.
 *
 * Child processes. A child cannot use a connection that it inherited: its calls fail and say so,
 * its frees and its embc_close() do nothing, and the parent is not disturbed. It may make its own.
 *
 * Copies. Arrays may lie anywhere. Those in memory from embc_alloc() or in a batch's outputs are
 * used where they lie. Others are copied, and inputs may be reused once the call returns.
 *
 * Options. A call whose name ends in _with is its namesake with a list of named options, which may
 * be empty. Those left out have their defaults, and an unknown one is refused by name:
 *
 *     embc_option options[] = {{"max_rows", EMBC_OPTION_COUNT, .count = 1000000}};
 *     embc_declare_table_with(client, "users", &spec, options, 1, &users, &error);
 *
 * Lists. A call that gives a list allocates it. Release it with free(). */
#ifndef EMBCACHE_H
#define EMBCACHE_H

#include "../protocol/base/types.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct embc_client embc_client;   /* a connection to one model */
typedef struct embc_table embc_table;     /* belongs to its client, and lasts until embc_close() */
typedef struct embc_batch embc_batch;     /* a lookup's outputs, and its ticket */
typedef struct embc_pending embc_pending; /* a step in flight */
typedef struct embc_scan embc_scan;       /* a consistent view of a model, being read */

/* The library's release, such as "0.1.0". */
const char *embc_version(void);

/* Names, as Python and embctl spell them; NULL for a value that has none. */
const char *embc_status_name(embc_status status);
const char *embc_optimizer_name(embc_optimizer optimizer);
const char *embc_dtype_name(embc_dtype dtype);
const char *embc_init_name(embc_init init);

/* ---- Connections ---- */

typedef struct embc_options {
    /* Seconds that a call waits without a sign of progress from the daemon. INFINITY: for ever. */
    double timeout;
    /* Whether to create the model if it does not exist. */
    bool create;
    /* Optional. A waiting call asks it after a signal, and about 20 times a second; on true the
     * call fails with EMBC_INTERRUPTED. It may use the library. For one connection, its calls
     * never overlap. */
    bool (*interrupted)(void *context);
    void *context;
} embc_options;

/* A timeout of 60 seconds, and `create`. */
embc_options embc_default_options(void);

/* A NULL `socket_path` means $EMBCACHE_SOCKET, or else the daemon's default. A NULL `model` means
 * "default", and "" means none, which is enough for embc_stats(), embc_models() and embc_advise().
 * NULL `options` are the defaults. */
embc_status embc_connect(const char *socket_path, const char *model, const embc_options *options,
                         embc_client **client, embc_error *error);

/* Its option is the text "snapshot". The connection then reads that snapshot of the model, while
 * the model trains on. It gets EMBC_DENIED for all that would change anything, and keeps its rows
 * whatever becomes of the snapshot or the model. */
embc_status embc_connect_with(const char *socket_path, const char *model,
                              const embc_options *options, const embc_option *named,
                              size_t named_count, embc_client **client, embc_error *error);

/* False once the connection is known to be dead. It asks the daemon nothing. */
bool embc_alive(embc_client *client);

/* Kills the connection, so that calls waiting in other threads fail. embc_close() is still due. */
void embc_disconnect(embc_client *client);

/* Ends the connection, its tickets and its table handles, and does not commit. Finish steps in
 * flight first. Batches, scans and memory from embc_alloc() may be freed afterwards, and their
 * arrays stay valid until then. */
void embc_close(embc_client *client);

typedef struct embc_daemon_info {
    const char *socket_path;
    char release[32];
    char device[128];     /* the back end in use, for people */
    bool device_buffers;  /* whether embc_alloc_device() can work */
    uint8_t gpu_uuid[16]; /* and on which GPU */
} embc_daemon_info;

/* Lasts until embc_close(). */
const embc_daemon_info *embc_daemon(const embc_client *client);

/* ---- Shared memory ---- */

/* Memory that the daemon reads and writes in place: put keys and gradients here to save their
 * copy. It is 64-byte aligned, not zeroed, and pooled, so a call for each step is cheap. It stays
 * valid whatever becomes of the daemon. When shared buffers run short it turns into ordinary
 * memory at the same address, and is copied like any other. */
embc_status embc_alloc(embc_client *client, size_t bytes, void **memory, embc_error *error);

/* The same on the daemon's GPU, for outputs and gradients alone: `memory` is a CUDA device pointer,
 * aligned to 256 bytes. Your own work on it must have finished before a request names it, and
 * before it is freed. The daemon's has finished when the request has been answered. */
embc_status embc_alloc_device(embc_client *client, size_t bytes, void **memory, embc_error *error);

/* The CUDA ordinal that the daemon's GPU has in this process. EMBC_DEVICE if it cannot share
 * memory with us: host memory always works. */
embc_status embc_device_ordinal(embc_client *client, int *ordinal, embc_error *error);

/* Frees either kind, before or after embc_close(). It never waits. NULL is ignored. */
void embc_free(embc_client *client, void *memory);

/* ---- Tables ---- */

/* fp32, uniform in +-0.01, seed 0, no expiry. */
embc_table_spec embc_default_spec(uint32_t dim, embc_optimizer optimizer);

/* Creates the table, or attaches to it. A difference from the first declaration is refused. */
embc_status embc_declare_table(embc_client *client, const char *name, const embc_table_spec *spec,
                               embc_table **table, embc_error *error);

/* Its options are the counts "admit_after" (1), "max_rows" (0, for no bound) and "per_row_step"
 * (0). */
embc_status embc_declare_table_with(embc_client *client, const char *name,
                                    const embc_table_spec *spec, const embc_option *options,
                                    size_t option_count, embc_table **table, embc_error *error);

/* Attaches to a table that exists, however it was declared. */
embc_status embc_open_table(embc_client *client, const char *name, embc_table **table,
                            embc_error *error);

/* These last as long as the handle. */
const char *embc_table_name(const embc_table *table);
const embc_table_spec *embc_table_get_spec(const embc_table *table);

/* Asks for the table's step count and number of rows. */
embc_status embc_describe(const embc_table *table, embc_table_info *info, embc_error *error);

embc_status embc_tables(embc_client *client, embc_table_info **tables, size_t *count,
                        embc_error *error);

/* A table with all of its options. */
typedef struct embc_table_details {
    embc_table_info info;
    const embc_option *options;
    size_t option_count;
    uint64_t waiting; /* keys that admit_after still keeps from having a row */
    /* If it has been altered, the values that it was declared with, as embc_alter() names them. */
    const embc_option *first_options;
    size_t first_option_count;
} embc_table_details;

/* Lists that table, or with NULL all of them. The options are freed with the list. */
embc_status embc_describe_details(embc_client *client, const embc_table *table,
                                  embc_table_details **tables, size_t *count, embc_error *error);

/* Changes the counts "ttl_steps", "max_rows" (both 0 for none) and "admit_after", from the table's
 * next step on. Those not named stay, and no row that has expired comes back. It may have to read
 * the whole table, and steps on that wait meanwhile. embc_describe_details() gives the new values,
 * and embc_table_get_spec() those from when the handle was made. */
embc_status embc_alter(const embc_table *table, const embc_option *options, size_t option_count,
                       embc_error *error);

/* Removes the table and its rows. Calls with its handle then fail with EMBC_NOT_FOUND. */
embc_status embc_drop_table(embc_table *table, embc_error *error);

/* The name of a row's state array number `state`, such as "exp_avg", and its values per row.
 * NULL and 0 past the optimizer's last array. */
const char *embc_state_name(embc_optimizer optimizer, uint32_t state);
uint32_t embc_state_width(const embc_table_spec *spec, uint32_t state);

/* Whether that array is one value for the whole row. At dim 1 its width does not tell. */
bool embc_state_is_rowwise(embc_optimizer optimizer, uint32_t state);

/* ---- Lookups ---- */

typedef struct embc_feature {
    const embc_table *table;
    const uint64_t *keys; /* [key_count] */
    size_t key_count;
    const int64_t *offsets; /* [bag_count + 1], from 0 to key_count; NULL with EMBC_NONE */
    size_t bag_count;       /* ignored with EMBC_NONE, where each key is a bag */
    const float *weights;   /* [key_count], or NULL */
    float *output;          /* [bag_count, dim], or NULL for the batch to provide it */
    embc_pooling pooling;
} embc_feature;

/* Looks up all features in one request. With `train`, the batch holds a ticket for a step. */
embc_status embc_lookup(embc_client *client, const embc_feature *features, size_t feature_count,
                        bool train, embc_batch **batch, embc_error *error);

/* The same in two halves, so that several requests can be in flight. Leave arrays in shared memory
 * alone in between. Free the batch even if the second half fails. */
embc_status embc_lookup_begin(embc_client *client, const embc_feature *features,
                              size_t feature_count, bool train, embc_batch **batch,
                              embc_error *error);
embc_status embc_lookup_wait(embc_batch *batch, embc_error *error);

/* Says that these features will be looked up soon: the daemon plans the lookup and fetches its
 * rows meanwhile. It checks them and returns without waiting for an answer, and changes speed and
 * nothing else. Keys in shared memory that are rewritten too soon only waste the prefetch. */
embc_status embc_prefetch(embc_client *client, const embc_feature *features, size_t feature_count,
                          embc_error *error);

/* One array for each feature, [bag_count, dim]. Those that the batch provides lie in one block, in
 * order. They are yours to read and overwrite until embc_batch_free(), whatever becomes of the
 * daemon: writing each gradient over its output saves a buffer. */
float *const *embc_batch_outputs(const embc_batch *batch);

/* The model's step count after the step that used this batch, or 0 if none has. */
uint64_t embc_batch_step_count(const embc_batch *batch);

/* Ends the ticket, unless a step has, and keeps the outputs. It never waits. */
void embc_batch_release(embc_batch *batch);

/* Ends the ticket and frees the outputs. It never waits. NULL is ignored. */
void embc_batch_free(embc_batch *batch);

/* ---- Steps ---- */

typedef struct embc_backward {
    embc_batch *batch;
    /* One for each feature, shaped as its output. NULL leaves that feature's rows untouched. */
    const float *const *gradients;
} embc_backward;

typedef struct embc_update {
    const embc_table *table; /* NULL: every table that has no entry of its own */
    embc_hyperparameters hyperparameters;
} embc_update;

/* betas 0.9 and 0.999, eps 1e-8 (1e-10 for EMBC_ADAGRAD), bias correction, and all else off. */
embc_hyperparameters embc_default_hyperparameters(embc_optimizer optimizer, double lr);

/* Whether beta1, beta2 and bias_correction have any effect on this optimizer. */
bool embc_optimizer_has_betas(embc_optimizer optimizer);

/* Sums the gradients of each distinct row over all batches and updates it once, whole or not at
 * all. Success ends the batches' tickets; a refusal leaves them valid. */
embc_status embc_step(embc_client *client, const embc_backward *backwards, size_t backward_count,
                      const embc_update *updates, size_t update_count, embc_error *error);

/* The same in two halves. Leave gradients in shared memory alone in between; the batches may be
 * freed. The second half frees `pending`, and gives the model's new step count unless that is
 * NULL. Requests made in between take effect even if the step is refused. */
embc_status embc_step_begin(embc_client *client, const embc_backward *backwards,
                            size_t backward_count, const embc_update *updates, size_t update_count,
                            embc_pending **pending, embc_error *error);
embc_status embc_step_wait(embc_pending *pending, uint64_t *step_count, embc_error *error);

/* An update with options, which are the reals "l1", "l2" and "ftrl_beta" (all 0). */
typedef struct embc_update_with {
    embc_update update;
    const embc_option *options;
    size_t option_count;
} embc_update_with;

embc_status embc_step_with(embc_client *client, const embc_backward *backwards,
                           size_t backward_count, const embc_update_with *updates,
                           size_t update_count, embc_error *error);
embc_status embc_step_begin_with(embc_client *client, const embc_backward *backwards,
                                 size_t backward_count, const embc_update_with *updates,
                                 size_t update_count, embc_pending **pending, embc_error *error);

/* Takes a step's arguments and changes nothing. squared_norms[i] is the squared norm of the summed
 * gradients in the tables of updates[i]. It is not finite if the step would be refused. */
embc_status embc_measure(embc_client *client, const embc_backward *backwards, size_t backward_count,
                         const embc_update *updates, size_t update_count, double *squared_norms,
                         embc_error *error);

embc_status embc_step_count(embc_client *client, uint64_t *step_count, embc_error *error);

/* Raises the step count of a table, or with NULL the model's, to `step`. It never lowers one. */
embc_status embc_advance(embc_client *client, const embc_table *table, uint64_t step,
                         embc_error *error);

/* ---- Whole rows ---- */

/* The stamp that is read for a row that does not exist. */
#define EMBC_ABSENT UINT64_MAX

/* Where rows are read to. A NULL array is left out. */
typedef struct embc_row_buffers {
    float *weight;                  /* [count, dim] */
    float *states[EMBC_MAX_STATES]; /* [count, embc_state_width()] */
    uint64_t *stamps;               /* [count]: the table's step count at the row's last change */
} embc_row_buffers;

/* Rows to write, or rows that a scan found; shaped as above. */
typedef struct embc_rows {
    size_t count;
    const uint64_t *keys;
    const float *weight;
    const float *states[EMBC_MAX_STATES];
    const uint64_t *stamps;
} embc_rows;

/* Reads any number of rows. One that does not exist reads as its initial value. */
embc_status embc_read(const embc_table *table, const uint64_t *keys, size_t count,
                      const embc_row_buffers *buffers, embc_error *error);

/* Writes any number of rows. State left out is reset, and stamps left out are the table's step
 * count. All values are checked before the first is written, but a large write is not atomic. */
embc_status embc_write(const embc_table *table, const embc_rows *rows, embc_error *error);

/* Their option is the pointer "step": float [count], the state that "per_row_step" adds. */
embc_status embc_read_with(const embc_table *table, const uint64_t *keys, size_t count,
                           const embc_row_buffers *buffers, const embc_option *options,
                           size_t option_count, embc_error *error);
embc_status embc_write_with(const embc_table *table, const embc_rows *rows,
                            const embc_option *options, size_t option_count, embc_error *error);

/* Removes the rows of these keys, and the counts of those that wait. They are new keys from then
 * on, also to a ticket from before. A key with no row is no error. A large delete is not atomic. */
embc_status embc_delete(const embc_table *table, const uint64_t *keys, size_t count,
                        embc_error *error);

/* Opens a consistent view of the whole model: the named snapshot, or with NULL the model as it is
 * now. Training goes on meanwhile, and the scan sees none of it. */
embc_status embc_scan_open(embc_client *client, const char *snapshot, embc_scan **scan,
                           embc_error *error);

/* The model's step count and tables in that view. They last until embc_scan_close(). */
uint64_t embc_scan_step_count(const embc_scan *scan);
const embc_table_info *embc_scan_tables(const embc_scan *scan, size_t *count);
const embc_table_details *embc_scan_details(const embc_scan *scan, size_t *count);

/* Turns to the rows of the named table that are stamped `since_step` or later, with their state
 * if `state`. A scan reads each table once at most. */
embc_status embc_scan_table(embc_scan *scan, const char *name, uint64_t since_step, bool state,
                            embc_error *error);

/* Gives the next rows, in key order, and none at the table's end. They last until the next call,
 * and the daemon reads ahead meanwhile. */
embc_status embc_scan_next(embc_scan *scan, embc_rows *rows, embc_error *error);

/* An array of those rows by its name, such as "step", or NULL if they have none. */
const void *embc_scan_array(const embc_scan *scan, const char *name);

/* It never waits. NULL is ignored. */
void embc_scan_close(embc_scan *scan);

/* ---- Export and import ---- */

typedef enum embc_phase { EMBC_EXPORTING = 0, EMBC_CHECKING = 1, EMBC_IMPORTING = 2 } embc_phase;

typedef struct embc_progress {
    embc_phase phase;
    const char *table;
    uint64_t rows; /* passed in this phase, over all tables */
    uint64_t total_rows;
} embc_progress;

/* What an export or an import moved. */
typedef struct embc_transfer {
    uint64_t tables;
    uint64_t rows;
    uint64_t bytes;      /* of the safetensors files */
    uint64_t step_count; /* the model's, as the files record it */
    bool whole;          /* the folder has all tables, rows and state of a model: it is a backup */
    char snapshot[EMBC_MAX_NAME + 1]; /* that it was made from, or "" */
} embc_transfer;

/* All zeros are the defaults. A callback that returns true interrupts the call. */
typedef struct embc_export_options {
    const char *snapshot;      /* NULL: the model as it is now */
    const char *const *tables; /* NULL: all */
    size_t table_count;
    uint64_t since_step;  /* leaves out the rows with a lower stamp */
    bool weights_only;    /* leaves out the optimizer's state */
    uint64_t shard_bytes; /* of rows in one file, at most; 0: 1 GiB */
    bool (*progress)(const embc_progress *progress, void *context);
    void *context;
} embc_export_options;

/* Writes one consistent view of the model as safetensors files and a manifest, durably and in
 * bounded memory, while training goes on. `folder` must be new or empty, and a failure leaves
 * nothing in it. Here and below, `options` and `transfer` may be NULL. */
embc_status embc_export(embc_client *client, const char *folder, const embc_export_options *options,
                        embc_transfer *transfer, embc_error *error);

/* The text "dtype" is for the weights: "fp32" (the default), "bf16", "fp16", "int8" or
 * "int4". The last two need `weights_only`.
 *
 * With one of two more texts it writes a delta, which has all that changed since its parent:
 * "after", the folder or the manifest of an earlier export, or "after_snapshot", a snapshot or the
 * one that a fork came from. EMBC_CONFLICT means that the parent is of another history, or older
 * than the deletions that are still known. Export all then, which the flag "or_all" does by itself.
 */
embc_status embc_export_with(embc_client *client, const char *folder,
                             const embc_export_options *options, const embc_option *named,
                             size_t named_count, embc_transfer *transfer, embc_error *error);

/* Rows that are about to be imported. Clear keep[i] to leave one out. */
typedef struct embc_choice {
    const char *table;
    const uint64_t *keys; /* [count] */
    bool *keep;           /* [count], all true at first */
    size_t count;
} embc_choice;

typedef struct embc_import_options {
    const char *table; /* of an export, the one table to take; for another file, where rows go */
    /* Of another file. NULL: "weight", or else its only matrix. With a star, all that match. */
    const char *tensor;
    /* Declares a missing table that gets weights alone. The dim is the file's. */
    const embc_table_spec *spec;
    bool weights_only; /* ignores state, stamps and step counts */
    bool (*choose)(const embc_choice *choice, void *context);
    bool (*progress)(const embc_progress *progress, void *context);
    void *context;
} embc_import_options;

/* Writes the rows of an export's folder, of one safetensors file, or of a Hugging Face checkpoint,
 * over those of the model.
 *
 * An export declares the tables that are missing. One with state also brings its stamps, and raises
 * the tables' step counts and, unless `table` is given, the model's. Another file gives its
 * [rows, dim] weights to the keys in the tensor "keys" beside them, or else to keys 0 to rows - 1.
 *
 * An import is atomic: lookups and commits see all of it or none, and one that fails changes
 * nothing. It may be larger than the cache, and it does not commit.
 *
 * A delta, or an export with `since_step`, gives EMBC_CONFLICT unless it continues from what the
 * model last imported from its source. The last delta again changes nothing. */
embc_status embc_import(embc_client *client, const char *path, const embc_import_options *options,
                        embc_transfer *transfer, embc_error *error);

/* The names of a foreign checkpoint's tensors, in natural order. */
typedef struct embc_tensor_report {
    const char *const *used; /* as weights, scales, keys or state */
    size_t used_count;
    const char *const *left_out;
    size_t left_out_count;
} embc_tensor_report;

/* Its options:
 * - "replace", a switch. The tables that it brings lose their other rows, and take the export's
 *   declarations and step counts. An export of all tables also drops those that it lacks.
 * - "restore", a switch. The model's other connections fail, as after embc_restore().
 * - "also", a pointer to an array of further paths that ends with NULL. All come in at once, and of
 *   two rows with one key the later wins.
 * - "without", a text. The tables of an export whose names begin with it are left out.
 * - "tensors", a pointer to an `embc_tensor_report *`. A success sets that to a report, which one
 *   free() releases, or to NULL for an export. */
embc_status embc_import_with(embc_client *client, const char *path,
                             const embc_import_options *options, const embc_option *named,
                             size_t named_count, embc_transfer *transfer, embc_error *error);

/* Reads and checks the files as an import would, without a daemon. */
embc_status embc_check_files(const char *path, const embc_import_options *options,
                             embc_transfer *transfer, embc_error *error);

/* A state of a model, as a link of a chain of exports. Two with the same source, history and
 * sequence are the same state. */
typedef struct embc_link {
    uint64_t source; /* the model, with its forks; 0 for an export of the first release */
    uint64_t history;
    uint64_t sequence;
    uint64_t step_count;
    bool is_delta; /* only an export can be; the next two are then its parent's */
    uint64_t parent_history;
    uint64_t parent_sequence;
    bool changed; /* the model has changed since it was in that state */
} embc_link;

/* That of an export, from its folder or its manifest. It needs no daemon. */
embc_status embc_link_of(const char *path, embc_link *link, embc_error *error);

/* The model's own, as of its last commit, snapshot, scan or export. */
embc_status embc_position(embc_client *client, embc_link *link, embc_error *error);

/* Lists the last export that the model has imported from each source. */
embc_status embc_imported(embc_client *client, embc_link **links, size_t *count, embc_error *error);

/* ---- String ids ---- */

/* The key for an id: XXH3-64 of its UTF-8, with seed 0. It needs no daemon. */
uint64_t embc_key_of(const char *id, size_t bytes);

/* The same for many. Id i is the bytes of `ids` from offsets[i] up to offsets[i + 1]. */
void embc_keys_of(const char *ids, const int64_t *offsets, size_t count, uint64_t *keys);

/* ---- Shards ---- */

/* For a job whose rows are spread over 1 or more `shards` (docs/scaling.md): the one that owns each
 * key. This and the next need no daemon, and check nothing. */
void embc_shard_of(const uint64_t *keys, size_t count, uint32_t shards, int64_t *owners);

/* Gives each shard its part of every bag, from those `owners`. `split_keys` gets shard 0's keys in
 * order, then shard 1's, and so on. `split_offsets` is [shards, bag_count + 1], each row from 0. */
void embc_split_bags(const uint64_t *keys, const int64_t *owners, const int64_t *offsets,
                     size_t bag_count, uint32_t shards, uint64_t *split_keys,
                     int64_t *split_offsets);

/* ---- Commits, snapshots and models ---- */

/* Makes all steps so far durable. Here and below, `step_count` may be NULL. */
embc_status embc_commit(embc_client *client, uint64_t *step_count, embc_error *error);

/* Commits, and rewrites the model's files. When it returns, none has the bytes of a deleted,
 * expired or dropped row, unless a snapshot, a fork or an open scan holds it. `step_count` may be
 * NULL. */
embc_status embc_compact(embc_client *client, uint64_t *step_count, embc_error *error);

/* A commit with a name, kept until it is deleted. A name in use is refused unless `replace`. */
embc_status embc_snapshot(embc_client *client, const char *name, bool replace, uint64_t *step_count,
                          embc_error *error);

/* Takes the model back to a snapshot. That ends all tickets, removes the tables declared since, and
 * fails the model's other connections. Handles of tables that the snapshot has stay good. */
embc_status embc_restore(embc_client *client, const char *name, uint64_t *step_count,
                         embc_error *error);

/* Oldest first. */
embc_status embc_snapshots(embc_client *client, embc_snapshot_info **snapshots, size_t *count,
                           embc_error *error);
embc_status embc_delete_snapshot(embc_client *client, const char *name, embc_error *error);

/* Makes a new model from a snapshot, with the same owner. It copies no row, and from then on
 * neither model affects the other. A name in use is refused. */
embc_status embc_fork(embc_client *client, const char *name, const char *snapshot,
                      embc_error *error);

/* The models that this user may open. */
embc_status embc_models(embc_client *client, embc_model_info **models, size_t *count,
                        embc_error *error);

/* Creates a model for a user, on a connection without a model. Only root and the daemon's user may
 * name another than themselves. A model that exists with this owner is left as it is. */
embc_status embc_create_model(embc_client *client, const char *name, uint32_t owner_uid,
                              embc_error *error);

/* Removes the connection's model, with its snapshots. */
embc_status embc_drop_model(embc_client *client, embc_error *error);

/* Checks every checksum in the model's store. `bytes_checked` may be NULL. */
embc_status embc_verify(embc_client *client, uint64_t *bytes_checked, embc_error *error);

/* The model's counters since the daemon started; the daemon's on a connection without a model. */
embc_status embc_stats(embc_client *client, embc_stat **stats, size_t *count, embc_error *error);

/* The hit rate that recent traffic would get at other cache sizes, by rising size. */
embc_status embc_advise(embc_client *client, embc_advice **points, size_t *count,
                        embc_error *error);

/* What each of the model's tables has of the cache. On a connection without a model, the same for
 * each of this user's models that is open. */
embc_status embc_usage(embc_client *client, embc_usage_info **usage, size_t *count,
                       embc_error *error);

/* This user's connections, oldest first. Root and the daemon's user get everyone's. */
embc_status embc_clients(embc_client *client, embc_client_info **clients, size_t *count,
                         embc_error *error);

/* Closes one of those, other than `client` itself, as if its process had died. */
embc_status embc_end_client(embc_client *client, uint64_t id, embc_error *error);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
