/* What an import is going to do to a model's tables. Nothing here changes the model until
 * staged_tables_add(). A table whose rows are all replaced gets a new store id, so its old rows
 * leave the disk as those of a dropped table do. */
#ifndef EMBC_STAGED_TABLES_H
#define EMBC_STAGED_TABLES_H

#include "daemon/model/key_filter.h"
#include "daemon/model/model.h"

struct staged_table {
    struct table_record record; /* as it will be */
    struct row_layout layout;
    enum table_action action;
    struct table_info given; /* as the import has described it */
    bool adopts;             /* it takes the watermarks of that, and these groups */
    struct group_starts groups;
    uint64_t earlier_deletions; /* of the table that it merges into, when it was staged */
    uint64_t deletions;         /* among its entries */
    bool uncounted; /* the record lacks the counts of the keys that the table has already */
    bool fresh;     /* its store id is new */
    bool counted;   /* the record's counts are right without a look at the store */
    bool has_entries;
    uint64_t last_key;
    uint64_t oldest_stamp; /* of its entries, deletions aside */

    struct table *present; /* the model's table of this name, at the switch; may be NULL */
    struct table *added;   /* unless the present one stays */
};

struct staged_tables {
    struct model *model;
    uint64_t changes;  /* the model's, when the import began */
    uint64_t sequence; /* of all the entries */
    struct staged_table *items;
    uint32_t count, capacity;
    struct key_filter keys; /* of the entries of the tables that are not fresh */
    uint32_t *dropped;      /* the store ids that the switch has ended */
    uint32_t dropped_count;
    bool needs_view; /* counting does; it is known after staged_tables_match() */
};

embc_status staged_tables_init(struct staged_tables *, struct model *, uint32_t filter_bytes,
                               embc_error *);
void staged_tables_free(struct staged_tables *);

/* A name may come once. In a merge, the step count and the watermarks are only ever raised. Unless
 * `groups` is NULL, the table adopts them and the watermarks, and this takes them over. */
embc_status staged_tables_append(struct staged_tables *, const struct table_info *,
                                 enum table_action, struct group_starts *groups, embc_error *);

/* Makes the entry for a key that waits, or with a count of 0 for one that is deleted. */
embc_status staged_table_absence(struct staged_table *, uint64_t key, uint64_t stamp,
                                 uint64_t count, struct stored_row *, embc_error *);

/* Any one thread at a time. Call it for each entry that is staged. */
void staged_tables_note(struct staged_tables *, struct staged_table *, const struct stored_row *);

/* The rest are the steps of a switch, in order. Nothing else changes the model meanwhile. */

/* Fails if the model has changed since so that the staged entries no longer fit it. With
 * `drop_others`, the tables that were not staged are dropped. */
embc_status staged_tables_match(struct staged_tables *, bool drop_others, embc_error *);
/* Slow, on any thread. The store must have all of the model's rows. */
embc_status staged_tables_count(struct staged_tables *, struct store_stage *, struct store_view *,
                                embc_error *);
/* Adds the new tables, which nobody may use yet. To undo that, drop each that is `added`. */
embc_status staged_tables_add(struct staged_tables *, embc_error *);
/* Once the store has the entries. The caller then drops each `present` table that does not stay. */
void staged_tables_apply(struct staged_tables *);

static inline bool present_table_stays(const struct staged_table *table) {
    return table->present && !table->added && table->action != TABLE_DROP;
}

#endif
