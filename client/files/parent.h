/* The parent of a delta: the earlier state of the model that it holds the changes since. */
#ifndef EMBC_PARENT_H
#define EMBC_PARENT_H

#include "client/files/manifest.h"

/* From an export's folder or its manifest, or else from a snapshot. Only the link is of use. Free
 * the manifest even after a failure. */
embc_status parent_read(embc_client *, const char *export, const char *snapshot, struct manifest *,
                        embc_error *);

/* Fails, with the advice to export all, unless the state has come from the parent. `name` is the
 * parent's, for that message. */
embc_status parent_check(const struct link *parent, const char *name, const struct lineage *state,
                         embc_error *);

/* Gives the table as the parent had it, or NULL if the delta must have all of its rows. Fails if
 * some of its deletions since then are forgotten. */
embc_status parent_table(const struct link *parent, const char *name, const struct table_info *,
                         const struct linked_table *, const struct link_table **, embc_error *);

#endif
