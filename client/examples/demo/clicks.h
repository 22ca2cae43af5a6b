/* A click log, read once from start to end: a file in Criteo's format, or a generated one.
 * Bad input ends the program with a message that names the line. */
#ifndef CLICKS_H
#define CLICKS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

enum { INTEGER_FIELDS = 13, FIELDS = 39, ID_BITS = 56 };

struct click_log {
    const char *path; /* NULL: generated */
    size_t rows;
    size_t position; /* lines read, or rows generated */
    FILE *file;
    char separator; /* 0 until the first line has been seen */
};

/* Checks the whole file and counts its rows. */
struct click_log click_log_open(const char *path);

/* Gives the next row's keys, and whether it was a click. Call it `rows` times at most. */
bool click_log_next(struct click_log *log, uint64_t keys[FIELDS]);

void click_log_close(struct click_log *log);

#endif
