/* Maps the daemon's device buffers into this process. The NVIDIA driver is loaded by the first
 * device_open(), and no CUDA context is made before the first device_map(), so a trainer on another
 * GPU pays nothing for asking. The calling thread's current context is left as it was.
 * Any thread may call. */
#ifndef EMBC_CLIENT_DEVICE_H
#define EMBC_CLIENT_DEVICE_H

#include "protocol/base/error.h"

struct device_context;

/* Fails with EMBC_DEVICE and the cause where this process cannot use that GPU. */
embc_status device_open(const uint8_t uuid[16], struct device_context **, embc_error *);
void device_close(struct device_context *);
int device_ordinal(const struct device_context *);

/* `descriptor` stays the caller's. */
embc_status device_map(struct device_context *, int descriptor, uint64_t bytes, void **address,
                       embc_error *);

/* Waits for this process's work on the GPU, which would fault if it still used the memory. */
void device_unmap(struct device_context *, void *address, uint64_t bytes);

#endif
