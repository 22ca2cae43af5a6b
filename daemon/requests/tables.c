/* Requests that declare, describe, alter, advance and drop tables. */
#include "daemon/model/import_marks.h"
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

static embc_status add_table(struct served_model *served, const char *name,
                             const struct table_spec *spec, struct table **table,
                             embc_error *error) {
    TRY(model_check_table_count(&served->model, served->model.table_count + 1, error));
    struct table_record record = {
        .info = {.id = model_free_id(&served->model, name, spec), .spec = *spec}};
    TRY(model_take_store_id(&served->model, &record.store_id, error));
    snprintf(record.info.name, sizeof record.info.name, "%s", name);
    if (!row_count_start(&record))
        return FAIL_NO_MEMORY(error, "a table");
    embc_status status = model_add_table(&served->model, &record, table, error);
    row_count_free(&record);
    served->model.changes += status == EMBC_OK;
    return status;
}

static embc_status check_same(const struct table_info *table, const struct table_spec *spec,
                              embc_error *error) {
    struct table_spec first = first_spec(table);
    if (validate_same_table(table->name, &first, spec, NULL) == EMBC_OK)
        return EMBC_OK;
    return validate_same_table(table->name, &table->spec, spec, error);
}

static embc_status declare(struct job *job) {
    struct served_model *served = job->served;
    const char *name = job->request.declare.name;
    const struct table_spec *spec = &job->request.declare.spec;
    TRY(job_wanted(job));
    struct table *table = model_table_named(&served->model, name);
    if (!table && served->snapshot[0])
        return FAIL(&job->error, EMBC_DENIED,
                    "snapshot \"%s\" has no table \"%s\", and is read-only", served->snapshot,
                    name);
    if (table && table->dead)
        return job_wait(job, "the drop of a table with that name");
    if (table)
        TRY(check_same(&table->record.info, spec, &job->error));
    else
        TRY(add_table(served, name, spec, &table, &job->error));
    return describe(job, &table, 1);
}

const struct job_kind declare_table_request = {
    .name = "declare table", .start = declare, .flags = JOB_CHANGES, .end = end_describing};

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
    .name = "describe", .start = start_describing, .flags = JOB_READS_ROWS, .end = end_describing};

/* ---- ALTER ---- */

static struct retention altered_by(const struct alter_request *alter, struct retention retention) {
    if (alter->named.ttl_steps)
        retention.ttl_steps = alter->values.ttl_steps;
    if (alter->named.admit_after)
        retention.admit_after = alter->values.admit_after == 1 ? 0 : alter->values.admit_after;
    if (alter->named.max_rows)
        retention.max_rows = alter->values.max_rows;
    return retention;
}

static embc_status describe_altered(struct job *job) {
    struct table *table = model_table(&job->served->model, job->request.alter.table);
    return describe(job, &table, 1);
}

/* The groups in which keys are counted serve only their ttl_steps, and no lower max_rows. */
static bool needs_new_groups(const struct table_spec *spec, struct retention to) {
    return to.ttl_steps != spec->ttl_steps ||
           (to.max_rows && (!spec->max_rows || to.max_rows < spec->max_rows));
}

static embc_status alter(struct job *job) {
    struct table *table;
    TRY(job_wanted(job));
    if (!served_take_turn(job))
        return served_await_turn(job);
    if (!job_pass_gate(job, true))
        return EMBC_OK;
    TRY(model_need_table(&job->served->model, job->request.alter.table, &table, &job->error));
    struct table_record record = {.info = table->record.info, .store_id = table->record.store_id};
    struct retention to = altered_by(&job->request.alter, retention_of(&record.info.spec));
    bool regroups = needs_new_groups(&record.info.spec, to);
    if (regroups && (record.info.rows || record.info.waiting)) {
        job_leave_gate(job);
        return recount_table(job, table, to, describe_altered);
    }
    retention_set(&record.info, to);
    if (!(regroups ? row_count_start(&record) : row_count_inherit(&record, &table->record)))
        return FAIL_NO_MEMORY(&job->error, "a table");
    model_replace_record(table, &record);
    return describe_altered(job);
}

const struct job_kind alter_request = {.name = "alter",
                                       .start = alter,
                                       .flags = JOB_CHANGES | JOB_AFTER_ALL | JOB_LONG,
                                       .end = end_describing};

/* ---- ADVANCE ---- */

static embc_status advance(struct job *job) {
    struct served_model *served = job->served;
    uint64_t step = job->request.table.step;
    struct table *table = NULL;
    if (!job_pass_gate(job, true))
        return EMBC_OK;
    if (job->request.table.id)
        TRY(model_need_table(&served->model, job->request.table.id, &table, &job->error));
    if (table && recount_holds(job, table)) {
        job_leave_gate(job);
        return recount_await(job);
    }
    if (step <= (table ? table->record.info.step : served->model.step_count))
        return job_finish(job);
    if (table)
        model_advance_table(table, step);
    else
        served->model.step_count = step;
    served->model.changes++;
    return job_finish(job);
}

const struct job_kind advance_request = {.name = "advance", .start = advance, .flags = JOB_CHANGES};

/* ---- DROP_TABLE ---- */

struct drop {
    struct job job;
    uint32_t store_id;
};

/* The table is gone whatever the disk does: its id is never used again. */
static embc_status free_rows(struct job *job) {
    if (store_drop_tables(job->served->model.store, &((struct drop *)job)->store_id, 1,
                          &job->error) != EMBC_OK)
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
    import_marks_drop(&job->served->model.history.record.marks, table->record.info.name);
    served_kill_table(job->served, table);
    return job_next(job, purge);
}

const struct job_kind drop_table_request = {
    "drop table", start_drop, JOB_CHANGES | JOB_AFTER_ALL | JOB_LONG, sizeof(struct drop), NULL};
