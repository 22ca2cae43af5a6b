/* The log line for a request that took longer than log.slow_request. */
#ifndef EMBC_SLOW_LOG_H
#define EMBC_SLOW_LOG_H

#include "daemon/engine/job.h"

/* For a connection's job, as it is answered. */
void log_if_slow(const struct job *);

#endif
