/* Counting a table's keys anew, from a view of its store. */
#ifndef EMBC_ROW_SCAN_H
#define EMBC_ROW_SCAN_H

#include "daemon/model/catalog.h"

/* Slow. Replaces the record's counts and groups with those that fit its spec and its watermarks.
 * Free its groups afterwards, also after a failure. It soon fails once `called_off` is set, unless
 * that is NULL. */
embc_status row_count_rebuild(struct table_record *, struct store_view *,
                              const _Atomic bool *called_off, embc_error *);

/* Slow. Adds the table's keys to a record that counts none yet. */
embc_status row_count_scan(struct table_record *, struct store_view *, embc_error *);

#endif
