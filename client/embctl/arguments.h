/* The command line: which commands and options there are, and what was asked for. */
#ifndef EMBCTL_ARGUMENTS_H
#define EMBCTL_ARGUMENTS_H

#include "protocol/base/error.h"

#include <stddef.h>

enum option_id {
    OPTION_WATCH,
    OPTION_INTERVAL,
    OPTION_COUNT,
    OPTION_STATE,
    OPTION_TEXT,
    OPTION_KEYS,
    OPTION_TTL_STEPS,
    OPTION_MAX_ROWS,
    OPTION_ADMIT_AFTER,
    OPTION_FROM,
    OPTION_REPLACE,
    OPTION_YES,
    OPTION_SNAPSHOT,
    OPTION_TABLE,
    OPTION_AFTER,
    OPTION_AFTER_SNAPSHOT,
    OPTION_SINCE,
    OPTION_WEIGHTS_ONLY,
    OPTION_SHARD_MIB,
    OPTION_DTYPE,
    OPTION_TENSOR,
    OPTION_OPTIMIZER,
    OPTION_EVERY,
    OPTION_EVERY_STEPS,
    OPTION_SHARD,
    OPTION_CHAIN,
    OPTION_ONCE,
    OPTION_METRICS,
    /* The options from here on are common to all commands. */
    OPTION_SOCKET,
    OPTION_MODEL,
    OPTION_TIMEOUT,
    OPTION_JSON,
    OPTION_PROGRESS,
    OPTION_QUIET,
    OPTION_HELP,
    OPTION_VERSION,
    OPTION_END,
};

#define TAKES(option) (UINT64_C(1) << (option))

struct run;

struct command {
    const char *name;
    const char *operands;
    size_t least_operands;
    size_t most_operands;
    uint64_t options; /* those that it takes, as a mask of TAKES() bits */
    embc_status (*perform)(struct run *, embc_error *);
    const char *summary;
    const char *details;
};

struct arguments {
    const struct command *command; /* NULL if none was named */
    const char **operands;
    size_t operand_count;
    const char *given[OPTION_END]; /* the last value; "" for a flag; NULL if it was not given */
    const char **tables;           /* every --table */
    size_t table_count;
    double timeout;
    double interval;
    uint64_t count;
    uint64_t since;
    uint64_t shard_mib;
    double every;
    uint64_t every_steps;
    uint64_t chain;
};

/* `commands` ends with one that has no name. A failure is one of usage. Free the arguments either
 * way. */
embc_status arguments_parse(int argc, char **argv, const struct command *commands,
                            struct arguments *, embc_error *error);
void arguments_free(struct arguments *);

/* Parses an option's value, and leaves `count` alone if the option was not given. */
embc_status parse_count(const struct arguments *, enum option_id, uint64_t least, uint64_t *count,
                        embc_error *error);

/* Parses a key: in decimal, where it may be negative, or in hex after "0x". With --text, it
 * is a string id. */
embc_status parse_key(const struct arguments *, const char *text, uint64_t *key, embc_error *error);

/* Prints the help of one command, or with NULL that of all. */
void print_help(const struct command *commands, const struct command *command);

#endif
