/* The HTTP endpoint, for Prometheus and for probes. libmicrohttpd runs on the loop's thread, where
 * the counters live. */
#ifndef EMBC_ENDPOINT_H
#define EMBC_ENDPOINT_H

#include "daemon/config/config.h"

struct endpoint;

/* `stuck` is borrowed, and says at any time whether the engine has work that does not get on. */
embc_status endpoint_start(uv_loop_t *, struct engine *, const bool *stuck,
                           const struct listen_address *, struct endpoint **, embc_error *);

/* The loop frees what is left. */
void endpoint_stop(struct endpoint *);

#endif
