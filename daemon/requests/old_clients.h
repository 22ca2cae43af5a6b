/* What a client of protocol 1 is spared, since it would silently get it wrong. */
#ifndef EMBC_OLD_CLIENTS_H
#define EMBC_OLD_CLIENTS_H

#include "daemon/engine/state.h"

/* Whether the job's client knows the table's optimizer. If not, lists leave the table out. */
bool client_can_describe(const struct job *, const struct table_info *);

/* Gives the table as the job's client can decode it. */
struct table_info described_for_client(const struct job *, const struct table_info *);

/* Fails unless the job's client can make a true copy of the table. */
embc_status check_client_can_copy(struct job *, const struct table_info *);

#endif
