#include "daemon/config/units.h"

#include "protocol/base/util.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

/* Far above any machine, and far enough below 2^64 that sums of sizes cannot wrap around. */
#define MAX_SIZE_BYTES (UINT64_C(1) << 50)
#define DAY_MS UINT64_C(86400000)
#define MAX_DURATION_MS (3650 * DAY_MS)

/* Exactly digits / scale, so that "1.1 GB" is not off by a byte. */
struct decimal {
    uint64_t digits;
    uint64_t scale;
};

/* Text pasted from a page often has a no-break space before its unit. */
static const char *skip_spaces(const char *at) {
    for (;;) {
        if (*at == ' ' || *at == '\t')
            at++;
        else if (strncmp(at, "\u00a0", 2) == 0)
            at += 2;
        else if (strncmp(at, "\u202f", 3) == 0)
            at += 3;
        else
            return at;
    }
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

/* Each reader moves past what it reads, and the spaces after it. */
static embc_status read_decimal(const char **text, struct decimal *number, embc_error *error) {
    const char *at = skip_spaces(*text);
    if (*at == '-')
        return FAIL(error, EMBC_INVALID, "it cannot be negative");
    if (!is_digit(at[*at == '.']))
        return FAIL(error, EMBC_INVALID, "a number was expected");
    *number = (struct decimal){0, 1};
    for (bool fraction = false;; at++) {
        if (*at == '.' && !fraction && is_digit(at[1])) {
            fraction = true;
        } else if (is_digit(*at)) {
            if (max_u64(number->digits, number->scale) > UINT64_MAX / 100)
                return FAIL(error, EMBC_INVALID, "the number has too many digits");
            number->digits = number->digits * 10 + (uint64_t)(*at - '0');
            number->scale *= fraction ? 10 : 1;
        } else if (*at != '_' || !is_digit(at[1])) {
            break;
        }
    }
    if (*at == ',')
        return FAIL(
            error, EMBC_INVALID,
            "a comma is ambiguous: write fractions with a point, and thousands with no mark");
    *text = skip_spaces(at);
    return EMBC_OK;
}

enum { UNIT_BYTES = 16 };

/* In lower case. One that is too long is cut, and then matches nothing. */
static void read_unit(const char **text, char unit[UNIT_BYTES]) {
    size_t length = 0;
    const char *at = *text;
    for (; isalpha((unsigned char)*at); at++)
        if (length < UNIT_BYTES - 1)
            unit[length++] = (char)tolower((unsigned char)*at);
    unit[length] = '\0';
    *text = skip_spaces(at);
}

/* Rounded up, so that a small amount never turns into the 0 that switches something off. */
static uint64_t times(struct decimal number, uint64_t unit) {
    unsigned __int128 product =
        ((unsigned __int128)number.digits * unit + number.scale - 1) / number.scale;
    return product > INT64_MAX ? INT64_MAX : (uint64_t)product;
}

static bool is_among(const char *word, const char *const words[], size_t count) {
    for (size_t i = 0; i < count; i++)
        if (words[i] && strcmp(word, words[i]) == 0)
            return true;
    return false;
}

static uint64_t size_unit(const char *unit) {
    static const char *const plain[] = {"", "b", "byte", "bytes"};
    static const char *const binary[] = {"", "i", "ib"};
    static const char prefixes[] = "kmgtp";
    if (is_among(unit, plain, COUNT_OF(plain)))
        return 1;
    const char *prefix = strchr(prefixes, unit[0]);
    uint64_t base = is_among(unit + 1, binary, COUNT_OF(binary)) ? 1024
                    : strcmp(unit + 1, "b") == 0                 ? 1000
                                                                 : 0;
    uint64_t bytes = prefix ? base : 0;
    for (; prefix && prefix > prefixes; prefix--)
        bytes *= base;
    return bytes;
}

embc_status parse_size(const char *text, uint64_t *bytes, embc_error *error) {
    struct decimal number;
    char unit[UNIT_BYTES] = "";
    TRY(read_decimal(&text, &number, error));
    read_unit(&text, unit);
    uint64_t unit_bytes = size_unit(unit);
    if (!unit_bytes || *text)
        return FAIL(error, EMBC_INVALID,
                    "a size is a number and a unit: B, KiB, MiB, GiB, TiB, kB, MB, GB or TB");
    if (unit_bytes == 1 && number.digits % number.scale)
        return FAIL(error, EMBC_INVALID, "a fraction needs a unit, such as GiB");
    *bytes = times(number, unit_bytes);
    if (*bytes > MAX_SIZE_BYTES)
        return FAIL(error, EMBC_INVALID, "a size is %s at most", size_text(MAX_SIZE_BYTES).text);
    return EMBC_OK;
}

static uint64_t duration_unit(const char *unit) {
    static const struct {
        uint64_t milliseconds;
        const char *names[5];
    } units[] = {
        {1, {"ms", "msec", "millisecond", "milliseconds"}},
        {1000, {"s", "sec", "secs", "second", "seconds"}},
        {60000, {"m", "min", "mins", "minute", "minutes"}},
        {3600000, {"h", "hr", "hrs", "hour", "hours"}},
        {DAY_MS, {"d", "day", "days"}},
    };
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (is_among(unit, units[i].names, COUNT_OF(units[i].names)))
            return units[i].milliseconds;
    return 0;
}

embc_status parse_duration(const char *text, uint64_t *milliseconds, embc_error *error) {
    *milliseconds = 0;
    bool first = true;
    do {
        struct decimal number;
        char unit[UNIT_BYTES] = "";
        TRY(read_decimal(&text, &number, error));
        read_unit(&text, unit);
        uint64_t unit_ms = first && !unit[0] && !*text ? 1000 : duration_unit(unit);
        if (!unit_ms)
            return FAIL(error, EMBC_INVALID,
                        "a duration is a number and a unit: ms, s, min, h or d");
        *milliseconds += times(number, unit_ms);
        if (*milliseconds > MAX_DURATION_MS)
            return FAIL(error, EMBC_INVALID, "a duration is 3650 days at most");
        first = false;
    } while (*text);
    return EMBC_OK;
}

embc_status parse_percent(const char *text, double *percent, embc_error *error) {
    struct decimal number;
    TRY(read_decimal(&text, &number, error));
    *percent = (double)number.digits / (double)number.scale;
    if (*text != '%' || *skip_spaces(text + 1) || *percent <= 0 || *percent > 100)
        return FAIL(error, EMBC_INVALID, "a share is above 0%% and 100%% at most");
    return EMBC_OK;
}
