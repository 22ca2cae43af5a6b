/* embc_import(). It makes a plan, and then reads each file once, into a stage in the daemon. The
 * model gets that in one switch, after the last row has been checked. */
#include "client/files/import.h"

#include "client/lib/client.h"
#include "protocol/base/util.h"
#include "protocol/options.h"

#include <stdlib.h>
#include <string.h>

#define CHUNK_BYTES (4 * MIB)

/* ---- Rows ---- */

embc_status import_choose(struct import *import, const struct planned_file *file,
                          const struct row_set *rows, embc_error *error) {
    const embc_import_options *options = &import->request.options;
    const struct planned_table *table = &import->plan.tables[file->table];
    memset(import->kept, true, rows->count);
    embc_choice choice = {table->info.name, rows->keys, import->kept, rows->count};
    if (options->choose && options->choose(&choice, options->context))
        return watch_stop(&import->watch, error);
    for (size_t i = 0; table->shards.count && rows->stamps && i < rows->count; i++) {
        bool alive;
        TRY(shard_expiry_admits(&table->shards, file->input->manifest.link.source, rows->keys[i],
                                rows->stamps[i], false, &alive, error));
        import->kept[i] &= alive;
    }
    return EMBC_OK;
}

/* Moves the rows that are kept to the front of the chunk's arrays. */
static embc_status sift(struct import *import, const struct planned_file *file,
                        struct row_set *rows, embc_error *error) {
    const struct table_info *table = &import->plan.tables[file->table].info;
    size_t count = rows->count;
    TRY(import_choose(import, file, rows, error));
    struct columns columns = columns_of(rows);
    for (enum column column = 0; column < COLUMN_COUNT; column++) {
        char *array = (char *)columns.arrays[column];
        size_t bytes = column_bytes(&table->spec, column), kept = 0;
        for (size_t i = 0; array && i < count; i++)
            if (import->kept[i])
                memmove(array + kept++ * bytes, array + i * bytes, bytes);
        if (array)
            rows->count = kept;
    }
    return EMBC_OK;
}

static embc_status stage_rows(struct import *import, const struct planned_file *file,
                              struct row_set *rows, embc_error *error) {
    const struct table_info *table = &import->plan.tables[file->table].info;
    if (import->request.options.choose || import->plan.tables[file->table].shards.count)
        TRY(sift(import, file, rows, error));
    struct request request = {
        .type = MESSAGE_STAGE_ROWS,
        .rows = {.table = file->table, .count = (uint32_t)rows->count, .scan = import->stage}};
    struct columns columns = columns_of(rows);
    return rows->count
               ? rows_request(import->request.client, &table->spec, &request, &columns, 0, error)
               : EMBC_OK;
}

static embc_status read_rows(struct import *import, const struct planned_file *file,
                             struct row_source *source, embc_error *error) {
    uint64_t total = source->shard.table.rows;
    size_t most = import->chunk_bytes / source_row_bytes(source);
    for (uint64_t first = 0; first < total; first += most) {
        struct row_set rows;
        size_t count = min_u64(most, total - first);
        TRY(source_read(source, first, count, import->chunk, &rows, error));
        if (source->is_shard && !file->exact)
            rows = (struct row_set){.count = count,
                                    .keys = rows.keys,
                                    .weight = rows.weight,
                                    .stamps = file->stamped ? rows.stamps : NULL};
        if (import->stage)
            TRY(stage_rows(import, file, &rows, error));
        import->plan.transfer.rows += rows.count;
        TRY(watch_advance(&import->watch, count, error));
    }
    TRY(source_verify(source, error));
    return import->request.tensors && !source->is_shard
               ? source_report(source, &import->report, error)
               : EMBC_OK;
}

static void begin_phase(struct import *import, embc_phase phase) {
    import->watch.progress = (embc_progress){.phase = phase};
    for (size_t i = 0; i < import->plan.file_count; i++)
        import->watch.progress.total_rows += import->plan.files[i].rows;
}

static embc_status read_files(struct import *import, embc_phase phase, embc_error *error) {
    struct import_plan *plan = &import->plan;
    begin_phase(import, phase);
    for (struct planned_file *file = plan->files; file < plan->files + plan->file_count; file++) {
        if (file->is_key_file) {
            TRY(import_key_file(import, file, error));
            continue;
        }
        char path[PATH_MAX];
        struct row_source source;
        embc_status status = import_plan_open(plan, file, path, &source, error);
        import->watch.progress.table = plan->tables[file->table].info.name;
        if (!status)
            status = read_rows(import, file, &source, error);
        source_close(&source);
        TRY(status);
    }
    return EMBC_OK;
}

/* ---- The stage ---- */

/* Making the plan was the phase of checking. */
static embc_status report_plan(struct import *import, embc_error *error) {
    if (!import->plan.table_count)
        return EMBC_OK;
    begin_phase(import, EMBC_CHECKING);
    import->watch.progress.table = import->plan.tables[0].info.name;
    return watch_advance(&import->watch, import->watch.progress.total_rows, error);
}

static embc_status fill_stage(struct import *import, embc_error *error) {
    embc_client *client = import->request.client;
    const struct import_plan *plan = &import->plan;
    TRY(report_plan(import, error));
    TRY(request_handle(client, &(struct request){.type = MESSAGE_OPEN_STAGE}, &import->stage,
                       error));
    for (uint32_t i = 0; i < plan->table_count; i++) {
        const struct planned_table *table = &plan->tables[i];
        struct request request = {
            .type = MESSAGE_STAGE_TABLE,
            .staged_table = {import->stage, table->action, table->info, .adopts = table->adopts}};
        if (table->adopts)
            request.staged_table.groups = table->followed->groups;
        TRY(request_handle(client, &request, NULL, error));
    }
    TRY(import_expired_keys(import, error));
    return read_files(import, EMBC_IMPORTING, error);
}

static embc_status switch_in(struct import *import, embc_error *error) {
    struct request request = {.type = MESSAGE_SWITCH,
                              .switch_in = {.stage = import->stage,
                                            .step_count = import->plan.step_count,
                                            .whole = import->plan.whole,
                                            .restores = import->request.restore,
                                            .expected = import->plan.chain.expected,
                                            .marks = import->plan.chain.marks}};
    import->stage = 0;
    return request_handle(import->request.client, &request, NULL, error);
}

/* `*outrun` says whether another connection has changed the tables so that the plan is out of date.
 */
static embc_status attempt(struct import *import, bool *outrun, embc_error *error) {
    embc_client *client = import->request.client;
    import_plan_free(&import->plan);
    free(import->report);
    import->report = NULL;
    TRY(import_plan_make(&import->request, &import->plan, error));
    if (!client)
        return read_files(import, EMBC_CHECKING, error);
    if (import->plan.repeats)
        return EMBC_OK;
    embc_status status = fill_stage(import, error);
    if (!status)
        status = switch_in(import, error);
    if (import->stage)
        request_handle(client,
                       &(struct request){.type = MESSAGE_CLOSE_STAGE, .handle = import->stage},
                       NULL, NULL);
    import->stage = 0;
    *outrun = status == EMBC_CONFLICT;
    return status;
}

static embc_status allocate_chunk(struct import *import, embc_error *error) {
    embc_client *client = import->request.client;
    /* One row at least, of the widest kind. */
    size_t least = 2 * sizeof(uint64_t) + (1 + MAX_STATES) * EMBC_MAX_DIM * sizeof(float);
    import->chunk_bytes = client ? max_u64(least, buffers_chunk_rows(client, 1)) : CHUNK_BYTES;
    if (client)
        TRY(embc_alloc(client, import->chunk_bytes, &import->chunk, error));
    else
        import->chunk = malloc(import->chunk_bytes);
    import->kept = malloc(import->chunk_bytes / sizeof(uint64_t));
    return import->chunk && import->kept ? EMBC_OK : FAIL_NO_MEMORY(error, "rows");
}

/* Of several imports that declare one table at the same time, all but the first start again. */
static embc_status run(struct import *import, embc_error *error) {
    TRY(allocate_chunk(import, error));
    bool outrun = false;
    embc_status status = attempt(import, &outrun, error);
    return outrun ? attempt(import, &outrun, error) : status;
}

/* ---- The calls ---- */

static const struct option_set import_options = {
    "an import",
    {OPTION_RULE(struct import_request, tensors, FIELD_POINTER),
     OPTION_RULE(struct import_request, replace, FIELD_FLAG),
     OPTION_RULE(struct import_request, restore, FIELD_FLAG),
     OPTION_RULE(struct import_request, also, FIELD_POINTER),
     OPTION_RULE(struct import_request, without, FIELD_TEXT)}};

static embc_status import_or_check(embc_client *client, const char *path,
                                   const embc_import_options *options, const embc_option *named,
                                   size_t named_count, embc_transfer *transfer, embc_error *error) {
    static const embc_import_options defaults;
    options = options ? options : &defaults;
    struct import import = {
        .request = {.client = client, .path = path, .options = *options},
        .watch = {.client = client, .callback = options->progress, .context = options->context}};
    TRY(options_apply(&import_options, named, named_count, &import.request, error));
    embc_status status = run(&import, error);
    if (!status && import.request.tensors)
        *import.request.tensors = import.report;
    else
        free(import.report);
    if (!status && transfer)
        *transfer = import.plan.transfer;
    if (client)
        embc_free(client, import.chunk);
    else
        free(import.chunk);
    free(import.kept);
    import_plan_free(&import.plan);
    return status;
}

embc_status embc_import(embc_client *client, const char *path, const embc_import_options *options,
                        embc_transfer *transfer, embc_error *error) {
    return embc_import_with(client, path, options, NULL, 0, transfer, error);
}

embc_status embc_import_with(embc_client *client, const char *path,
                             const embc_import_options *options, const embc_option *named,
                             size_t named_count, embc_transfer *transfer, embc_error *error) {
    if (!client)
        return FAIL(error, EMBC_INVALID, "the client is NULL");
    return import_or_check(client, path, options, named, named_count, transfer, error);
}

embc_status embc_check_files(const char *path, const embc_import_options *options,
                             embc_transfer *transfer, embc_error *error) {
    return import_or_check(NULL, path, options, NULL, 0, transfer, error);
}
