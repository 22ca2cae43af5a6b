/* The engine's counters in Prometheus's text format. docs/operations.md lists them. */
#ifndef EMBC_EXPOSITION_H
#define EMBC_EXPOSITION_H

#include "daemon/engine/report.h"

/* Release the text with free(). NULL when out of memory. */
char *exposition_render(struct engine *, size_t *size);

#endif
