/* A table in memory, and the numbers by which slots name tables. */
#ifndef EMBC_TABLE_H
#define EMBC_TABLE_H

#include "daemon/engine/catalog.h"
#include "daemon/engine/counters.h"
#include "kernels/layout.h"

struct model;

struct table {
    struct table_record record;
    struct row_layout layout;
    struct model *model;
    uint32_t number;     /* in slots: unique among the tables of all models */
    uint32_t references; /* its model, and plans */
    bool dead;           /* dropped or restored away; plans that name it fail */
    bool spilled;        /* else every row that exists is in the first tier, so a miss is new */
    uint64_t loading;    /* rows on their way in */
    struct row_counters counters;

    /* The planner's, to group features by table. */
    uint64_t planned_in;
    uint32_t plan_index;

    /* Its place among the hyperparameters of the step that listed it last. */
    uint32_t listed_at;
};

struct table_registry {
    struct table **tables; /* by number; 0 is not used */
    uint32_t capacity;
    uint32_t lowest_free;
};

/* Takes over the record's census. */
embc_status table_create(struct table_registry *, struct model *, struct table_record *,
                         struct table **, embc_error *);

/* Gives up its number and the model's reference, once no slot has it. */
void table_retire(struct table_registry *, struct table *);

void table_release(struct table *);

embc_status table_check_alive(const struct table *, embc_error *);

#endif
