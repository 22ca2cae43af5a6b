/* As much JSON as safetensors headers and manifests need, since the library links libc alone.
 *
 *     for (parser_enter(&parser, '{'); parser_more(&parser, '}');)
 *         if (strcmp(parser_key(&parser), "rows") == 0)
 *             rows = parser_count(&parser);
 *         else
 *             parser_skip(&parser);
 *     TRY(parser_finish(&parser, error));
 *
 * The first syntax error sticks: later calls give "" or 0, and loops end. */
#ifndef EMBC_JSON_H
#define EMBC_JSON_H

#include "protocol/base/error.h"

#include <stddef.h>
#include <stdio.h>

struct parser {
    char *start;
    char *at;
    char *end;
    bool entered;         /* an object or array has just opened, so no comma comes next */
    const char *expected; /* what should have come at the first syntax error */
};

/* Strings are decoded in place, so `text` changes and must outlast them. */
struct parser parser_open(char *text, size_t size);

void parser_enter(struct parser *parser, char bracket);
bool parser_more(struct parser *parser, char closing_bracket);
const char *parser_key(struct parser *parser);
const char *parser_string(struct parser *parser);
uint64_t parser_count(struct parser *parser);
bool parser_boolean(struct parser *parser);

/* Whether an object, or a list, comes next. */
bool parser_sees(struct parser *parser, char bracket);

/* Takes a null if one comes next. */
bool parser_null(struct parser *parser);
void parser_skip(struct parser *parser);

/* EMBC_CORRUPT unless all was well, and nothing follows. */
embc_status parser_finish(struct parser *parser, embc_error *error);

void print_json_string(FILE *out, const char *text);

#endif
