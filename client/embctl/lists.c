/* models, tables and snapshots. */
#include "client/embctl/commands.h"
#include "client/lib/client.h"
#include "protocol/base/util.h"

#include <stdlib.h>
#include <time.h>

embc_status command_models(struct run *run, embc_error *error) {
    static const struct field fields[] = {{"name", "MODEL", AS_TEXT},
                                          {"owner", "OWNER", AS_TEXT},
                                          {"connections", "CONNECTIONS", AS_COUNT},
                                          {"disk_bytes", "DISK", AS_BYTES},
                                          {0}};
    embc_model_info *models;
    size_t count;
    TRY(run_connect(run, REACH_DAEMON, error));
    TRY(embc_models(run->client, &models, &count, error));
    json_t *list = json_array();
    for (const embc_model_info *model = models; model < models + count; model++)
        json_array_append_new(list, json_pack("{ss so sI sI sI}", "name", model->name, "owner",
                                              user_name(model->owner_uid), "owner_uid",
                                              integer(model->owner_uid), "connections",
                                              integer(model->connections), "disk_bytes",
                                              integer(model->disk_bytes)));
    free(models);
    run_list(run, list, fields);
    return EMBC_OK;
}

static json_t *describe_table(const struct table_info *table) {
    const struct table_spec *spec = &table->spec;
    json_t *object = json_pack("{ss}", "name", table->name);
    json_object_set_new(object, "rows", json_integer(integer(table->rows)));
    json_object_set_new(object, "waiting", json_integer(integer(table->waiting)));
    json_object_set_new(object, "step", json_integer(integer(table->step)));
    json_object_set_new(object, "dim", json_integer(spec->dim));
    json_object_set_new(object, "optimizer", json_string(embc_optimizer_name(spec->optimizer)));
    json_object_set_new(object, "dtype", json_string(embc_dtype_name(spec->dtype)));
    json_object_set_new(object, "state_dtype", json_string(embc_dtype_name(spec->state_dtype)));
    json_object_set_new(object, "init", json_string(embc_init_name(spec->init)));
    json_object_set_new(object, "init_scale", json_real(spec->init_scale));
    json_object_set_new(object, "seed", json_integer(integer(spec->seed)));
    json_object_set_new(object, "initial_accumulator", json_real(spec->initial_accumulator));
    json_object_set_new(object, "ttl_steps",
                        spec->ttl_steps ? json_integer(integer(spec->ttl_steps)) : json_null());
    json_object_set_new(object, "admit_after",
                        json_integer(integer(max_u64(spec->admit_after, 1))));
    json_object_set_new(object, "max_rows",
                        spec->max_rows ? json_integer(integer(spec->max_rows)) : json_null());
    json_object_set_new(object, "per_row_step", json_boolean(spec->per_row_step));
    return object;
}

embc_status command_tables(struct run *run, embc_error *error) {
    enum { USUAL_FIELDS = 8 }; /* the others are shown once a table has a use for them */
    struct field fields[] = {
        {"name", "TABLE", AS_TEXT},          {"rows", "ROWS", AS_COUNT},
        {"step", "STEP", AS_COUNT},          {"dim", "DIM", AS_COUNT},
        {"optimizer", "OPTIMIZER", AS_TEXT}, {"dtype", "DTYPE", AS_TEXT},
        {"state_dtype", "STATE", AS_TEXT},   {"ttl_steps", "TTL", AS_COUNT},
        {"max_rows", "MAX_ROWS", AS_COUNT},  {"admit_after", "ADMIT_AFTER", AS_COUNT},
        {"waiting", "WAITING", AS_COUNT},    {0}};
    struct table_info *tables;
    size_t count;
    TRY(run_connect(run, REACH_SNAPSHOT, error));
    TRY(tables_describe(run->client, NULL, &tables, &count, error));
    json_t *list = json_array();
    bool limits_keys = false;
    for (size_t i = 0; i < count; i++) {
        json_array_append_new(list, describe_table(&tables[i]));
        limits_keys |=
            tables[i].spec.max_rows || tables[i].spec.admit_after > 1 || tables[i].waiting;
    }
    if (!limits_keys)
        fields[USUAL_FIELDS] = (struct field){0};
    free(tables);
    run_list(run, list, fields);
    return EMBC_OK;
}

embc_status command_snapshots(struct run *run, embc_error *error) {
    static const struct field fields[] = {{"name", "SNAPSHOT", AS_TEXT},
                                          {"step_count", "STEP", AS_COUNT},
                                          {"created", "CREATED", AS_TEXT},
                                          {"disk_bytes", "DISK", AS_BYTES},
                                          {0}};
    embc_snapshot_info *snapshots;
    size_t count;
    TRY(run_connect(run, REACH_MODEL, error));
    TRY(embc_snapshots(run->client, &snapshots, &count, error));
    json_t *list = json_array();
    for (const embc_snapshot_info *snapshot = snapshots; snapshot < snapshots + count; snapshot++) {
        time_t seconds = snapshot->created_unix_ns / 1000000000;
        struct tm utc;
        char created[32];
        strftime(created, sizeof created, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&seconds, &utc));
        json_array_append_new(list, json_pack("{ss sI ss sI}", "name", snapshot->name, "step_count",
                                              integer(snapshot->step_count), "created", created,
                                              "disk_bytes", integer(snapshot->disk_bytes)));
    }
    free(snapshots);
    run_list(run, list, fields);
    return EMBC_OK;
}
