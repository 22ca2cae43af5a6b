/* What an export's manifest says of its place in a history. That makes it a link of a chain: a
 * delta can be made after it, and an import can tell whether it follows the one before. */
#ifndef EMBC_LINK_H
#define EMBC_LINK_H

#include "client/files/json.h"
#include "protocol/base/table_spec.h"
#include "protocol/history.h"

struct link_table {
    /* Its name, step count, deletions, watermarks, and how it was first declared. */
    struct table_info info;
    uint32_t serial; /* as in struct linked_table */
    bool whole;      /* the export has all of its rows */
    bool unstamped;  /* a copy that came by this chain may lack the rows' stamps */
    bool has_key;
    uint64_t key; /* one of its keys, which shows what shard of a job the source is */
    struct group_starts groups;
};

/* All zeros is that of an export with no history, as the first release made them. */
struct link {
    uint64_t source;
    struct position position;
    uint64_t since_step;
    bool all_tables;
    bool is_delta;
    struct position parent;
    struct lineage lineage; /* only its branches, and those only with `since_step` */
    struct link_table *tables;
    size_t table_count;
    char (*dropped)[EMBC_MAX_TABLE_NAME + 1]; /* since the parent; they may have come back */
    size_t dropped_count;
};

/* Appends a table with this name and all else zero. NULL when out of memory. */
struct link_table *link_add_table(struct link *, const char *name);
bool link_add_dropped(struct link *, const char *name);
/* NULL if it has none of that name. */
const struct link_table *link_find_table(const struct link *, const char *name);
bool link_drops(const struct link *, const char *name);

/* Whether ttl_steps alone does not tell which rows of the table have expired. */
static inline bool has_own_watermarks(const struct table_info *table) {
    return table->spec.max_rows || table->altered;
}

/* Takes the value of this member of a manifest, or skips it if it is not the link's. */
embc_status link_parse_member(struct parser *, const char *key, struct link *, embc_error *);
/* Prints its members, each followed by a comma. */
void link_print(FILE *, const struct link *);

/* An id or a checksum, which a manifest has as a string of hex digits. */
uint64_t parse_hex(struct parser *);

void link_free(struct link *);

#endif
