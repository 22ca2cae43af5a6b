/* Giving a table the groups of another model's, as an import of a true copy does. */
#ifndef EMBC_REGROUP_H
#define EMBC_REGROUP_H

#include "daemon/model/catalog.h"
#include "protocol/history.h"

/* Replaces the starts of a record's empty groups. Those that do not rise, or do not fit, are left
 * out. */
void regroup_start(struct table_record *, const struct group_starts *);

/* Moves the counts of an earlier record of the same table into a record's empty groups. Returns
 * false, and changes nothing, if a new start or watermark might split one of the earlier groups. */
bool regroup_counts(struct table_record *, const struct table_record *earlier);

#endif
