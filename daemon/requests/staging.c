/* The requests that gather an import in a stage, beside the model and unseen by it. switch.c brings
 * it in. */
#include "daemon/engine/buffers.h"
#include "daemon/engine/stages.h"
#include "daemon/requests/requests.h"
#include "daemon/requests/row_arrays.h"
#include "protocol/limits.h"

/* About what a staged table takes, with its counts by stamp. */
enum { TABLE_BYTES = 1 << 10, EXPIRING_TABLE_BYTES = 32 << 10 };

struct staging {
    struct job job;
    struct import_stage *stage;
    struct staged_table *table;
    struct row_arrays arrays;
    const struct absent_key *absent;
};

static void end_staging(struct job *job) {
    import_stage_release(((struct staging *)job)->stage);
}

/* ---- OPEN_STAGE and CLOSE_STAGE ---- */

static embc_status open_stage(struct job *job) {
    struct staging *staging = (struct staging *)job;
    TRY(handles_reserve(&job->connection->stages, MAX_STAGES, "imports", &job->error));
    TRY(import_stage_create(job->served, &staging->stage, &job->error));
    job->reply.handle = ++job->engine->last_handle;
    handles_add(&job->connection->stages, job->reply.handle, staging->stage);
    staging->stage = NULL;
    return job_finish(job);
}

const struct job_kind open_stage_request = {"open stage", open_stage, 0, sizeof(struct staging),
                                            end_staging};

static embc_status delete_files(struct job *job) {
    struct import_stage *stage = ((struct staging *)job)->stage;
    stage_close(stage->rows);
    stage->rows = NULL;
    return EMBC_OK;
}

/* It answers once the next import can have the disk space. One that has ended is no error. */
static embc_status close_stage(struct job *job) {
    struct staging *staging = (struct staging *)job;
    staging->stage = handles_remove(&job->connection->stages, job->request.handle);
    return staging->stage ? job_offload(job, delete_files, job_conclude) : job_finish(job);
}

const struct job_kind close_stage_request = {"close stage", close_stage, JOB_GIVES_BACK | JOB_LONG,
                                             sizeof(struct staging), end_staging};

/* ---- STAGE_TABLE ---- */

static embc_status stage_table(struct job *job) {
    struct staging *staging = (struct staging *)job;
    struct staged_table_request *request = &job->request.staged_table;
    const struct table_spec *spec = &request->table.spec;
    if (!job_pass_gate(job, false))
        return EMBC_OK;
    TRY(import_stage_find(job, request->stage, &staging->stage));
    struct staged_tables *tables = &staging->stage->tables;
    if (tables->count == 2 * MAX_TABLES)
        return FAIL(&job->error, EMBC_LIMIT, "an import may name %d tables at most",
                    2 * MAX_TABLES);
    TRY(import_stage_charge(
        staging->stage,
        (spec->ttl_steps || spec->max_rows ? EXPIRING_TABLE_BYTES : TABLE_BYTES) +
            sizeof(struct age) * (request->groups.counts[0] + request->groups.counts[1]),
        &job->error));
    job->reply.handle = tables->count;
    TRY(staged_tables_append(tables, &request->table, request->action,
                             request->adopts ? &request->groups : NULL, &job->error));
    return job_finish(job);
}

const struct job_kind stage_table_request = {"stage table", stage_table, 0, sizeof(struct staging),
                                             end_staging};

/* ---- STAGE_ROWS and STAGE_ABSENT ---- */

static embc_status put_rows(struct job *job) {
    struct staging *staging = (struct staging *)job;
    struct staged_table *table = staging->table;
    _Alignas(16) char bytes[MAX_SLOT_BYTES];
    for (uint32_t i = 0; i < job->request.rows.count; i++) {
        struct stored_row row = {.table = table->record.store_id,
                                 .size = table->layout.row_bytes,
                                 .key = staging->arrays.keys[i],
                                 .bytes = bytes};
        TRY(row_arrays_pack(&staging->arrays, i, &table->record.info, &table->layout, bytes,
                            &row.stamp, &job->error));
        TRY(stage_put(staging->stage->rows, &row, &job->error));
        staged_tables_note(&staging->stage->tables, table, &row);
    }
    return EMBC_OK;
}

static embc_status put_absent(struct job *job) {
    struct staging *staging = (struct staging *)job;
    for (uint32_t i = 0; i < job->request.rows.count; i++) {
        struct absent_key key = staging->absent[i];
        struct stored_row entry;
        TRY(staged_table_absence(staging->table, key.key, key.stamp, key.count, &entry,
                                 &job->error));
        TRY(stage_put(staging->stage->rows, &entry, &job->error));
        staged_tables_note(&staging->stage->tables, staging->table, &entry);
    }
    return EMBC_OK;
}

static embc_status start_rows(struct job *job) {
    struct staging *staging = (struct staging *)job;
    const struct rows_request *request = &job->request.rows;
    TRY(import_stage_find(job, request->scan, &staging->stage));
    struct staged_tables *tables = &staging->stage->tables;
    if (request->table >= tables->count || tables->items[request->table].action == TABLE_DROP)
        return FAIL(&job->error, EMBC_NOT_FOUND, "this stage has no table %u that takes rows",
                    request->table);
    staging->table = &tables->items[request->table];
    if (job->request.type == MESSAGE_STAGE_ABSENT) {
        TRY(buffers_array(job->connection, job->request.entries.absent,
                          request->count * sizeof *staging->absent, "absent keys", &staging->absent,
                          &job->error));
        return job_offload(job, put_absent, job_conclude);
    }
    TRY(row_arrays_resolve(job, &staging->table->record.info, &staging->arrays));
    return job_offload(job, put_rows, job_conclude);
}

/* A stage that lacks some rows must never be switched in. */
static void end_rows(struct job *job) {
    struct import_stage *stage = ((struct staging *)job)->stage;
    if (stage)
        stage->failed = job->status != EMBC_OK;
    end_staging(job);
}

const struct job_kind stage_rows_request = {"stage rows", start_rows, JOB_USES_BUFFERS | JOB_LONG,
                                            sizeof(struct staging), end_rows};
