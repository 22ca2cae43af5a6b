/* A table in memory, and the registry that leads from a slot to its table. */
#ifndef EMBC_TABLE_H
#define EMBC_TABLE_H

#include "daemon/model/history.h"
#include "daemon/model/statistics.h"
#include "kernels/layout.h"

struct model;

struct table {
    struct table_record record;
    struct row_layout layout;
    struct model *model;
    uint32_t number;     /* what slots call it: unique among the tables of all models */
    uint32_t references; /* from its model, from plans, and from reads and writes */
    bool dead;           /* it was dropped, or its model closed; plans that use it fail */
    bool replaced;       /* an import is about to replace all of its rows */
    struct row_counters counters;
    struct backdating backdating;

    /* Tiering keeps these three. */
    bool spilled;     /* the store may have entries that no tier has; else a miss is a new row */
    uint64_t loading; /* how many of its slots wait for their bytes */
    uint64_t cached_rows[TIER_COUNT]; /* how many slots it has */
};

struct table_registry {
    struct table **tables; /* by number; 0 is not used */
    uint32_t capacity;
    uint32_t lowest_free;
};

/* Takes over the record's groups. */
embc_status table_create(struct table_registry *, struct model *, struct table_record *,
                         struct table **, embc_error *);

/* Gives up its number and the model's reference, once no slot holds a row of it. */
void table_retire(struct table_registry *, struct table *);

/* Gives a record's info another retention, and notes what it was declared with. */
void retention_set(struct table_info *, struct retention);

void table_release(struct table *);

/* Fails, with a message for the client, if it is dead. */
embc_status table_check_alive(const struct table *, embc_error *);

#endif
