/* Where the server hands requests in. */
#ifndef EMBC_DISPATCH_H
#define EMBC_DISPATCH_H

#include "daemon/engine/engine.h"

/* Takes over a decoded request and its arrays, and queues it for its handler. It is validated
 * before that runs. */
void request_dispatch(struct connection *, struct request *);

#endif
