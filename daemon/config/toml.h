/* toml++ behind C: a document as a flat list of dotted keys. */
#ifndef EMBC_TOML_H
#define EMBC_TOML_H

#include "protocol/base/error.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

enum toml_kind { TOML_STRING, TOML_INTEGER, TOML_FLOAT, TOML_BOOLEAN, TOML_SECTION, TOML_OTHER };

/* Its pointers are good during the visit alone. */
struct toml_entry {
    const char *key; /* such as "cache.size" */
    uint32_t line;
    enum toml_kind kind; /* TOML_SECTION is one with nothing in it */
    const char *text;    /* a string or a number; for other kinds, what the value is */
    int64_t integer;     /* or a boolean */
    bool octal;          /* the integer was written as 0o660 */
};

typedef embc_status toml_visit(void *context, const struct toml_entry *, embc_error *);

/* Visits the entries in the order of their lines, and stops at a failure. `name` starts the message
 * about a document that is not TOML. */
embc_status toml_parse(const char *name, const char *text, size_t size, toml_visit *, void *context,
                       embc_error *);

#ifdef __cplusplus
}
#endif
#endif
