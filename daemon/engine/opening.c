#include "daemon/engine/opening.h"

#include "daemon/engine/census.h"
#include "daemon/engine/purge.h"
#include "daemon/engine/state.h"
#include "protocol/base/fault.h"
#include "protocol/base/log.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

bool is_privileged(uint32_t uid) {
    return uid == 0 || uid == geteuid();
}

static embc_status close_store(struct job *job) {
    store_close(job->model->opening.store);
    return job->status;
}

static embc_status open_commit(struct job *job) {
    struct opening *opening = &job->model->opening;
    TRY(store_open(job->engine->storage, &opening->asked, &opening->store, &job->error));
    struct catalog *catalog = &opening->asked.catalog;
    embc_error cause;
    embc_status status = catalog_decode(catalog->bytes, catalog->size, &opening->record, &cause);
    free(catalog->bytes);
    if (status == EMBC_OK)
        return EMBC_OK;
    store_close(opening->store);
    return FAIL(&job->error, status, "model \"%s\": %s", job->model->name, cause.message);
}

static embc_status open_store(struct job *job) {
    struct opening *opening = &job->model->opening;
    embc_status status = open_commit(job);
    if (status != EMBC_CORRUPT)
        return status;
    model_record_clear(&opening->record);
    error_set(&opening->damage, status,
              "%s; model \"%s\" does not open until that is mended, or a snapshot is restored",
              job->error.message, job->model->name);
    opening->asked.salvage = true;
    return store_open(job->engine->storage, &opening->asked, &opening->store, &job->error);
}

static embc_status add_tables(struct model *model, embc_error *error) {
    struct model_record *record = &model->opening.record;
    for (uint32_t i = 0; i < record->table_count; i++) {
        struct table *table;
        TRY(model_add_table(model, &record->tables[i], &table, error));
        if (table->record.census)
            store_expire(model->opening.store, table->record.store_id,
                         oldest_live_stamp(&table->record.info));
    }
    return EMBC_OK;
}

static void start_serving(struct model *model) {
    const struct opening *opening = &model->opening;
    model->store = opening->store;
    model->owner_uid = opening->asked.owner_uid;
    model->step_count = model->counters.committed_step_count = opening->record.step_count;
    model->last_store_id = opening->record.last_store_id;
    model->counters.committed_unix_ns = opening->asked.committed_unix_ns;
    model->committed_changes = model->changes;
    model->last_commit_ns = monotonic_ns();
    model->engine->counters.models++;
    model->damage = opening->damage;
    if (model->damage.status != EMBC_OK)
        log_line(LEVEL_ERROR, "%s", model->damage.message);
    else
        log_line(LEVEL_INFO, "model \"%s\" is open at step %" PRIu64, model->name,
                 model->step_count);
    fault_point("model_opened");
}

static embc_status opened(struct job *job) {
    struct model *model = job->model;
    bool has_store = job->status == EMBC_OK;
    job->engine->opening_models--;
    if (has_store)
        job->status = add_tables(model, &job->error);
    if (job->status == EMBC_OK)
        start_serving(model);
    model_record_clear(&model->opening.record);
    if (job->status == EMBC_OK)
        return job_next(job, model->then);
    if (job->status != EMBC_NOT_FOUND && job->status != EMBC_DENIED)
        log_line(LEVEL_ERROR, "cannot open model \"%s\": %s", model->name, job->error.message);
    for (uint32_t i = 0; i < model->table_count; i++)
        model->tables[i]->dead = true;
    model_remove_dead_tables(model);
    return has_store ? job_offload(job, close_store, job_conclude) : job->status;
}

embc_status model_open(struct job *job, bool create, job_phase *then) {
    struct model *model = job->model;
    uint32_t uid = job->connection->uid;
    model->changing = true;
    model->then = then;
    model->opening = (struct opening){
        .asked = {
            .name = model->name, .create = create, .uid = uid, .privileged = is_privileged(uid)}};
    job->engine->opening_models++;
    return job_offload(job, open_store, opened);
}

static embc_status await_store(struct job *job) {
    struct model *model = job->model;
    if (model->store_users)
        return EMBC_OK;
    struct store_stats stats = store_stats(model->store);
    model->counters.rows_read += stats.rows_read;
    model->counters.rows_written += stats.rows_written;
    job->engine->counters.rows_read += stats.rows_read;
    job->engine->counters.rows_written += stats.rows_written;
    job->engine->counters.models--;
    model->opening.store = model->store;
    model->store = NULL;
    job->status = EMBC_OK;
    return job_offload(job, close_store, model->then);
}

static embc_status purge_tables(struct job *job) {
    return purge_advance(job) ? job_next(job, await_store) : EMBC_OK;
}

embc_status model_close(struct job *job, job_phase *then) {
    struct model *model = job->model;
    model->changing = true;
    model->then = then;
    for (uint32_t i = 0; i < model->table_count; i++)
        purge_mark(model->tables[i]);
    return job_next(job, purge_tables);
}
