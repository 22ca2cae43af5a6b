/* Sizes and durations as people write them. An error states the rule, but not the key. */
#ifndef EMBC_UNITS_H
#define EMBC_UNITS_H

#include "protocol/base/error.h"

/* "4096", "512MiB", "1.5 GB" (powers of 1,000), "8g" (of 1,024), in either case. */
embc_status parse_size(const char *text, uint64_t *bytes, embc_error *);

/* "90" (seconds), "500ms", "10 min", "1h30m". */
embc_status parse_duration(const char *text, uint64_t *milliseconds, embc_error *);

/* "80%": above 0, and 100 at most. */
embc_status parse_percent(const char *text, double *percent, embc_error *);

#endif
