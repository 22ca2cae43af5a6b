/* What an import is going to do. It follows from the manifests and the headers of the files, which
 * are checked against each other and against the model. No row is read for it. */
#ifndef EMBC_IMPORT_PLAN_H
#define EMBC_IMPORT_PLAN_H

#include "client/files/file.h"
#include "client/files/shard_expiry.h"
#include "client/files/source.h"

/* The arguments of embc_import_with(). */
struct import_request {
    embc_client *client; /* NULL: the files alone are checked */
    const char *path;
    embc_import_options options;
    bool replace, restore;
    const char *const *also;
    const char *without;
    embc_tensor_report **tensors;
};

struct import_input {
    const char *path;
    bool is_export;
    struct manifest manifest;
    bool repeats; /* it is the delta that the model has imported last, and is passed over */
};

struct planned_table {
    struct table_info info; /* its step count is the highest that the files bring */
    enum table_action action;
    /* Unless it is NULL, the table keeps up with its source, whose last link has it like this. */
    const struct link_table *followed;
    struct retention retention;
    bool takes_watermarks;
    bool numbered; /* a matrix without keys gives it keys 0 to N - 1 */
    bool adopts;   /* as in struct staged_table_request */
    struct shard_expiry shards;
};

/* One file on its way into one table. */
struct planned_file {
    const struct import_input *input;
    const struct manifest_entry *entry; /* NULL unless that is an export */
    uint32_t table;                     /* among the plan's */
    bool exact;                         /* state comes along */
    bool stamped;                       /* stamps and the table's step count do */
    bool is_key_file;
    bool is_planned; /* it has been opened before */
    uint64_t rows;
};

struct import_plan {
    const struct import_request *request;
    struct import_input *inputs;
    size_t input_count;
    struct table_info *known; /* the model's tables */
    size_t known_count;
    struct planned_table *tables;
    uint32_t table_count;
    struct planned_file *files; /* in order: of two rows with one key, the later wins */
    size_t file_count;
    struct chain chain;
    uint64_t step_count; /* for the model, or 0 */
    bool repeats;        /* all of its inputs do, so there is nothing to do */
    bool whole;          /* as in struct switch_request */
    embc_transfer transfer;
};

/* Free the plan even after a failure. */
embc_status import_plan_make(const struct import_request *, struct import_plan *, embc_error *);
void import_plan_free(struct import_plan *);

/* The model's table of this name, and the plan's. NULL if there is none. */
const struct table_info *import_plan_known(const struct import_plan *, const char *name);
struct planned_table *import_plan_table(const struct import_plan *, const char *name);
embc_status import_plan_add_table(struct import_plan *, const struct planned_table *, embc_error *);

/* Whether the import takes this table of an export. */
bool import_wants(const struct import_request *, const char *table);
/* Weights alone fit any table of their dim; state fits only a table declared as its own was. */
embc_status import_check_fit(const struct table_info *, const struct table_spec *own, bool exact,
                             bool may_be_altered, embc_error *);

/* Opens a shard or a foreign file of the plan, and checks that it still fits. `path` receives the
 * source's. Close the source even after a failure. */
embc_status import_plan_open(struct import_plan *, struct planned_file *, char path[PATH_MAX],
                             struct row_source *, embc_error *);

#endif
