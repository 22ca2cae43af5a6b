#include "protocol/base/error.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

void error_set(embc_error *error, embc_status status, const char *format, ...) {
    if (!error)
        return;
    embc_error fresh = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    *error = fresh;
}

struct size_words size_text(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    unsigned unit = 0;
    while (unit < 5 && bytes >> (10 * (unit + 1)))
        unit++;
    uint64_t scale = UINT64_C(1) << (10 * unit);
    uint64_t tenths = bytes / scale * 10 + (bytes % scale * 10 + scale - 1) / scale;
    struct size_words out;
    if (tenths % 10 == 0 || tenths >= 1000)
        snprintf(out.text, sizeof out.text, "%" PRIu32 " %s", (uint32_t)((tenths + 9) / 10),
                 units[unit]);
    else
        snprintf(out.text, sizeof out.text, "%u.%u %s", (unsigned)(tenths / 10),
                 (unsigned)(tenths % 10), units[unit]);
    return out;
}
