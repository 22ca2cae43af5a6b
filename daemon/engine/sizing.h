/* From options to a back end and to sizes. */
#ifndef EMBC_SIZING_H
#define EMBC_SIZING_H

#include "daemon/engine/engine.h"
#include "kernels/backend.h"
#include "storage/storage.h"

/* With `announce`, it logs what "auto" chose and why. */
embc_status choose_backend(const struct engine_options *, const struct backend_options *,
                           bool announce, struct backend **, embc_error *);

/* Fails if the tiers cannot fit into the device, or into the RAM that the daemon may have. */
embc_status cache_bytes_for(const struct engine_options *, const struct backend *, uint64_t *bytes,
                            embc_error *);
void warn_of_tight_memory(const struct engine_options *, const struct backend *);
uint32_t transfer_bytes_for(uint64_t cache_bytes);
struct storage_options storage_options_for(const struct engine_options *, uint64_t cache_bytes);

#endif
