/* Named options: the one way in which calls, messages and the catalog gain fields.
 *
 * A set of rules ties each name to a field of a struct. A field that is all zeros has its default,
 * and is left out of lists, so whoever uses nothing new sends and stores the bytes of the first
 * release. A name that is not known is refused, never ignored. */
#ifndef EMBC_OPTIONS_H
#define EMBC_OPTIONS_H

#include "protocol/base/table_spec.h"
#include "protocol/cursor.h"

#include <stddef.h>

enum option_field {
    FIELD_COUNT,    /* uint64_t */
    FIELD_POSITIVE, /* uint64_t, from 1; the default is 1, which the field has as 0 */
    FIELD_FLAG,     /* bool, given as a count of 0 or 1 */
    FIELD_REAL,     /* double */
    FIELD_NAME,     /* char[EMBC_MAX_NAME + 1], with the rules for a snapshot's name */
    /* These two point to the caller's memory, so they are for the library's own calls alone. */
    FIELD_TEXT,    /* const char * */
    FIELD_POINTER, /* void * */
};

struct option_rule {
    const char *name;
    enum option_field field;
    size_t offset;
};

/* The rule for a member of a struct, whose name the option has. */
#define OPTION_RULE(type, member, field)                                                           \
    { #member, field, offsetof(type, member) }

enum { MOST_OPTIONS = 16 }; /* in one set */

struct option_set {
    const char *what; /* "a table", for messages */
    struct option_rule rules[MOST_OPTIONS + 1];
};

extern const struct option_set table_options;      /* of struct table_spec */
extern const struct option_set step_options;       /* of struct hyperparameters */
extern const struct option_set connection_options; /* of struct hello_request */
extern const struct option_set table_state;        /* of struct table_info, from `waiting` on */
extern const struct option_set retention_options;  /* of struct retention */

/* Sets the fields that the options name, and leaves the others. A name may come once. */
embc_status options_apply(const struct option_set *, const embc_option *options, size_t count,
                          void *fields, embc_error *);

/* Lists the fields that are not at their defaults, and returns how many those are. */
size_t options_list(const struct option_set *, const void *fields, embc_option list[MOST_OPTIONS]);
/* The same with all fields. */
size_t options_list_all(const struct option_set *, const void *fields,
                        embc_option list[MOST_OPTIONS]);
bool options_are_default(const struct option_set *, const void *fields);

/* Writes the list of options_list(), or reads and applies one: `[option]` in docs/protocol.md. */
void options_fields(struct cursor *, const struct option_set *, void *fields);

#endif
