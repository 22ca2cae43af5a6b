/* A model as data: its tables, its step count, and the store that has its rows.
 * Its connections, and who may open, commit or close it, are in engine/served_model.h. */
#ifndef EMBC_MODEL_H
#define EMBC_MODEL_H

#include "daemon/model/gate.h"
#include "daemon/model/table.h"

/* A dirty row carries one of two marks, 1 or 2. A clean one has 0. */
enum { FIRST_MARK = 1, MARK_END = 3 };

/* What tiering keeps for a model: see tiering/tiering.h. */
struct model_rows {
    uint8_t mark;                    /* the one that rows get when they change now */
    uint64_t dirty_counts[MARK_END]; /* by mark, over both tiers */
    uint64_t dirty_bytes;            /* of their slots */
    uint64_t checkpoints;            /* how many have begun */
    uint64_t last_write;             /* the number of its newest write in the eviction queue */
    bool draining;   /* a checkpoint waits for that write, so the queue takes no more of its rows */
    bool stalled;    /* its first claim in the queue for room waits for its store */
    bool forgetting; /* its store is about to change behind the cache, so nothing is preloaded */
    uint64_t losses; /* rises when a fill of its rows fails */
    uint64_t write_back_hand; /* where early write-back goes on */
};

struct model {
    char name[EMBC_MAX_NAME + 1];
    struct store *store; /* NULL while it is closed */
    uint64_t step_count;
    uint64_t changes; /* rises with every change that a commit would have to save */
    uint32_t format;  /* as in struct model_record */

    struct table_registry *registry;
    struct table **tables; /* by rising id */
    uint32_t table_count;
    uint32_t table_capacity;
    uint32_t last_store_id;

    struct history history;
    struct gate gate;
    struct model_rows rows;
    struct model_statistics statistics;
    struct daemon_statistics *totals;
};

/* It starts closed, with no tables. */
void model_init(struct model *, const char *name, struct table_registry *,
                struct daemon_statistics *totals);
/* No slot may hold a row of it that will be looked at again. */
void model_clear(struct model *);

/* Where in `tables` the table with this id is, or would go. */
uint32_t model_position_of(const struct model *, uint32_t id);
/* NULL if there is none. */
struct table *model_table(const struct model *, uint32_t id);
/* Fails, with a message for the client, if there is none or it is being dropped. */
embc_status model_need_table(const struct model *, uint32_t id, struct table **, embc_error *);

/* NULL if there is none. It may be one that is being dropped. */
struct table *model_table_named(const struct model *, const char *name);

/* These three are for a new table. */
uint32_t model_free_id(const struct model *, const char *name, const struct table_spec *);
embc_status model_check_table_count(const struct model *, uint32_t count, embc_error *);
embc_status model_take_store_id(struct model *, uint32_t *store_id, embc_error *);

/* Takes over the record's groups. Its id must be free. */
embc_status model_add_table(struct model *, struct table_record *, struct table **, embc_error *);
/* Gives a table new counts or a new retention, and takes over the record's groups. */
void model_replace_record(struct table *, const struct table_record *);
/* No slot may hold a row of a dead table any more. */
void model_remove_dead_tables(struct model *);

/* Call it before the model gets anything that format 1 cannot hold. Its next commit then upgrades
 * the store, which the first release refuses from then on. */
static inline void model_need_format_2(struct model *model) {
    model->format = 2;
}

/* Lets the store free the table's entries that are dead by now. False when out of memory. */
bool model_report_expiry(const struct table *);
/* As row_count_close_step() and row_count_advance(), and lets the store free what expires. */
void model_close_step(struct table *);
void model_advance_table(struct table *, uint64_t step);

/* Describes the model as it is now, for a commit. */
embc_status model_encode(const struct model *, struct catalog *, embc_error *);

#endif
