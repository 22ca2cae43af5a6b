/* Requests that declare, describe, advance and drop tables. */
#include "daemon/model/live_bytes.h"
#include "daemon/model/row_count.h"
#include "daemon/requests/old_clients.h"
#include "daemon/requests/requests.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"
#include "protocol/limits.h"
#include "protocol/validate.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* Leaves room for every step that could ever follow. */
#define MAX_STEP (UINT64_C(1) << 62)

/* Replies with a description of `count` tables. */
static embc_status describe(struct job *job, struct table *const *tables, uint32_t count) {
    struct table_info *items = job->reply.tables.items = memory_new(count, sizeof *items);
    if (!items)
        return FAIL_NO_MEMORY(&job->error, "the list of tables");
    for (uint32_t i = 0; i < count; i++)
        if (!tables[i]->dead && client_can_describe(job, &tables[i]->record.info))
            items[job->reply.tables.count++] = described_for_client(job, &tables[i]->record.info);
    job->reply.tables.step_count = job->served->model.step_count;
    return job_finish(job);
}

static void end_describing(struct job *job) {
    free(job->reply.tables.items);
}

/* ---- DECLARE_TABLE ---- */

/* An id follows from the declaration, not from the order of declarations. So one that a client kept
 * across a restore names the same table or none, never another. */
static uint32_t free_id(const struct served_model *served, const char *name,
                        const struct table_spec *spec) {
    struct row_layout layout = row_layout_of(name, spec);
    uint64_t words[] = {layout.random_key,
                        spec->dim,
                        spec->optimizer | (uint64_t)spec->per_row_step << 32,
                        spec->dtype,
                        spec->state_dtype,
                        spec->init,
                        spec->ttl_steps,
                        0,
                        0};
    memcpy(&words[COUNT_OF(words) - 2], &spec->init_scale, sizeof words[0]);
    memcpy(&words[COUNT_OF(words) - 1], &spec->initial_accumulator, sizeof words[0]);
    for (uint64_t attempt = 0;; attempt++) {
        uint32_t id = (uint32_t)(XXH64(words, sizeof words, attempt) >> 33);
        if (id && !model_table(&served->model, id))
            return id;
    }
}

static embc_status add_table(struct served_model *served, const char *name,
                             const struct table_spec *spec, struct table **table,
                             embc_error *error) {
    if (served->model.table_count >= MAX_TABLES || served->model.last_store_id >= INT32_MAX)
        return FAIL(error, EMBC_LIMIT, "model \"%s\" has reached the limit of %d tables",
                    served->model.name, MAX_TABLES);
    struct table_record record = {.info = {.id = free_id(served, name, spec), .spec = *spec},
                                  .store_id = served->model.last_store_id + 1};
    snprintf(record.info.name, sizeof record.info.name, "%s", name);
    if (spec->ttl_steps &&
        !(record.rows_by_stamp = memory_new(STAMP_RING, sizeof *record.rows_by_stamp)))
        return FAIL_NO_MEMORY(error, "a table");
    embc_status status = model_add_table(&served->model, &record, table, error);
    free(record.rows_by_stamp);
    served->model.last_store_id += status == EMBC_OK;
    served->model.changes += status == EMBC_OK;
    return status;
}

static embc_status declare(struct job *job) {
    struct served_model *served = job->served;
    const char *name = job->request.declare.name;
    const struct table_spec *spec = &job->request.declare.spec;
    TRY(job_wanted(job));
    struct table *table = NULL;
    for (uint32_t i = 0; !table && i < served->model.table_count; i++)
        if (strcmp(served->model.tables[i]->record.info.name, name) == 0)
            table = served->model.tables[i];
    if (table && table->dead)
        return job_wait(job, "the drop of a table with that name");
    if (table)
        TRY(validate_same_table(name, &table->record.info.spec, spec, &job->error));
    else
        TRY(add_table(served, name, spec, &table, &job->error));
    return describe(job, &table, 1);
}

const struct job_kind declare_table_request = {
    .name = "declare table", .start = declare, .end = end_describing};

/* ---- DESCRIBE ---- */

static int compare_ages(const void *left, const void *right) {
    uint32_t a = (*(struct table *const *)left)->record.store_id;
    uint32_t b = (*(struct table *const *)right)->record.store_id;
    return (a > b) - (a < b);
}

/* In the order in which they were declared. */
static embc_status describe_all(struct job *job) {
    uint32_t count = job->served->model.table_count;
    struct table **tables = memory_new(count, sizeof(struct table *));
    if (!tables)
        return FAIL_NO_MEMORY(&job->error, "the list of tables");
    for (uint32_t i = 0; i < count; i++)
        tables[i] = job->served->model.tables[i];
    qsort(tables, count, sizeof(struct table *), compare_ages);
    embc_status status = describe(job, tables, count);
    free(tables);
    return status;
}

static embc_status start_describing(struct job *job) {
    uint32_t id = job->request.table.id;
    struct table *table = NULL;
    if (!job_pass_gate(job, false))
        return EMBC_OK;
    if (id == 0)
        return describe_all(job);
    if (id != NO_TABLES)
        TRY(model_need_table(&job->served->model, id, &table, &job->error));
    return describe(job, &table, table != NULL);
}

const struct job_kind describe_request = {
    .name = "describe", .start = start_describing, .end = end_describing};

/* ---- ADVANCE ---- */

static embc_status advance(struct job *job) {
    struct served_model *served = job->served;
    uint64_t step = job->request.table.step;
    struct table *table = NULL;
    if (!job_pass_gate(job, true))
        return EMBC_OK;
    if (job->request.table.id)
        TRY(model_need_table(&served->model, job->request.table.id, &table, &job->error));
    if (step > MAX_STEP)
        return FAIL(&job->error, EMBC_INVALID, "a step count may be 2^62 at most, not %" PRIu64,
                    step);
    if (step <= (table ? table->record.info.step : served->model.step_count))
        return job_finish(job);
    if (table)
        model_advance_table(table, step);
    else
        served->model.step_count = step;
    served->model.changes++;
    return job_finish(job);
}

const struct job_kind advance_request = {.name = "advance", .start = advance};

/* ---- DROP_TABLE ---- */

struct drop {
    struct job job;
    uint32_t store_id;
};

/* The table is gone whatever the disk does: its id is never used again. */
static embc_status free_rows(struct job *job) {
    if (store_drop_table(job->served->model.store, ((struct drop *)job)->store_id, &job->error) !=
        EMBC_OK)
        log_line(LEVEL_WARNING, "model \"%s\": a dropped table keeps its disk space: %s",
                 job->served->model.name, job->error.message);
    return EMBC_OK;
}

static embc_status purged(struct job *job) {
    model_report_live_bytes(&job->served->model);
    return job_offload(job, free_rows, job_conclude);
}

static embc_status purge(struct job *job) {
    return served_purge(job, purged);
}

static embc_status start_drop(struct job *job) {
    struct table *table;
    TRY(job_wanted(job));
    if (!served_take_turn(job))
        return served_await_turn(job);
    TRY(model_need_table(&job->served->model, job->request.table.id, &table, &job->error));
    ((struct drop *)job)->store_id = table->record.store_id;
    job->served->model.changes++;
    served_kill_table(job->served, table);
    return job_next(job, purge);
}

const struct job_kind drop_table_request = {"drop table", start_drop, JOB_AFTER_ALL | JOB_LONG,
                                            sizeof(struct drop), NULL};
