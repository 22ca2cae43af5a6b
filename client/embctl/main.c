/* embctl: its commands, and how it ends. */
#include "client/embctl/commands.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum { EXIT_USAGE = 2, EXIT_NO_DAEMON = 3 };

static const struct command commands[] = {
    {"status", "", 0, 0, TAKES(OPTION_WATCH) | TAKES(OPTION_INTERVAL) | TAKES(OPTION_COUNT),
     command_status, "show the daemon's counters, or a model's",
     "Shows the daemon's counters since it started, or with --model those of a model."},
    {"advise", "", 0, 0, 0, command_advise, "draw the hit rate at other cache sizes",
     "Draws the hit rate that recent lookups would get at other values of cache.size."},
    {"models", "", 0, 0, 0, command_models, "list the models",
     "Lists the models that you may open."},
    {"usage", "", 0, 0, 0, command_usage, "show who has the cache and the disk",
     "Shows each model's bytes in the cache and on disk, and its hit rate since the daemon "
     "started.\n"
     "With --model, it shows the cache bytes and the hit rate of each of that model's tables."},
    {"clients", "", 0, 0, 0, command_clients, "list the connections",
     "Lists your other connections, or with --model those to one model. Root and the daemon's\n"
     "user see everyone's."},
    {"disconnect", "CLIENT", 1, 1, TAKES(OPTION_YES), command_disconnect, "end a connection",
     "Ends a connection that embctl clients lists, and frees what it holds. Its process gets an\n"
     "error from its next call. The steps that it has made stay."},
    {"tables", "", 0, 0, TAKES(OPTION_SNAPSHOT), command_tables, "list a model's tables",
     "Lists the model's tables. With --json, it gives all that each was declared with."},
    {"get", "TABLE KEY...", 2, SIZE_MAX,
     TAKES(OPTION_STATE) | TAKES(OPTION_TEXT) | TAKES(OPTION_SNAPSHOT), command_get, "print rows",
     "Prints rows. A key is in decimal, where it may be negative, or in hex after 0x.\n"
     "A row that does not exist shows its initial value."},
    {"delete", "TABLE [KEY]...", 1, SIZE_MAX,
     TAKES(OPTION_KEYS) | TAKES(OPTION_TEXT) | TAKES(OPTION_YES), command_delete, "remove rows",
     "Removes the rows of these keys, and commits. A key that has no row is no error.\n"
     "Their bytes stay on disk until embctl compact."},
    {"alter", "TABLE", 1, 1,
     TAKES(OPTION_TTL_STEPS) | TAKES(OPTION_MAX_ROWS) | TAKES(OPTION_ADMIT_AFTER), command_alter,
     "change which rows a table keeps",
     "Changes a table's settings from its next step on, and commits. Those not named stay, and\n"
     "no row that has expired comes back."},
    {"compact", "", 0, 0, 0, command_compact, "erase removed rows from the disk",
     "Commits, and rewrites the model's files without deleted, expired and dropped rows.\n"
     "Snapshots, forks and open scans keep the rows that they have. Training goes on."},
    {"commit", "", 0, 0, 0, command_commit, "make all steps so far durable",
     "Makes all steps so far durable. Training goes on."},
    {"snapshots", "", 0, 0, 0, command_snapshots, "list a model's snapshots",
     "Lists the model's snapshots, oldest first. Files that they share count in full for each."},
    {"snapshot", "NAME", 1, 1, TAKES(OPTION_REPLACE), command_snapshot, "take a snapshot",
     "Makes a commit with a name, which is kept until it is dropped. Training goes on."},
    {"fork", "NAME", 1, 1, TAKES(OPTION_SNAPSHOT), command_fork, "make a new model from a snapshot",
     "Makes a model of this name from --snapshot. It shares the snapshot's files and copies no\n"
     "row. From then on, neither model affects the other."},
    {"restore", "SNAPSHOT | --from FOLDER", 0, 1,
     TAKES(OPTION_FROM) | TAKES(OPTION_REPLACE) | TAKES(OPTION_YES), command_restore,
     "go back to a snapshot or a backup",
     "Takes the model back to one of its snapshots, and fails its other connections.\n"
     "With --from, it makes the model from a backup. If the model is in use, that needs\n"
     "--replace, which also removes its snapshots."},
    {"drop", "model|table|snapshot NAME", 2, 2, TAKES(OPTION_YES), command_drop,
     "remove one for good",
     "Removes a model with its snapshots, a table with its rows, or a snapshot."},
    {"verify", "[PATH]", 0, 1, TAKES(OPTION_TENSOR), command_verify, "check every checksum",
     "Checks every checksum of the model's newest commit and of its snapshots.\n"
     "With a path, it checks that backup, export or checkpoint instead, and needs no daemon."},
    {"backup", "SNAPSHOT FOLDER", 2, 2, TAKES(OPTION_SHARD_MIB), command_backup,
     "copy a snapshot out of the store",
     "Copies a snapshot into a new or empty folder, for restore --from. Training goes on."},
    {"export", "FOLDER", 1, 1,
     TAKES(OPTION_SNAPSHOT) | TAKES(OPTION_TABLE) | TAKES(OPTION_AFTER) |
         TAKES(OPTION_AFTER_SNAPSHOT) | TAKES(OPTION_SINCE) | TAKES(OPTION_WEIGHTS_ONLY) |
         TAKES(OPTION_DTYPE) | TAKES(OPTION_SHARD_MIB),
     command_export, "write rows as safetensors files",
     "Writes one consistent view of the model as safetensors files, into a new or empty folder.\n"
     "Training goes on. --table may be given several times. With --after or --after-snapshot it\n"
     "is a delta, which has all that changed since then."},
    {"import", "PATH...", 1, SIZE_MAX,
     TAKES(OPTION_REPLACE) | TAKES(OPTION_TABLE) | TAKES(OPTION_WEIGHTS_ONLY) |
         TAKES(OPTION_TENSOR) | TAKES(OPTION_OPTIMIZER),
     command_import, "read rows from an export or a checkpoint",
     "Writes the rows of an export's folder, a safetensors file or a Hugging Face folder over\n"
     "the model's, and commits. A plain [N, dim] weight goes into --table as keys 0 to N - 1.\n"
     "All paths come in at once, so a bad file changes nothing. With --replace, the rows that\n"
     "they lack are removed."},
    {"publish", "FOLDER", 1, 1,
     TAKES(OPTION_EVERY) | TAKES(OPTION_EVERY_STEPS) | TAKES(OPTION_SHARD) | TAKES(OPTION_CHAIN) |
         TAKES(OPTION_WEIGHTS_ONLY) | TAKES(OPTION_DTYPE) | TAKES(OPTION_SHARD_MIB) |
         TAKES(OPTION_ONCE) | TAKES(OPTION_METRICS),
     command_publish, "keep writing a model's changes for followers",
     "Writes a full export into the folder, and then a delta every 10 seconds if the model has\n"
     "changed. It begins a new chain after a restore or when the old one is long, and keeps two.\n"
     "The shards of a job share one folder, and each needs --shard and --every-steps."},
    {"follow", "FOLDER", 1, 1,
     TAKES(OPTION_EVERY) | TAKES(OPTION_REPLACE) | TAKES(OPTION_ONCE) | TAKES(OPTION_METRICS),
     command_follow, "keep a model at what was last published",
     "Keeps the model at the newest step that has been published in the folder, at which it looks\n"
     "ten times a second. Each lookup sees one such step. A model that has rows of its own needs\n"
     "--replace, since they are removed."},
    {0},
};

/* jansson does not say which of its many allocations failed. */
static void *allocate_or_exit(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) {
        fputs("embctl: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return memory;
}

static embc_status perform(struct run *run, int argc, char **argv, embc_error *error) {
    struct arguments *arguments = &run->arguments;
    embc_status status = arguments_parse(argc, argv, commands, arguments, error);
    const char *const *given = arguments->given;
    run->json = given[OPTION_JSON];
    run->model = given[OPTION_MODEL] ? given[OPTION_MODEL] : "default";
    run->meter.enabled = !given[OPTION_QUIET] && (given[OPTION_PROGRESS] || isatty(STDERR_FILENO));
    run->misused = status == EMBC_INVALID;
    if (status)
        return status;
    if (given[OPTION_HELP])
        print_help(commands, arguments->command);
    else if (given[OPTION_VERSION])
        printf("embctl %s\n", embc_version());
    else
        TRY(arguments->command->perform(run, error));
    if (fflush(stdout) || ferror(stdout))
        return FAIL(error, EMBC_IO, "cannot write the output: %m");
    return EMBC_OK;
}

static int report_failure(const struct run *run, embc_status status, const embc_error *error) {
    const struct command *command = run->arguments.command;
    if (run->json)
        print_json(json_pack("{s{ssso}}", "error", "code",
                             run->misused ? "usage" : embc_status_name(status), "message",
                             printable_string(error->message)),
                   1);
    fflush(stdout);
    fputs("embctl: ", stderr);
    put_text(stderr, error->message);
    fputc('\n', stderr);
    if (run->misused) {
        fprintf(stderr, "See embctl %s%s--help.\n", command ? command->name : "",
                command ? " " : "");
        return EXIT_USAGE;
    }
    return status == EMBC_DISCONNECTED || status == EMBC_TIMEOUT ? EXIT_NO_DAEMON : EXIT_FAILURE;
}

int main(int argc, char **argv) {
    setvbuf(stderr, NULL, _IOLBF, 0);
    json_set_alloc_funcs(allocate_or_exit, free);
    terminal_init();
    catch_signals();
    struct run run = {0};
    embc_error error = {0};
    embc_status status = perform(&run, argc, argv, &error);
    meter_stop(&run.meter);
    int exit_status = status ? report_failure(&run, status, &error) : EXIT_SUCCESS;
    embc_close(run.client);
    arguments_free(&run.arguments);
    if (caught_signal()) /* so that a shell's loop stops too */
        raise(caught_signal());
    return exit_status;
}
