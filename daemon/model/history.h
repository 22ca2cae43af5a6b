/* A model's history, as protocol/history.h describes it, and what the model has imported. All of it
 * is committed with the catalog. */
#ifndef EMBC_MODEL_HISTORY_H
#define EMBC_MODEL_HISTORY_H

#include "daemon/model/history_record.h"

struct model;
struct table;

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
