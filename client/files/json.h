/* As much JSON as safetensors headers and manifests need, since the library links libc alone.
 *
 *     for (json_enter(&json, '{'); json_more(&json, '}');)
 *         if (strcmp(json_key(&json), "rows") == 0)
 *             rows = json_count(&json);
 *         else
 *             json_skip(&json);
 *     TRY(json_finish(&json, error));
 *
 * The first fault sticks: later calls give "" or 0, and loops end. */
#ifndef EMBC_JSON_H
#define EMBC_JSON_H

#include "protocol/base/error.h"

#include <stddef.h>
#include <stdio.h>

struct json {
    char *start;
    char *at;
    char *end;
    bool entered;         /* no comma is due */
    const char *expected; /* at the first fault */
};

/* Strings are decoded in place, so `text` changes and must outlast them. */
struct json json_open(char *text, size_t size);

void json_enter(struct json *json, char bracket);
bool json_more(struct json *json, char closing_bracket);
const char *json_key(struct json *json);
const char *json_string(struct json *json);
uint64_t json_count(struct json *json);
bool json_boolean(struct json *json);

/* Takes a null if one comes next. */
bool json_null(struct json *json);
void json_skip(struct json *json);

/* EMBC_CORRUPT unless all was well, and nothing follows. */
embc_status json_finish(struct json *json, embc_error *error);

void json_print_string(FILE *out, const char *text);

#endif
