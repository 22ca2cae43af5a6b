/* export, import, and backups, which are whole exports of a snapshot. */
#include "client/embctl/commands.h"
#include "client/files/manifest.h"
#include "protocol/base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static json_t *name_array(const char *const *names, size_t count) {
    json_t *array = json_array();
    for (size_t i = 0; i < count; i++) {
        json_t *name = json_string(names[i]); /* NULL unless it is UTF-8 */
        json_array_append_new(array, name ? name : printable_string(names[i]));
    }
    return array;
}

static void print_names(const char *heading, const char *const *names, size_t count) {
    enum { MOST_SHOWN = 16 };
    for (size_t i = 0; i < min_u64(count, MOST_SHOWN); i++) {
        printf("%-10s", i ? "" : heading);
        put_text(stdout, names[i]);
        putchar('\n');
    }
    if (count > MOST_SHOWN)
        printf("%-10sand %s more, which --json lists\n", "", count_figure(count - MOST_SHOWN).text);
}

/* `tensors` may be NULL. */
static void report(struct run *run, const embc_transfer *moved, const embc_tensor_report *tensors,
                   const char *verb, const char *preposition, const char *path) {
    json_t *value =
        json_pack("{so sI sI sI sI sb ss?}", "path", printable_string(path), "tables",
                  integer(moved->tables), "rows", integer(moved->rows), "bytes",
                  integer(moved->bytes), "step_count", integer(moved->step_count), "whole",
                  moved->whole, "snapshot", moved->snapshot[0] ? moved->snapshot : NULL);
    if (tensors) {
        json_object_set_new(value, "used", name_array(tensors->used, tensors->used_count));
        json_object_set_new(value, "left_out",
                            name_array(tensors->left_out, tensors->left_out_count));
    }
    char step[40] = "";
    if (moved->step_count)
        snprintf(step, sizeof step, ", at step %" PRIu64, moved->step_count);
    run_report(run, value, "%s %s row%s of %" PRIu64 " table%s (%s%s) %s %s.", verb,
               count_figure(moved->rows).text, moved->rows == 1 ? "" : "s", moved->tables,
               moved->tables == 1 ? "" : "s", bytes_figure(moved->bytes).text, step, preposition,
               path);
    if (tensors && !run->json && !run->arguments.given[OPTION_QUIET]) {
        print_names("Used:", tensors->used, tensors->used_count);
        print_names("Left out:", tensors->left_out, tensors->left_out_count);
    }
}

embc_status export_as_asked(struct run *run, const char *folder, const char *snapshot,
                            const char *after, bool or_all, embc_transfer *moved,
                            embc_error *error) {
    const struct arguments *arguments = &run->arguments;
    embc_export_options options = {
        .snapshot = snapshot,
        .tables = arguments->table_count ? arguments->tables : NULL,
        .table_count = arguments->table_count,
        .since_step = arguments->since,
        .weights_only = arguments->given[OPTION_WEIGHTS_ONLY],
        .shard_bytes = min_u64(arguments->shard_mib, UINT64_MAX / MIB) * MIB,
        .progress = run_progress,
        .context = run,
    };
    const char *dtype = arguments->given[OPTION_DTYPE];
    const char *after_snapshot = arguments->given[OPTION_AFTER_SNAPSHOT];
    const embc_option named[] = {{"dtype", EMBC_OPTION_TEXT, .text = dtype ? dtype : "fp32"},
                                 {"or_all", EMBC_OPTION_COUNT, .count = or_all},
                                 {after ? "after" : "after_snapshot", EMBC_OPTION_TEXT,
                                  .text = after ? after : after_snapshot}};
    meter_start(&run->meter, "opening a consistent view");
    return embc_export_with(run->client, folder, &options, named, 2 + (after || after_snapshot),
                            moved, error);
}

static embc_status export(struct run *run, const char *snapshot, const char *folder,
                          const char *verb, embc_error *error) {
    const char *const *given = run->arguments.given;
    if (!!given[OPTION_AFTER] + !!given[OPTION_AFTER_SNAPSHOT] + !!given[OPTION_SINCE] > 1)
        return MISUSE(run, error, "give only one of --after, --after-snapshot and --since");
    embc_transfer moved;
    TRY(run_connect(run, REACH_MODEL, error));
    TRY(export_as_asked(run, folder, snapshot, given[OPTION_AFTER], false, &moved, error));
    report(run, &moved, NULL, verb, "to", folder);
    return EMBC_OK;
}

embc_status command_export(struct run *run, embc_error *error) {
    const struct arguments *arguments = &run->arguments;
    return export(run, arguments->given[OPTION_SNAPSHOT], arguments->operands[0], "Exported",
                  error);
}

embc_status command_backup(struct run *run, embc_error *error) {
    return export(run, run->arguments.operands[0], run->arguments.operands[1], "Backed up", error);
}

embc_status verify_files(struct run *run, const char *path, embc_error *error) {
    embc_import_options options = {
        .tensor = run->arguments.given[OPTION_TENSOR], .progress = run_progress, .context = run};
    embc_transfer checked;
    TRY(embc_check_files(path, &options, &checked, error));
    report(run, &checked, NULL, "Checked", "in", path);
    return EMBC_OK;
}

static embc_status connect_or_create(struct run *run, bool *created, embc_error *error) {
    embc_status status = run_connect(run, REACH_MODEL, error);
    *created = status == EMBC_NOT_FOUND;
    return *created ? run_connect(run, REACH_NEW_MODEL, error) : status;
}

static embc_status is_unused(embc_client *client, bool *unused, embc_error *error) {
    embc_table_info *tables;
    embc_snapshot_info *snapshots;
    size_t table_count, snapshot_count;
    uint64_t step_count;
    TRY(embc_step_count(client, &step_count, error));
    TRY(embc_tables(client, &tables, &table_count, error));
    free(tables);
    TRY(embc_snapshots(client, &snapshots, &snapshot_count, error));
    free(snapshots);
    *unused = !step_count && !table_count && !snapshot_count;
    return EMBC_OK;
}

/* After a failure, drops a model that this run made, unless somebody has used it. */
static void take_back(struct run *run) {
    embc_error ignored;
    bool unused;
    meter_stop(&run->meter);
    if (!run_connect(run, REACH_TO_CLEAN, &ignored) && !is_unused(run->client, &unused, NULL) &&
        unused)
        embc_drop_model(run->client, NULL);
}

static embc_status choose_optimizer(struct run *run, const char *name, embc_table_spec *spec,
                                    embc_error *error) {
    char known[160] = "";
    for (embc_optimizer optimizer = 0; embc_optimizer_name(optimizer); optimizer++) {
        *spec = embc_default_spec(0, optimizer);
        if (strcasecmp(embc_optimizer_name(optimizer), name) == 0)
            return EMBC_OK;
        size_t length = strlen(known);
        snprintf(known + length, sizeof known - length, "%s%s", length ? ", " : "",
                 embc_optimizer_name(optimizer));
    }
    return MISUSE(run, error, "--optimizer takes one of %s, not \"%s\"", known, name);
}

embc_status command_import(struct run *run, embc_error *error) {
    const char *const *given = run->arguments.given;
    const char *path = run->arguments.operands[0];
    if (run->arguments.table_count > 1)
        return MISUSE(run, error, "import takes --table once at most");
    embc_table_spec spec;
    if (given[OPTION_OPTIMIZER])
        TRY(choose_optimizer(run, given[OPTION_OPTIMIZER], &spec, error));
    embc_import_options options = {.table = given[OPTION_TABLE],
                                   .tensor = given[OPTION_TENSOR],
                                   .spec = given[OPTION_OPTIMIZER] ? &spec : NULL,
                                   .weights_only = given[OPTION_WEIGHTS_ONLY],
                                   .progress = run_progress,
                                   .context = run};
    embc_tensor_report *tensors = NULL;
    const embc_option named[] = {
        {"tensors", EMBC_OPTION_POINTER, .pointer = &tensors},
        {"replace", EMBC_OPTION_COUNT, .count = given[OPTION_REPLACE] != NULL},
        {"also", EMBC_OPTION_POINTER, .pointer = run->arguments.operands + 1}};
    bool created;
    embc_transfer moved;
    TRY(connect_or_create(run, &created, error));
    embc_status status =
        embc_import_with(run->client, path, &options, named, COUNT_OF(named), &moved, error);
    if (status && created)
        take_back(run);
    TRY(status);
    meter_start(&run->meter, "committing");
    if (!(status = embc_commit(run->client, NULL, error)))
        report(run, &moved, tensors, "Imported", "from", path);
    free(tensors);
    return status;
}

static embc_status check_whole(const char *folder, embc_error *error) {
    struct manifest manifest = {0};
    embc_status status = manifest_read(folder, &manifest, error);
    bool whole = manifest.whole;
    manifest_free(&manifest);
    if (!status && !whole)
        return FAIL(error, EMBC_INVALID,
                    "%s lacks some of its model's tables, rows, state or precision, so it is no "
                    "backup; use embctl import",
                    folder);
    return status;
}

static embc_status find_owner(struct run *run, uint32_t *owner_uid, embc_error *error) {
    embc_model_info *models;
    size_t count;
    TRY(run_connect(run, REACH_DAEMON, error));
    TRY(embc_models(run->client, &models, &count, error));
    for (size_t i = 0; i < count; i++)
        if (strcmp(models[i].name, run->model) == 0)
            *owner_uid = models[i].owner_uid;
    free(models);
    return EMBC_OK;
}

static embc_status create_for(struct run *run, uint32_t owner_uid, embc_error *error) {
    if (owner_uid == geteuid()) /* connecting will create it */
        return EMBC_OK;
    TRY(run_connect(run, REACH_DAEMON, error));
    return embc_create_model(run->client, run->model, owner_uid, error);
}

/* Leaves an empty model with the same owner. The first create_for() changes nothing: it fails
 * before the drop where the daemon is too old to keep the owner. */
static embc_status empty_model(struct run *run, embc_error *error) {
    uint32_t owner_uid = geteuid();
    TRY(find_owner(run, &owner_uid, error));
    TRY(create_for(run, owner_uid, error));
    TRY(run_connect(run, REACH_MODEL, error));
    TRY(embc_drop_model(run->client, error));
    return create_for(run, owner_uid, error);
}

/* A damaged model cannot take an import. It is dropped, once the backup is known to be sound. */
static embc_status make_way(struct run *run, const char *folder, const embc_import_options *options,
                            bool *created, embc_error *error) {
    bool unused = false;
    TRY(check_whole(folder, error));
    embc_status status = connect_or_create(run, created, error);
    if (!status)
        status = is_unused(run->client, &unused, error);
    if (unused || (status && (status != EMBC_CORRUPT || !run->client)))
        return status;
    if (!run->arguments.given[OPTION_REPLACE])
        return FAIL(error, EMBC_CONFLICT,
                    "model \"%s\" exists; name a new one with --model, or add --replace",
                    run->model);
    TRY(run_confirm(run, error, "replace model \"%s\", and remove its snapshots", run->model));
    meter_start(&run->meter, "checking the model");
    if (!status)
        status = embc_verify(run->client, NULL, error);
    if (status != EMBC_CORRUPT)
        return status;
    TRY(embc_check_files(folder, options, NULL, error));
    TRY(empty_model(run, error));
    return run_connect(run, REACH_NEW_MODEL, error);
}

/* A trainer's checkpoint finds its rows by the name of the snapshot. */
static embc_status commit_restored(struct run *run, const char *snapshot, embc_error *error) {
    embc_snapshot_info *all;
    size_t count;
    meter_start(&run->meter, "committing");
    TRY(snapshot[0] ? embc_snapshot(run->client, snapshot, true, NULL, error)
                    : embc_commit(run->client, NULL, error));
    TRY(embc_snapshots(run->client, &all, &count, error));
    embc_status status = EMBC_OK;
    for (size_t i = 0; !status && i < count; i++)
        if (strcmp(all[i].name, snapshot) != 0)
            status = embc_delete_snapshot(run->client, all[i].name, error);
    free(all);
    return status;
}

embc_status restore_backup(struct run *run, const char *folder, embc_error *error) {
    embc_import_options options = {.progress = run_progress, .context = run};
    static const embc_option named[] = {{"replace", EMBC_OPTION_COUNT, .count = 1},
                                        {"restore", EMBC_OPTION_COUNT, .count = 1}};
    embc_transfer moved;
    bool created;
    TRY(make_way(run, folder, &options, &created, error));
    embc_status status =
        embc_import_with(run->client, folder, &options, named, COUNT_OF(named), &moved, error);
    if (status && created)
        take_back(run);
    TRY(status);
    TRY(commit_restored(run, moved.snapshot, error));
    report(run, &moved, NULL, "Restored", "from", folder);
    return EMBC_OK;
}
