#include "protocol/base/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

static _Atomic enum log_level threshold = LEVEL_INFO;
static atomic_bool to_journal;

void log_configure(enum log_level most_verbose, bool journal) {
    threshold = most_verbose;
    to_journal = journal;
}

static size_t write_prefix(char *line, size_t size, enum log_level level) {
    if (to_journal)
        return (size_t)snprintf(line, size, "<%d>", (int)level);
    time_t now = time(NULL);
    struct tm utc;
    size_t length = strftime(line, size, "%Y-%m-%dT%H:%M:%SZ ", gmtime_r(&now, &utc));
    const char *label = level == LEVEL_ERROR     ? "error: "
                        : level == LEVEL_WARNING ? "warning: "
                                                 : "";
    return length + (size_t)snprintf(line + length, size - length, "%s", label);
}

void log_line(enum log_level level, const char *format, ...) {
    if (level > threshold)
        return;
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    char line[4 * sizeof text + 64];
    size_t length = write_prefix(line, sizeof line, level);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        bool c1_control = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0;
        at += c1_control;
        if (*at < 0x20 || *at == 0x7f || c1_control)
            length += (size_t)snprintf(line + length, 5, "\\x%02x", *at);
        else
            line[length++] = (char)*at;
    }
    line[length++] = '\n';
    fwrite(line, 1, length, stderr);
}
