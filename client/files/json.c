#include "client/files/json.h"

#include <string.h>

enum { MAX_DEPTH = 32 };

struct json json_open(char *text, size_t size) {
    size_t mark = size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    return (struct json){.start = text, .at = text + mark, .end = text + size};
}

static void fail(struct json *json, const char *expected) {
    if (!json->expected)
        json->expected = expected;
}

/* The byte at the cursor; 0 at the end, and after a fault. */
static unsigned char here(const struct json *json) {
    return json->expected || json->at == json->end ? 0 : (unsigned char)*json->at;
}

static bool is_among(unsigned char byte, const char *bytes) {
    return byte && strchr(bytes, byte);
}

static unsigned char peek(struct json *json) {
    while (is_among(here(json), " \t\r\n"))
        json->at++;
    return here(json);
}

static bool take_here(struct json *json, const char *word) {
    size_t length = strlen(word);
    if (!here(json) || (size_t)(json->end - json->at) < length ||
        memcmp(json->at, word, length) != 0)
        return false;
    json->at += length;
    return true;
}

static bool take(struct json *json, const char *word) {
    return peek(json) && take_here(json, word);
}

void json_enter(struct json *json, char bracket) {
    if (!take(json, (char[]){bracket, '\0'}))
        fail(json, bracket == '{' ? "an object" : "a list");
    json->entered = true;
}

bool json_more(struct json *json, char closing_bracket) {
    bool first = json->entered;
    json->entered = false;
    if (take(json, (char[]){closing_bracket, '\0'}))
        return false;
    if (!first && !take(json, ","))
        fail(json, "a comma or a closing bracket");
    return !json->expected;
}

static uint32_t code_unit(struct json *json) {
    uint32_t unit = 0;
    for (int i = 0; i < 4; i++, json->at++) {
        unsigned char digit = here(json);
        if (!is_among(digit, "0123456789abcdefABCDEF")) {
            fail(json, "a hex digit");
            break;
        }
        unit = unit * 16 + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    return unit;
}

/* After "\u". The UTF-8 is shorter than its escape, so it never overtakes the cursor. */
static char *decode_character(struct json *json, char *out) {
    uint32_t code = code_unit(json);
    if (code >> 10 == 0xd800 >> 10 && take_here(json, "\\u")) {
        uint32_t low = code_unit(json);
        code = low >> 10 == 0xdc00 >> 10 ? 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff)) : 0;
    }
    if (!code || code >> 11 == 0xd800 >> 11)
        fail(json, "a character other than NUL or half a pair");
    if (json->expected)
        return out;
    int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)((trailing ? 0xff80u >> trailing : 0) | code >> 6 * trailing);
    while (trailing--)
        *out++ = (char)(0x80 | (code >> 6 * trailing & 0x3f));
    return out;
}

const char *json_string(struct json *json) {
    static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (!take(json, "\""))
        fail(json, "a string");
    char *text = json->at, *out = text;
    while (!json->expected && !take_here(json, "\"")) {
        if (here(json) < ' ')
            fail(json, "a closing quote");
        else if (take_here(json, "\\u"))
            out = decode_character(json, out);
        else if (!take_here(json, "\\"))
            *out++ = *json->at++;
        else if (is_among(here(json), escapes))
            *out++ = meanings[strchr(escapes, *json->at++) - escapes];
        else
            fail(json, "an escape");
    }
    if (json->expected)
        return "";
    *out = '\0';
    return text;
}

const char *json_key(struct json *json) {
    const char *key = json_string(json);
    if (!take(json, ":"))
        fail(json, "a colon");
    return key;
}

uint64_t json_count(struct json *json) {
    uint64_t count = 0;
    bool good = is_among(peek(json), "0123456789");
    while (good && is_among(here(json), "0123456789"))
        good = !__builtin_mul_overflow(count, 10, &count) &&
               !__builtin_add_overflow(count, *json->at++ - '0', &count);
    if (!good || is_among(here(json), ".eE"))
        fail(json, "a whole number from 0 to 2^64 - 1");
    return json->expected ? 0 : count;
}

bool json_boolean(struct json *json) {
    bool value = take(json, "true");
    if (!value && !take(json, "false"))
        fail(json, "true or false");
    return value;
}

bool json_null(struct json *json) {
    return take(json, "null");
}

static void skip(struct json *json, int depth) {
    unsigned char first = peek(json);
    if (depth > MAX_DEPTH) {
        fail(json, "less nesting");
    } else if (first == '{' || first == '[') {
        for (json_enter(json, (char)first); json_more(json, first == '{' ? '}' : ']');) {
            if (first == '{')
                json_key(json);
            skip(json, depth + 1);
        }
    } else if (first == '"') {
        json_string(json);
    } else if (is_among(first, "-0123456789")) {
        while (is_among(here(json), "+-.eE0123456789"))
            json->at++;
    } else if (!json_null(json) && !take(json, "true") && !take(json, "false")) {
        fail(json, "a value");
    }
}

void json_skip(struct json *json) {
    skip(json, 0);
}

embc_status json_finish(struct json *json, embc_error *error) {
    peek(json);
    if (json->at != json->end)
        fail(json, "the end");
    if (json->expected)
        return FAIL(error, EMBC_CORRUPT, "expected %s at byte %td of its JSON", json->expected,
                    json->at - json->start);
    return EMBC_OK;
}

void json_print_string(FILE *out, const char *text) {
    fputc('"', out);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at == 0x7f)
            fprintf(out, "\\u%04x", *at);
        else
            fprintf(out, *at == '"' || *at == '\\' ? "\\%c" : "%c", *at);
    }
    fputc('"', out);
}
