/* The part of an import's plan that follows from its exports' links: which may come, which tables
 * they end, and which take their stamps and expiry. Call these for the inputs in order. */
#ifndef EMBC_IMPORT_LINKS_H
#define EMBC_IMPORT_LINKS_H

#include "client/files/import_plan.h"

/* Before the first input. A delta lists only the drops that its parent shows, and that may have had
 * some tables alone. So one of all tables also drops any other that its chain has had. */
embc_status links_complete_drops(struct import_plan *, embc_error *);

/* Fails unless the delta may come now, and sets `repeats`. */
embc_status links_check_delta(struct import_plan *, struct import_input *, embc_error *);
/* Plans for the tables that a delta drops, or has anew, to lose their rows. */
embc_status links_end_tables(struct import_plan *, const struct link *delta, embc_error *);
/* Whether a later delta of the same source ends the rows that this input has for the table. */
bool links_supersede(const struct import_plan *, const struct import_input *, const char *table);

/* Checks a file against its table and the chain, and notes what it brings. */
embc_status links_join_table(struct import_plan *, struct planned_file *, const struct row_source *,
                             struct planned_table *, embc_error *);

/* After the last input. */
embc_status links_settle(struct import_plan *, embc_error *);

#endif
