#include "client/files/json.h"

#include <string.h>

enum { MAX_DEPTH = 32 };

struct parser parser_open(char *text, size_t size) {
    size_t mark = size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    return (struct parser){.start = text, .at = text + mark, .end = text + size};
}

static void fail(struct parser *parser, const char *expected) {
    if (!parser->expected)
        parser->expected = expected;
}

/* The byte at the cursor; 0 at the end, and after a fault. */
static unsigned char here(const struct parser *parser) {
    return parser->expected || parser->at == parser->end ? 0 : (unsigned char)*parser->at;
}

static bool is_among(unsigned char byte, const char *bytes) {
    return byte && strchr(bytes, byte);
}

static unsigned char peek(struct parser *parser) {
    while (is_among(here(parser), " \t\r\n"))
        parser->at++;
    return here(parser);
}

static bool take_here(struct parser *parser, const char *word) {
    size_t length = strlen(word);
    if (!here(parser) || (size_t)(parser->end - parser->at) < length ||
        memcmp(parser->at, word, length) != 0)
        return false;
    parser->at += length;
    return true;
}

static bool take(struct parser *parser, const char *word) {
    return peek(parser) && take_here(parser, word);
}

void parser_enter(struct parser *parser, char bracket) {
    if (!take(parser, (char[]){bracket, '\0'}))
        fail(parser, bracket == '{' ? "an object" : "a list");
    parser->entered = true;
}

bool parser_more(struct parser *parser, char closing_bracket) {
    bool first = parser->entered;
    parser->entered = false;
    if (take(parser, (char[]){closing_bracket, '\0'}))
        return false;
    if (!first && !take(parser, ","))
        fail(parser, "a comma or a closing bracket");
    return !parser->expected;
}

static uint32_t code_unit(struct parser *parser) {
    uint32_t unit = 0;
    for (int i = 0; i < 4; i++, parser->at++) {
        unsigned char digit = here(parser);
        if (!is_among(digit, "0123456789abcdefABCDEF")) {
            fail(parser, "a hex digit");
            break;
        }
        unit = unit * 16 + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    return unit;
}

/* After "\u". The UTF-8 is shorter than its escape, so it never overtakes the cursor. */
static char *decode_character(struct parser *parser, char *out) {
    uint32_t code = code_unit(parser);
    if (code >> 10 == 0xd800 >> 10 && take_here(parser, "\\u")) {
        uint32_t low = code_unit(parser);
        code = low >> 10 == 0xdc00 >> 10 ? 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff)) : 0;
    }
    if (!code || code >> 11 == 0xd800 >> 11)
        fail(parser, "a character other than NUL or half a pair");
    if (parser->expected)
        return out;
    int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)((trailing ? 0xff80u >> trailing : 0) | code >> 6 * trailing);
    while (trailing--)
        *out++ = (char)(0x80 | (code >> 6 * trailing & 0x3f));
    return out;
}

const char *parser_string(struct parser *parser) {
    static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (!take(parser, "\""))
        fail(parser, "a string");
    char *text = parser->at, *out = text;
    while (!parser->expected && !take_here(parser, "\"")) {
        if (here(parser) < ' ')
            fail(parser, "a closing quote");
        else if (take_here(parser, "\\u"))
            out = decode_character(parser, out);
        else if (!take_here(parser, "\\"))
            *out++ = *parser->at++;
        else if (is_among(here(parser), escapes))
            *out++ = meanings[strchr(escapes, *parser->at++) - escapes];
        else
            fail(parser, "an escape");
    }
    if (parser->expected)
        return "";
    *out = '\0';
    return text;
}

const char *parser_key(struct parser *parser) {
    const char *key = parser_string(parser);
    if (!take(parser, ":"))
        fail(parser, "a colon");
    return key;
}

uint64_t parser_count(struct parser *parser) {
    uint64_t count = 0;
    bool good = is_among(peek(parser), "0123456789");
    while (good && is_among(here(parser), "0123456789"))
        good = !__builtin_mul_overflow(count, 10, &count) &&
               !__builtin_add_overflow(count, *parser->at++ - '0', &count);
    if (!good || is_among(here(parser), ".eE"))
        fail(parser, "a whole number from 0 to 2^64 - 1");
    return parser->expected ? 0 : count;
}

bool parser_boolean(struct parser *parser) {
    bool value = take(parser, "true");
    if (!value && !take(parser, "false"))
        fail(parser, "true or false");
    return value;
}

bool parser_sees(struct parser *parser, char bracket) {
    return peek(parser) == (unsigned char)bracket;
}

bool parser_null(struct parser *parser) {
    return take(parser, "null");
}

static void skip(struct parser *parser, int depth) {
    unsigned char first = peek(parser);
    if (depth > MAX_DEPTH) {
        fail(parser, "less nesting");
    } else if (first == '{' || first == '[') {
        for (parser_enter(parser, (char)first); parser_more(parser, first == '{' ? '}' : ']');) {
            if (first == '{')
                parser_key(parser);
            skip(parser, depth + 1);
        }
    } else if (first == '"') {
        parser_string(parser);
    } else if (is_among(first, "-0123456789")) {
        while (is_among(here(parser), "+-.eE0123456789"))
            parser->at++;
        take_here(parser, "Infinity");
    } else if (!parser_null(parser) && !take(parser, "true") && !take(parser, "false") &&
               !take(parser, "NaN") && !take(parser, "Infinity")) { /* Python writes these too */
        fail(parser, "a value");
    }
}

void parser_skip(struct parser *parser) {
    skip(parser, 0);
}

embc_status parser_finish(struct parser *parser, embc_error *error) {
    peek(parser);
    if (parser->at != parser->end)
        fail(parser, "the end");
    if (parser->expected)
        return FAIL(error, EMBC_CORRUPT, "expected %s at byte %td of its JSON", parser->expected,
                    parser->at - parser->start);
    return EMBC_OK;
}

void print_json_string(FILE *out, const char *text) {
    fputc('"', out);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at == 0x7f)
            fprintf(out, "\\u%04x", *at);
        else
            fprintf(out, *at == '"' || *at == '\\' ? "\\%c" : "%c", *at);
    }
    fputc('"', out);
}
