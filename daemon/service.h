/* The daemon's life: start, reloads and stop. */
#ifndef EMBC_SERVICE_H
#define EMBC_SERVICE_H

#include "daemon/config/config.h"

/* Serves until SIGTERM or SIGINT, and reads `source` again on SIGHUP. True if it started, and if
 * its last commits worked. */
bool service_run(const struct config_source *source, const struct config *);

#endif
