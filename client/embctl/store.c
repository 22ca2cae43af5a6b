/* commit, snapshot, fork, restore, drop and verify: work that the daemon does in its store. */
#include "client/embctl/commands.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

embc_status command_commit(struct run *run, embc_error *error) {
    uint64_t step_count;
    TRY(run_connect(run, REACH_MODEL, error));
    meter_start(&run->meter, "committing");
    TRY(embc_commit(run->client, &step_count, error));
    run_report(run, json_pack("{ss sI}", "model", run->model, "step_count", integer(step_count)),
               "Committed model \"%s\" at step %" PRIu64 ".", run->model, step_count);
    return EMBC_OK;
}

static json_t *describe_snapshot(const struct run *run, const char *name, uint64_t step_count) {
    return json_pack("{ss ss sI}", "model", run->model, "snapshot", name, "step_count",
                     integer(step_count));
}

embc_status command_snapshot(struct run *run, embc_error *error) {
    const char *name = run->arguments.operands[0];
    uint64_t step_count;
    TRY(run_connect(run, REACH_MODEL, error));
    meter_start(&run->meter, "committing");
    TRY(embc_snapshot(run->client, name, run->arguments.given[OPTION_REPLACE], &step_count, error));
    run_report(run, describe_snapshot(run, name, step_count),
               "Took snapshot \"%s\" of model \"%s\" at step %" PRIu64 ".", name, run->model,
               step_count);
    return EMBC_OK;
}

embc_status command_fork(struct run *run, embc_error *error) {
    const char *name = run->arguments.operands[0],
               *snapshot = run->arguments.given[OPTION_SNAPSHOT];
    if (!snapshot)
        return MISUSE(run, error, "fork needs --snapshot NAME; see embctl snapshots");
    TRY(run_connect(run, REACH_MODEL, error));
    TRY(embc_fork(run->client, name, snapshot, error));
    run_report(
        run, json_pack("{ss ss ss}", "model", run->model, "snapshot", snapshot, "fork", name),
        "Forked model \"%s\" from snapshot \"%s\" of model \"%s\".", name, snapshot, run->model);
    return EMBC_OK;
}

/* So that nobody is asked about a snapshot that is not there. */
static embc_status find_snapshot(struct run *run, const char *name, uint64_t *step_count,
                                 embc_error *error) {
    embc_snapshot_info *snapshots;
    size_t count, i = 0;
    TRY(run_connect(run, REACH_MODEL, error));
    TRY(embc_snapshots(run->client, &snapshots, &count, error));
    while (i < count && strcmp(snapshots[i].name, name) != 0)
        i++;
    *step_count = i < count ? snapshots[i].step_count : 0;
    free(snapshots);
    if (i == count)
        return FAIL(error, EMBC_NOT_FOUND, "model \"%s\" has no snapshot \"%s\"%s", run->model,
                    name, strchr(name, '/') ? "; for a backup's folder, use --from" : "");
    return EMBC_OK;
}

embc_status command_restore(struct run *run, embc_error *error) {
    const char *name = run->arguments.operands[0], *folder = run->arguments.given[OPTION_FROM];
    if (!name == !folder)
        return MISUSE(run, error, "restore needs either a snapshot or --from FOLDER");
    if (folder)
        return restore_backup(run, folder, error);
    uint64_t step_count;
    TRY(find_snapshot(run, name, &step_count, error));
    TRY(run_confirm(run, error,
                    "take model \"%s\" back to step %" PRIu64 ", and fail its other connections",
                    run->model, step_count));
    meter_start(&run->meter, "restoring");
    TRY(embc_restore(run->client, name, &step_count, error));
    run_report(run, describe_snapshot(run, name, step_count),
               "Restored model \"%s\" to snapshot \"%s\", at step %" PRIu64 ".", run->model, name,
               step_count);
    return EMBC_OK;
}

static embc_status drop_model(struct run *run, const char *name, embc_error *error) {
    if (run->arguments.given[OPTION_MODEL] && strcmp(run->model, name) != 0)
        return MISUSE(run, error, "two models are named: \"%s\" and \"%s\"", run->model, name);
    if (!*name)
        return MISUSE(run, error, "the model's name is empty");
    run->model = name;
    TRY(run_connect(run, REACH_MODEL, error));
    TRY(run_confirm(run, error, "remove model \"%s\", with its tables and snapshots", name));
    meter_start(&run->meter, "dropping");
    return embc_drop_model(run->client, error);
}

static embc_status drop_table(struct run *run, const char *name, embc_error *error) {
    embc_table *table;
    TRY(run_connect(run, REACH_MODEL, error));
    TRY(embc_open_table(run->client, name, &table, error));
    TRY(run_confirm(run, error, "remove table \"%s\" of model \"%s\", with its rows", name,
                    run->model));
    meter_start(&run->meter, "dropping");
    TRY(embc_drop_table(table, error));
    return embc_commit(run->client, NULL, error);
}

static embc_status drop_snapshot(struct run *run, const char *name, embc_error *error) {
    TRY(find_snapshot(run, name, &(uint64_t){0}, error));
    TRY(run_confirm(run, error, "remove snapshot \"%s\" of model \"%s\"", name, run->model));
    meter_start(&run->meter, "dropping");
    return embc_delete_snapshot(run->client, name, error);
}

embc_status command_drop(struct run *run, embc_error *error) {
    const char *kind = run->arguments.operands[0], *name = run->arguments.operands[1];
    if (strcmp(kind, "model") == 0)
        TRY(drop_model(run, name, error));
    else if (strcmp(kind, "table") == 0)
        TRY(drop_table(run, name, error));
    else if (strcmp(kind, "snapshot") == 0)
        TRY(drop_snapshot(run, name, error));
    else
        return MISUSE(run, error, "drop takes model, table or snapshot, not \"%s\"", kind);
    run_report(run, json_pack("{ss ss ss}", "model", run->model, "dropped", kind, "name", name),
               "Dropped %s \"%s\".", kind, name);
    return EMBC_OK;
}

embc_status command_verify(struct run *run, embc_error *error) {
    if (run->arguments.operand_count)
        return verify_files(run, run->arguments.operands[0], error);
    if (run->arguments.given[OPTION_TENSOR])
        return MISUSE(run, error, "--tensor goes with a PATH");
    uint64_t bytes;
    TRY(run_connect(run, REACH_MODEL, error));
    meter_start(&run->meter, "verifying");
    TRY(embc_verify(run->client, &bytes, error));
    run_report(run, json_pack("{ss sI}", "model", run->model, "bytes", integer(bytes)),
               "Model \"%s\" is sound: %s checked.", run->model, bytes_figure(bytes).text);
    return EMBC_OK;
}
