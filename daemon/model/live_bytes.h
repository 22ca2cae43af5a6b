/* What a model's live rows take on disk. Storage needs it to know how much compactions can free. */
#ifndef EMBC_LIVE_BYTES_H
#define EMBC_LIVE_BYTES_H

#include "daemon/model/model.h"

/* Tells the model's store, which must be open. */
void model_report_live_bytes(const struct model *);

/* Any thread. LIVE_BYTES_UNKNOWN if the catalog cannot be decoded. */
uint64_t catalog_live_bytes(const struct catalog *);

#endif
