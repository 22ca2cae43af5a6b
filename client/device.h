/* Maps the daemon's device buffers into this process. */
#ifndef EMBC_CLIENT_DEVICE_H
#define EMBC_CLIENT_DEVICE_H

#include "protocol/base/error.h"

struct device_context;

embc_status device_open(const uint8_t uuid[16], struct device_context **, embc_error *);
void device_close(struct device_context *);
int device_ordinal(const struct device_context *);

/* `descriptor` stays the caller's. */
embc_status device_map(struct device_context *, int descriptor, uint64_t bytes, void **address,
                       embc_error *);
void device_unmap(struct device_context *, void *address, uint64_t bytes);

#endif
