/* A model's history and its import marks, as a commit holds them after the catalog. docs/storage.md
 * has the format. */
#ifndef EMBC_HISTORY_RECORD_H
#define EMBC_HISTORY_RECORD_H

#include "daemon/model/catalog.h"
#include "protocol/history.h"

/* A table's writes of stamps that were below its step count. */
struct backdating {
    uint32_t store_id;
    uint64_t expired;  /* the last sequence number at which one was made that may have expired */
    uint64_t sequence; /* that of the last of the others, or 0 */
    uint64_t stamp;    /* the lowest of those others */
};

struct history_record {
    struct lineage lineage; /* without tables */
    struct import_marks marks;
    uint32_t backdating_count;
    struct backdating *backdatings;
    char fork_name[EMBC_MAX_NAME + 1]; /* the snapshot that the model was forked from, or "" */
    struct lineage fork;               /* of that snapshot */
};

/* Adds the record to a catalog that has no history yet. */
embc_status history_append(struct history_record *, struct catalog *, embc_error *);
/* Clear the record afterwards, also after a failure. */
embc_status history_decode(const struct catalog *, const struct model_record *,
                           struct history_record *, embc_error *);
void history_record_clear(struct history_record *);
/* These two fill a lineage that must be freed, also after a failure. */
embc_status lineage_of_catalog(const struct catalog *, const struct model_record *,
                               struct lineage *, embc_error *);
embc_status lineage_copy(struct lineage *to, const struct lineage *from, embc_error *);

/* All zeros if the table has none. */
struct backdating backdating_of(const struct history_record *, uint32_t store_id);

#endif
