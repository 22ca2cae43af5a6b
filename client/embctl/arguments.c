#include "client/embctl/arguments.h"

#include "client/embcache.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OPERAND = 1, FIRST_LONG_OPTION = 256 }; /* what getopt_long() returns */

static const struct {
    const char *name;
    char letter;
    const char *value; /* NULL for a flag */
    const char *help;
} options[OPTION_END] = {
    [OPTION_WATCH] = {"watch", 'w', NULL, "show it again and again, with rates"},
    [OPTION_INTERVAL] = {"interval", 0, "SECONDS", "between two looks (default 1)"},
    [OPTION_COUNT] = {"count", 0, "N", "stop watching after N looks"},
    [OPTION_STATE] = {"state", 0, NULL, "show the optimizer's state too"},
    [OPTION_TEXT] = {"text", 0, NULL, "each key is a string id, as key_of() takes it"},
    [OPTION_KEYS] = {"keys", 0, "FILE", "these keys, one on each line; - is standard input"},
    [OPTION_TTL_STEPS] = {"ttl-steps", 0, "N", "expire rows that N steps did not change, or none"},
    [OPTION_MAX_ROWS] = {"max-rows", 0, "N", "expire the oldest rows beyond N, or none"},
    [OPTION_ADMIT_AFTER] = {"admit-after", 0, "N", "give a key a row from its Nth step"},
    [OPTION_FROM] = {"from", 0, "FOLDER", "restore this backup"},
    [OPTION_REPLACE] = {"replace", 0, NULL, "replace what exists"},
    [OPTION_YES] = {"yes", 'y', NULL, "do not ask; needed where there is no terminal"},
    [OPTION_SNAPSHOT] = {"snapshot", 0, "NAME", "this snapshot, and not the model as it is now"},
    [OPTION_TABLE] = {"table", 't', "NAME", "this table alone"},
    [OPTION_AFTER] = {"after", 0, "EXPORT", "a delta: only what changed since that export"},
    [OPTION_AFTER_SNAPSHOT] = {"after-snapshot", 0, "NAME", "a delta since that snapshot"},
    [OPTION_SINCE] = {"since", 0, "STEP", "only rows stamped at or after this step of their table"},
    [OPTION_WEIGHTS_ONLY] = {"weights-only", 0, NULL, "without optimizer state and step counts"},
    [OPTION_SHARD_MIB] = {"shard-mib", 0, "N", "the most MiB of rows in a file (default 1024)"},
    [OPTION_DTYPE] = {"dtype", 0, "NAME", "of the weights: fp32, bf16, fp16, int8 or int4"},
    [OPTION_TENSOR] = {"tensor", 0, "NAME", "the weights; with *, all tensors that match"},
    [OPTION_OPTIMIZER] = {"optimizer", 0, "NAME", "declare a missing table, with this optimizer"},
    [OPTION_EVERY] = {"every", 0, "TIME", "between two rounds, such as 500ms, 10s or 5m"},
    [OPTION_EVERY_STEPS] = {"every-steps", 0, "N", "at the step counts that are multiples of N"},
    [OPTION_SHARD] = {"shard", 0, "I/N", "the model is shard I, from 0, of a job's N"},
    [OPTION_CHAIN] = {"chain", 0, "N", "begin a new chain after N deltas"},
    [OPTION_ONCE] = {"once", 0, NULL, "end as soon as it is up to date"},
    [OPTION_METRICS] = {"metrics", 0, "FILE", "keep its lag in this file, for Prometheus"},
    [OPTION_SOCKET] = {"socket", 's', "PATH",
                       "the daemon's; else $EMBCACHE_SOCKET, or the default"},
    [OPTION_MODEL] = {"model", 'm', "NAME", "the model (default \"default\")"},
    [OPTION_TIMEOUT] = {"timeout", 0, "SECONDS", "give up on a silent daemon (default 60)"},
    [OPTION_JSON] = {"json", 'j', NULL, "print JSON"},
    [OPTION_PROGRESS] = {"progress", 0, NULL, "show progress even where there is no terminal"},
    [OPTION_QUIET] = {"quiet", 'q', NULL, "show no progress, and no report of what was done"},
    [OPTION_HELP] = {"help", 'h', NULL, "describe embctl, or one command"},
    [OPTION_VERSION] = {"version", 'V', NULL, "print the release"},
};

embc_status parse_count(const struct arguments *arguments, enum option_id id, uint64_t least,
                        uint64_t *count, embc_error *error) {
    const char *text = arguments->given[id];
    if (!text)
        return EMBC_OK;
    char *end;
    errno = 0;
    *count = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end || errno || *count < least)
        return FAIL(error, EMBC_INVALID, "--%s takes a whole number from %" PRIu64 ", not \"%s\"",
                    options[id].name, least, text);
    return EMBC_OK;
}

static embc_status parse_seconds(const struct arguments *arguments, enum option_id id,
                                 double *seconds, embc_error *error) {
    const char *text = arguments->given[id];
    if (!text)
        return EMBC_OK;
    char *end;
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"", 1}, {"s", 1}, {"ms", 1e-3}, {"m", 60}, {"min", 60}, {"h", 3600}};
    double number = strtod(text, &end);
    for (size_t i = 0; number > 0 && i < sizeof units / sizeof *units; i++) {
        *seconds = number * units[i].seconds;
        if (strcmp(end, units[i].name) == 0)
            return EMBC_OK;
    }
    return FAIL(error, EMBC_INVALID,
                "--%s takes a number of seconds above 0, or a time in ms, s, m or h, not \"%s\"",
                options[id].name, text);
}

embc_status parse_key(const struct arguments *arguments, const char *text, uint64_t *key,
                      embc_error *error) {
    if (arguments->given[OPTION_TEXT]) {
        *key = embc_key_of(text, strlen(text));
        return EMBC_OK;
    }
    bool negative = text[0] == '-';
    int base = strncasecmp(text, "0x", 2) == 0 ? 16 : 10;
    char *end;
    errno = 0;
    *key = negative ? (uint64_t)strtoll(text, &end, 10) : strtoull(text, &end, base);
    if (!isdigit((unsigned char)text[negative]) || *end || errno)
        return FAIL(error, EMBC_INVALID,
                    "a key is a 64-bit integer, in decimal or in hex after 0x, not \"%s\"", text);
    return EMBC_OK;
}

static void take_option(struct arguments *arguments, int code) {
    for (enum option_id id = 0; id < OPTION_END; id++) {
        if (code != FIRST_LONG_OPTION + (int)id && code != options[id].letter)
            continue;
        arguments->given[id] = options[id].value ? optarg : "";
        if (id == OPTION_TABLE)
            arguments->tables[arguments->table_count++] = optarg;
    }
}

/* Each digit is an option with an optional value, so that a negative key comes through whole. */
static embc_status split(int argc, char **argv, struct arguments *arguments, embc_error *error) {
    struct option table[OPTION_END + 1] = {0};
    char letters[40 + 2 * OPTION_END] = "-:0::1::2::3::4::5::6::7::8::9::";
    for (enum option_id id = 0; id < OPTION_END; id++) {
        table[id] = (struct option){options[id].name, options[id].value != NULL, NULL,
                                    FIRST_LONG_OPTION + (int)id};
        if (options[id].letter)
            sprintf(strchr(letters, '\0'), options[id].value ? "%c:" : "%c", options[id].letter);
    }
    for (int at = optind, code; (code = getopt_long(argc, argv, letters, table, NULL)) != -1;
         at = optind) {
        if (code == ':')
            return FAIL(error, EMBC_INVALID, "%s needs a value", argv[at]);
        if (code == '?')
            return FAIL(error, EMBC_INVALID, "there is no option %s", argv[at]);
        if (code == OPERAND || (code >= '0' && code <= '9'))
            arguments->operands[arguments->operand_count++] = argv[at];
        else
            take_option(arguments, code);
    }
    while (optind < argc)
        arguments->operands[arguments->operand_count++] = argv[optind++];
    return EMBC_OK;
}

static const char *shift(struct arguments *arguments) {
    const char *first = arguments->operands[0];
    if (first)
        memmove(arguments->operands, arguments->operands + 1,
                arguments->operand_count-- * sizeof *arguments->operands);
    return first;
}

static embc_status check_use(const struct arguments *arguments, embc_error *error) {
    const struct command *command = arguments->command;
    for (enum option_id id = 0; id < OPTION_SOCKET; id++)
        if (arguments->given[id] && !(command->options & TAKES(id)))
            return FAIL(error, EMBC_INVALID, "%s does not take --%s", command->name,
                        options[id].name);
    if (arguments->operand_count < command->least_operands)
        return FAIL(error, EMBC_INVALID, "%s needs %s", command->name, command->operands);
    if (arguments->operand_count > command->most_operands)
        return FAIL(error, EMBC_INVALID, "%s has no use for \"%s\"", command->name,
                    arguments->operands[command->most_operands]);
    if (arguments->given[OPTION_MODEL] && !*arguments->given[OPTION_MODEL])
        return FAIL(error, EMBC_INVALID, "--model needs a name");
    return EMBC_OK;
}

embc_status arguments_parse(int argc, char **argv, const struct command *commands,
                            struct arguments *arguments, embc_error *error) {
    *arguments = (struct arguments){.operands = calloc((size_t)argc + 1, sizeof(char *)),
                                    .tables = calloc((size_t)argc + 1, sizeof(char *)),
                                    .timeout = 60,
                                    .interval = 1,
                                    .count = UINT64_MAX};
    if (!arguments->operands || !arguments->tables)
        return FAIL_NO_MEMORY(error, "the arguments");
    TRY(split(argc, argv, arguments, error));
    const char *name = shift(arguments);
    if (name && strcmp(name, "help") == 0) {
        arguments->given[OPTION_HELP] = "";
        name = shift(arguments);
    }
    for (const struct command *command = commands; name && command->name; command++)
        if (strcmp(command->name, name) == 0)
            arguments->command = command;
    if (name && !arguments->command)
        return FAIL(error, EMBC_INVALID, "there is no command \"%s\"", name);
    if (arguments->given[OPTION_HELP] || arguments->given[OPTION_VERSION])
        return EMBC_OK;
    if (!arguments->command)
        return FAIL(error, EMBC_INVALID, "a command is needed");
    TRY(check_use(arguments, error));
    TRY(parse_seconds(arguments, OPTION_TIMEOUT, &arguments->timeout, error));
    TRY(parse_seconds(arguments, OPTION_INTERVAL, &arguments->interval, error));
    TRY(parse_seconds(arguments, OPTION_EVERY, &arguments->every, error));
    TRY(parse_count(arguments, OPTION_EVERY_STEPS, 1, &arguments->every_steps, error));
    TRY(parse_count(arguments, OPTION_CHAIN, 0, &arguments->chain, error));
    TRY(parse_count(arguments, OPTION_COUNT, 1, &arguments->count, error));
    TRY(parse_count(arguments, OPTION_SINCE, 0, &arguments->since, error));
    return parse_count(arguments, OPTION_SHARD_MIB, 1, &arguments->shard_mib, error);
}

void arguments_free(struct arguments *arguments) {
    free(arguments->operands);
    free(arguments->tables);
}

static void print_entry(const char *lead, const char *name, const char *rest, const char *help) {
    int width = printf("  %s%s %s", lead, name, rest ? rest : "");
    printf("%*s%s\n", width < 36 ? 36 - width : 1, "", help);
}

static void print_options(const char *heading, uint64_t which) {
    if (which)
        printf("\n%s:\n", heading);
    for (enum option_id id = 0; id < OPTION_END; id++) {
        char lead[] = {'-', options[id].letter, ',', ' ', '-', '-', '\0'};
        if (which & TAKES(id))
            print_entry(options[id].letter ? lead : "    --", options[id].name, options[id].value,
                        options[id].help);
    }
}

void print_help(const struct command *commands, const struct command *command) {
    if (command) {
        printf("Usage: embctl %s [OPTION]... %s\n\n%s\n", command->name, command->operands,
               command->details);
        print_options("Options", command->options);
    } else {
        puts("Usage: embctl COMMAND [OPTION]... [ARGUMENT]...\n"
             "Inspects and manages the models of an embcached daemon.\n\nCommands:");
        for (; commands->name; commands++)
            print_entry("", commands->name, commands->operands, commands->summary);
    }
    print_options("Options of every command", ~(TAKES(OPTION_SOCKET) - 1));
    if (!command)
        puts("\nExit status: 0 done, 1 failed, 2 wrong usage, 3 the daemon is absent or silent.\n"
             "For more, see embctl COMMAND --help, and man embctl.");
}
