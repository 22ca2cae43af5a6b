/* A model's history, as its daemon, its commits and its exports describe it.
 *
 * Each checkpoint that follows a change has the next sequence number. Numbers that a crash or a
 * restore takes back are given out again, so a model begins a new branch, with a random id, when it
 * first changes after it was opened. A position therefore never stands for two states. */
#ifndef EMBC_HISTORY_H
#define EMBC_HISTORY_H

#include "protocol/base/expiry.h"
#include "protocol/base/types.h"

struct cursor;

struct position {
    uint64_t history; /* the id of a branch */
    uint64_t sequence;
};

static inline bool same_position(struct position a, struct position b) {
    return a.history == b.history && a.sequence == b.sequence;
}

/* What a later delta needs to know of a table. */
struct linked_table {
    char name[EMBC_MAX_TABLE_NAME + 1];
    uint32_t serial; /* tells it from the tables that had its name before or after it */
    uint64_t step;
    uint64_t deletions; /* so far */
    /* A row that is written with an old stamp can expire, and leave no trace, while the row that it
     * replaced would still live. This is the last sequence number at which that may have been done.
     */
    uint64_t backdated;
};

/* One state of a model, and the way to it. */
struct lineage {
    uint64_t source; /* the same for a model, its forks and all that they are restored to */
    uint32_t branch_count;
    struct position *branches; /* where each ends, oldest first; the last is the state itself */
    uint32_t table_count;
    struct linked_table *tables;
};

static inline struct position lineage_position(const struct lineage *lineage) {
    return lineage->branch_count ? lineage->branches[lineage->branch_count - 1]
                                 : (struct position){0};
}

/* Whether the state is this one, or came from it. */
bool lineage_includes(const struct lineage *, struct position);
void lineage_fields(struct cursor *, struct lineage *);
void lineage_free(struct lineage *);

/* What a model last imported from one source, into one table or as a whole. */
struct import_mark {
    uint64_t source; /* 0 for the exports that have no history */
    uint64_t table;  /* from mark_table(), or 0 for the model */
    struct position position;
    uint64_t step; /* of that table or model, in the source */
    /* These two are the library's own. */
    uint32_t flags;
    uint64_t key;
};

struct import_marks {
    uint32_t count;
    struct import_mark *items;
};

/* Where the groups begin in which a table counts its rows, and its waiting keys, by age. They
 * decide what max_rows lets expire, so a true copy of the table needs them. */
struct group_starts {
    uint32_t counts[2];
    struct age *ages[2]; /* rising */
};

void group_starts_fields(struct cursor *, struct group_starts *);
void group_starts_free(struct group_starts *);

/* FNV-1a of the name, and never 0. */
uint64_t mark_table(const char *name);
/* NULL if there is none. */
struct import_mark *import_marks_find(const struct import_marks *, uint64_t source, uint64_t table);
void import_marks_fields(struct cursor *, struct import_marks *);

#endif
