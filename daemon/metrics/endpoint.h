/* The Prometheus endpoint. libmicrohttpd runs on the loop's thread, where the counters live. */
#ifndef EMBC_ENDPOINT_H
#define EMBC_ENDPOINT_H

#include "daemon/config/config.h"

struct endpoint;

embc_status endpoint_start(uv_loop_t *, struct engine *, const struct listen_address *,
                           struct endpoint **, embc_error *);

/* The loop frees what is left. */
void endpoint_stop(struct endpoint *);

#endif
