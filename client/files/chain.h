/* The rules of a chain of exports: which may follow what a model last imported. They go by the
 * model's import marks, one for each source and table, and one for each source as a whole. An
 * import may take several links at once, so this also keeps the marks as they will be. */
#ifndef EMBC_CHAIN_H
#define EMBC_CHAIN_H

#include "client/files/manifest.h"
#include "client/files/shard.h"

/* The flags of a mark. */
enum {
    MARK_STAMPED = 1, /* the rows have come with their stamps, so they can expire as the source's */
    MARK_PARTIAL = 2, /* the chain began with an export that had `since` */
    MARK_HAS_KEY = 4, /* the mark's key is one of the source's */
    /* Of a source as a whole: its last link was a delta of some tables. Such a mark's key is the
     * sequence number of its last link of all tables. */
    MARK_SCOPED = 8,
};

/* Start it zeroed. */
struct chain {
    struct reply model;           /* its history */
    struct import_marks expected; /* the model's marks that the import relies on */
    struct import_marks marks;    /* those that it brings */
    bool replaces;                /* so nothing that the model has counts */
};

embc_status chain_open(struct chain *, embc_client *, bool replaces, embc_error *);
void chain_close(struct chain *);

/* As it will be. NULL if there is none. `table` may be NULL, for the source as a whole. */
const struct import_mark *chain_mark(const struct chain *, uint64_t source, const char *table);
/* Whether the model, as it is, has rows of this table from the delta's source. */
bool chain_has_rows(const struct chain *, const struct link *delta, const char *table);

/* `wanted` says for each table of the link whether it is imported, and then for each dropped one
 * whether the model is to lose it. Fails unless the delta continues from what the model has, or
 * `repeats` it. With `scoped`, the other tables may be elsewhere. */
embc_status chain_check_delta(struct chain *, const struct manifest *, const bool *wanted,
                              bool scoped, bool *repeats, embc_error *);

/* For one table of an export with `since`. `link` is all zeros if that has no history, and `known`
 * is the model's table, or NULL. `exact` says whether that has the source's step count. */
embc_status chain_check_since(struct chain *, const struct link *, const struct shard *,
                              const struct table_info *known, bool exact, embc_error *);

/* Moves the mark of a table, or with NULL that of the source, to this link. */
embc_status chain_advance(struct chain *, const struct link *, const char *table, uint64_t step,
                          bool stamped, embc_error *);

#endif
