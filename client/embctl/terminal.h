/* Text for people. Names come from trainers and files, so they are shown and never obeyed: control
 * characters, and bytes that are not UTF-8, appear as escapes. */
#ifndef EMBCTL_TERMINAL_H
#define EMBCTL_TERMINAL_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

void terminal_init(void);

/* Writes `text`, or with a NULL `out` only measures it. Gives the columns that it takes. */
int put_text(FILE *out, const char *text);

/* A JSON string of `text`, with the escapes that put_text() would write. */
json_t *printable_string(const char *text);

/* A JSON string of the user's name, or else of the number. */
json_t *user_name(uint32_t uid);

/* A bar of `columns`, of which `share` is filled. */
void put_bar(FILE *out, double share, int columns);

/* The terminal's width in columns, or 80 where that is not known. */
int terminal_columns(FILE *out);

/* A number as people read it. */
struct figure {
    char text[40];
};
struct figure count_figure(uint64_t count);   /* 1,234,567 */
struct figure bytes_figure(uint64_t bytes);   /* 1.5 GiB */
struct figure seconds_figure(double seconds); /* 2.5 s, 3m07s, 2d04h */
struct figure percent_figure(double share);   /* 97.5% */

enum style {
    AS_TEXT,
    AS_COUNT,
    AS_NUMBER /* without separators */,
    AS_BYTES,
    AS_SECONDS,
    AS_PERCENT
};

struct field {
    const char *key; /* NULL ends a list of them */
    const char *heading;
    enum style style;
};

/* Prints an array of objects in aligned columns. */
void print_grid(const json_t *rows, const struct field *fields);

#endif
