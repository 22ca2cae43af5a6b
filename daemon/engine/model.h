/* A model in memory. It is here while it is open or anything refers to it, and stays open, with its
 * rows cached, after its last connection has gone. */
#ifndef EMBC_MODEL_H
#define EMBC_MODEL_H

#include "daemon/engine/budget.h"
#include "daemon/engine/cut.h"
#include "daemon/engine/job.h"
#include "daemon/engine/opening.h"
#include "daemon/engine/table.h"

struct model {
    struct engine *engine;
    char name[EMBC_MAX_NAME + 1];
    uint32_t references;
    TAILQ_ENTRY(model) link;
    TAILQ_HEAD(, connection) connections;
    struct account account;

    struct store *store;  /* NULL while it is closed */
    uint32_t store_users; /* calls on other threads, and scans */
    uint32_t owner_uid;
    /* Unless EMBC_OK, why its newest commit does not open. It is then open with no tables, and only
     * to be restored or dropped. */
    embc_error damage;

    /* Cuts, drops, restores, opening and closing take turns. */
    struct job *turn;
    bool changing;   /* the turn's holder opens or closes it, so no connection may join */
    job_phase *then; /* where that job goes on */
    struct opening opening;
    struct sweep purge;

    uint64_t step_count;
    uint32_t last_store_id;
    struct table **tables; /* by rising id */
    uint32_t table_count;
    uint32_t table_capacity;

    struct cut cut;
    uint64_t changes; /* rises with whatever a commit would have to save */
    uint64_t committed_changes;
    uint64_t last_commit_ns; /* when one was last tried, or it was opened */
    bool commit_failed;
    bool tended; /* a job of the engine's own is on it */

    uint64_t progress;              /* rises as long work on the loop's thread gets on */
    struct model_counters counters; /* without the open store's rows read and written */
};

/* NULL if it is not in memory. */
struct model *model_find(struct engine *, const char *name);
/* Finds the model or adds it, closed, and takes a reference. NULL when out of memory. */
struct model *model_acquire(struct engine *, const char *name);
void model_release(struct model *);
/* For the engine's end, when nothing uses it any more. */
void model_free(struct model *);

/* Whether the job has its model's turn now. It keeps it until it ends. */
bool model_take_turn(struct job *);
void model_end_turn(struct model *);

static inline bool model_is_committed(const struct model *model) {
    return model->changes == model->committed_changes || model->damage.status != EMBC_OK;
}

embc_status model_check_whole(const struct model *, embc_error *);

/* NULL if there is none. */
struct table *model_table(const struct model *, uint32_t id);
embc_status model_need_table(const struct model *, uint32_t id, struct table **, embc_error *);

/* Takes over the record's census. Its id must be free. */
embc_status model_add_table(struct model *, struct table_record *, struct table **, embc_error *);
/* No slot may have them any more. */
void model_remove_dead_tables(struct model *);

/* Raises a table's step count, and lets the store free what expires. */
void model_advance_table(struct table *, uint64_t step);

embc_status model_encode(const struct model *, struct catalog *, embc_error *);

#endif
