/* delete, alter and compact: what decides how long rows stay. */
#include "client/embctl/commands.h"
#include "client/files/file.h"
#include "client/files/lists.h"
#include "client/lib/client.h"
#include "protocol/base/util.h"
#include "protocol/validate.h"

#include <inttypes.h>

struct given_keys {
    const struct arguments *arguments;
    uint64_t *keys;
    size_t count;
    size_t line; /* of the file, from 1 */
};

static embc_status add_key(struct given_keys *list, const char *text, embc_error *error) {
    if (!list_grow(&list->keys, list->count, sizeof *list->keys))
        return FAIL_NO_MEMORY(error, "keys");
    return parse_key(list->arguments, text, &list->keys[list->count++], error);
}

/* A string id in another encoding would be another key, and its row would stay. */
static embc_status add_line(struct given_keys *list, char *line, embc_error *error) {
    if (line[utf8_span(line)])
        return FAIL(error, EMBC_INVALID, "it is not UTF-8; save the file as UTF-8 text");
    /* Spaces may be part of a string id. */
    const char *blanks = list->arguments->given[OPTION_TEXT] ? "" : "\t ";
    for (size_t length = strlen(line); length && strchr(blanks, line[length - 1]);)
        line[--length] = '\0';
    line += strncmp(line, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    line += strspn(line, blanks);
    return *line ? add_key(list, line, error) : EMBC_OK;
}

/* Takes what getline() gave, which is several lines where they end in carriage returns alone. */
static embc_status add_lines(struct given_keys *list, char *text, size_t length,
                             embc_error *error) {
    list->line++;
    if (strlen(text) < length)
        return FAIL(error, EMBC_INVALID, "it has a NUL byte; save the file as UTF-8 text");
    while (length && strchr("\r\n", text[length - 1]))
        text[--length] = '\0';
    for (; text; list->line += text != NULL)
        TRY(add_line(list, strsep(&text, "\r"), error));
    return EMBC_OK;
}

static embc_status read_keys(const char *path, struct given_keys *list, embc_error *error) {
    FILE *in = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    if (!in)
        return file_failure("open", error);
    char *line = NULL;
    size_t capacity = 0;
    embc_status status = EMBC_OK;
    for (ssize_t length; !status && (length = getline(&line, &capacity, in)) >= 0;)
        status = add_lines(list, line, (size_t)length, error);
    if (status)
        error_set(error, status, "line %zu: %s", list->line, error->message);
    else if (!feof(in))
        status = file_failure("read", error);
    free(line);
    if (in != stdin)
        fclose(in);
    return status;
}

/* How many of the table's rows and counts have ever been deleted. */
static embc_status count_deletions(struct run *run, const embc_table *table, uint64_t *deletions,
                                   embc_error *error) {
    struct table_info *info;
    size_t count;
    TRY(tables_describe(run->client, table, &info, &count, error));
    *deletions = count ? info->deletions : 0;
    free(info);
    return EMBC_OK;
}

static embc_status delete_keys(struct run *run, struct given_keys *list, embc_error *error) {
    const struct arguments *arguments = &run->arguments;
    const char *name = arguments->operands[0], *path = arguments->given[OPTION_KEYS];
    if (!path && arguments->operand_count == 1)
        return MISUSE(run, error, "delete needs keys, or --keys FILE");
    for (size_t i = 1; i < arguments->operand_count; i++)
        if (add_key(list, arguments->operands[i], error))
            return MISUSE(run, error, "%s", error->message);
    if (path)
        TRY(file_blame(path, read_keys(path, list, error), error));
    embc_table *table;
    TRY(run_connect(run, REACH_MODEL, error));
    TRY(embc_open_table(run->client, name, &table, error));
    TRY(run_confirm(run, error, "delete the rows of %zu keys from table \"%s\" of model \"%s\"",
                    list->count, name, run->model));
    meter_start(&run->meter, "deleting");
    uint64_t before, after;
    TRY(count_deletions(run, table, &before, error));
    TRY(embc_delete(table, list->keys, list->count, error));
    TRY(count_deletions(run, table, &after, error));
    TRY(embc_commit(run->client, NULL, error));
    uint64_t deleted = min_u64(after - before, list->count); /* others may be deleting too */
    run_report(run,
               json_pack("{ss ss sI sI}", "model", run->model, "table", name, "keys",
                         integer(list->count), "deleted", integer(deleted)),
               "Deleted %" PRIu64 " of the %zu keys from table \"%s\"%s. Their bytes stay on disk "
               "until embctl compact.",
               deleted, list->count, name,
               deleted < list->count ? ", which did not have the others" : "");
    return EMBC_OK;
}

embc_status command_delete(struct run *run, embc_error *error) {
    struct given_keys list = {.arguments = &run->arguments};
    embc_status status = delete_keys(run, &list, error);
    free(list.keys);
    return status;
}

embc_status command_alter(struct run *run, embc_error *error) {
    static const struct {
        enum option_id id;
        const char *name;
    } settings[] = {{OPTION_TTL_STEPS, "ttl_steps"},
                    {OPTION_MAX_ROWS, "max_rows"},
                    {OPTION_ADMIT_AFTER, "admit_after"}};
    embc_option options[COUNT_OF(settings)];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        enum option_id id = settings[i].id;
        if (!run->arguments.given[id])
            continue;
        options[count] = (embc_option){.name = settings[i].name, .kind = EMBC_OPTION_COUNT};
        bool lifts = id != OPTION_ADMIT_AFTER && strcasecmp(run->arguments.given[id], "none") == 0;
        if (!lifts && parse_count(&run->arguments, id, id == OPTION_ADMIT_AFTER,
                                  &options[count].count, error))
            return MISUSE(run, error, "%s", error->message);
        count++;
    }
    if (!count)
        return MISUSE(run, error, "alter needs --ttl-steps, --max-rows or --admit-after");
    const char *name = run->arguments.operands[0];
    embc_table *table;
    TRY(run_connect(run, REACH_MODEL, error));
    TRY(embc_open_table(run->client, name, &table, error));
    meter_start(&run->meter, "altering");
    TRY(embc_alter(table, options, count, error));
    TRY(embc_commit(run->client, NULL, error));
    run_report(run, json_pack("{ss ss}", "model", run->model, "table", name),
               "Altered table \"%s\", from its next step on.", name);
    return EMBC_OK;
}

embc_status command_compact(struct run *run, embc_error *error) {
    uint64_t step_count;
    TRY(run_connect(run, REACH_MODEL, error));
    meter_start(&run->meter, "compacting");
    TRY(embc_compact(run->client, &step_count, error));
    embc_snapshot_info *snapshots;
    size_t count;
    TRY(embc_snapshots(run->client, &snapshots, &count, error));
    free(snapshots);
    run_report(run,
               json_pack("{ss sI sI}", "model", run->model, "step_count", integer(step_count),
                         "snapshots", integer(count)),
               "Compacted model \"%s\" at step %" PRIu64 ".%s", run->model, step_count,
               count ? " Its snapshots may hold erased rows until they are dropped." : "");
    return EMBC_OK;
}
