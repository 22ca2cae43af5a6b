/* A model's history, as protocol/history.h describes it, and what the model has imported. All of it
 * is committed with the catalog. */
#ifndef EMBC_MODEL_HISTORY_H
#define EMBC_MODEL_HISTORY_H

#include "daemon/model/catalog.h"
#include "protocol/history.h"

struct model;
struct table;

/* A table's writes of stamps that were below its step count. */
struct backdating {
    uint32_t store_id;
    uint64_t expired;  /* the last sequence number at which one was made that may have expired */
    uint64_t sequence; /* that of the last of the others, or 0 */
    uint64_t stamp;    /* the lowest of those others */
};

/* What a commit holds. */
struct history_record {
    struct lineage lineage; /* without tables */
    struct import_marks marks;
    uint32_t backdating_count;
    struct backdating *backdatings;
    char fork_name[EMBC_MAX_NAME + 1]; /* the snapshot that the model was forked from, or "" */
    struct lineage fork;               /* of that snapshot */
};

/* Clear the record afterwards, also after a failure. */
embc_status history_decode(const struct catalog *, const struct model_record *,
                           struct history_record *, embc_error *);
void history_record_clear(struct history_record *);
/* These two fill a lineage that must be freed, also after a failure. */
embc_status lineage_of_catalog(const struct catalog *, const struct model_record *,
                               struct lineage *, embc_error *);
embc_status lineage_copy(struct lineage *to, const struct lineage *from, embc_error *);

struct history {
    struct history_record record; /* its backdatings are in the tables instead */
    uint64_t branch;              /* the id that this opening of the model has */
    uint64_t sequence;            /* of the changes that are made now */
    uint64_t reserved;            /* the last that history_reserve() gave */
    uint64_t changes;             /* the model's count of them at its last checkpoint */
    bool unsettled;               /* that checkpoint was abandoned */
};

/* For a model that has just got its store and tables. It takes over the record. */
void history_open(struct model *, struct history_record *);
/* Whether the model has changed since it was at its lineage's position. */
bool history_has_moved(const struct model *);

/* A checkpoint takes the model's position, has that appended to its catalog, and then begins. */
embc_status history_encode(struct model *, struct catalog *, embc_error *);
void history_begin_checkpoint(struct model *);
void history_abandon_checkpoint(struct model *);

/* Call it when a row is written with this stamp. */
void history_note_stamp(struct table *, uint64_t stamp);

/* Rows that are written to files now, and join the model later, get a sequence number far ahead.
 * The model skips to it when they join. That returns false if it has passed the number already. */
uint64_t history_reserve(struct model *);
bool history_skip_to(struct model *, uint64_t sequence);
/* Has deltas from all earlier states carry the whole table, since its changes are not known. */
void history_lose_changes(struct table *);

#endif
