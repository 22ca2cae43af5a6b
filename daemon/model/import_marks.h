/* What a model has last imported from each source. The library decides by these marks which exports
 * may follow. The daemon only keeps them, and changes them together with the rows. */
#ifndef EMBC_IMPORT_MARKS_H
#define EMBC_IMPORT_MARKS_H

#include "protocol/base/error.h"
#include "protocol/history.h"

/* Fails unless all of `expected` are still there. Makes room for `added`, which with `whole`
 * will be the only ones. */
embc_status import_marks_prepare(struct import_marks *, const struct import_marks *expected,
                                 const struct import_marks *added, bool whole, embc_error *);
/* Each replaces that of its source and table. */
void import_marks_add(struct import_marks *, const struct import_marks *added);

/* For a table that has lost its rows. */
void import_marks_drop(struct import_marks *, const char *table);

#endif
