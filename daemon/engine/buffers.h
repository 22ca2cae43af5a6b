/* A connection's shared buffers, and the arrays that requests name in them. */
#ifndef EMBC_BUFFERS_H
#define EMBC_BUFFERS_H

#include "daemon/engine/connection.h"
#include "kernels/backend.h"

/* The descriptor is the caller's to close. */
embc_status buffers_create(struct connection *, enum buffer_kind, uint64_t bytes,
                           struct reply *reply, int *descriptor, embc_error *);
embc_status buffers_destroy(struct connection *, uint64_t id, embc_error *);
void buffers_destroy_all(struct connection *);

/* What they take of server.request_memory. */
uint64_t buffers_charged_bytes(const struct connection *);

/* Checks that `bytes` from `extent` on lie in one of the connection's buffers. An array that is
 * absent or empty gives no buffer, or NULL. `name` is for the message. */
embc_status buffers_span(const struct connection *, struct extent, uint64_t bytes, const char *name,
                         struct span *, embc_error *);
/* Likewise, in a host buffer. `array` is the address of a pointer. */
embc_status buffers_array(const struct connection *, struct extent, uint64_t bytes,
                          const char *name, void *array, embc_error *);

#endif
