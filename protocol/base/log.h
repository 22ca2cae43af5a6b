/* The log: one line a call, on stderr. Any thread may call. Control characters are escaped, so a
 * name from a client cannot forge a line or drive a terminal. */
#ifndef EMBC_LOG_H
#define EMBC_LOG_H

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The numbers are syslog's priorities. */
enum log_level { LEVEL_ERROR = 3, LEVEL_WARNING = 4, LEVEL_INFO = 6, LEVEL_DEBUG = 7 };

/* With `journal`, a line starts with its priority, as journald reads it, and not with the time. */
void log_configure(enum log_level most_verbose, bool journal);

void log_line(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#ifdef __cplusplus
}
#endif
#endif
