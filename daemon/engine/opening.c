#include "daemon/engine/opening.h"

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
    store_close(job->served->opening.store);
    return job->status;
}

static embc_status open_commit(struct job *job) {
    struct opening *opening = &job->served->opening;
    TRY(store_open(job->engine->storage, &opening->asked, &opening->store, &job->error));
    struct catalog *catalog = &opening->asked.catalog;
    embc_error cause;
    embc_status status = catalog_decode(catalog->bytes, catalog->size, &opening->record, &cause);
    if (status == EMBC_OK)
        status = history_decode(catalog, &opening->record, &opening->history, &cause);
    free(catalog->bytes);
    if (status == EMBC_OK)
        return EMBC_OK;
    store_close(opening->store);
    return FAIL(&job->error, status, "model \"%s\": %s", job->served->model.name, cause.message);
}

static embc_status open_store(struct job *job) {
    struct opening *opening = &job->served->opening;
    embc_status status = open_commit(job);
    if (status != EMBC_CORRUPT || opening->asked.is_private)
        return status;
    model_record_clear(&opening->record);
    history_record_clear(&opening->history);
    error_set(&opening->damage, status,
              "%s; model \"%s\" does not open until that is mended, or a snapshot is restored",
              job->error.message, job->served->model.name);
    opening->asked.salvage = true;
    return store_open(job->engine->storage, &opening->asked, &opening->store, &job->error);
}

static embc_status add_tables(struct served_model *served, embc_error *error) {
    struct model_record *record = &served->opening.record;
    for (uint32_t i = 0; i < record->table_count; i++) {
        struct table *table;
        TRY(model_add_table(&served->model, &record->tables[i], &table, error));
    }
    return EMBC_OK;
}

static void start_serving(struct served_model *served) {
    const struct opening *opening = &served->opening;
    served->model.store = opening->store;
    for (uint32_t i = 0; i < served->model.table_count; i++)
        model_report_expiry(served->model.tables[i]);
    served->owner_uid = opening->asked.owner_uid;
    served->model.step_count = served->committed_step_count = opening->record.step_count;
    served->model.last_store_id = opening->record.last_store_id;
    served->model.format = opening->record.format;
    served->committed_unix_ns = opening->asked.committed_unix_ns;
    served->committed_changes = served->model.changes;
    served->last_commit_ns = monotonic_ns();
    served->edited_before_step = 0;
    history_open(&served->model, &served->opening.history);
    served->engine->open_models++;
    served->damage = opening->damage;
    if (served->damage.status != EMBC_OK)
        log_line(LEVEL_ERROR, "%s", served->damage.message);
    else
        log_line(LEVEL_INFO, "model \"%s\" is open at step %" PRIu64, served->model.name,
                 served->model.step_count);
    fault_point("model_opened");
}

static embc_status opened(struct job *job) {
    struct served_model *served = job->served;
    bool has_store = job->status == EMBC_OK;
    job->engine->opening_models--;
    if (has_store)
        job->status = add_tables(served, &job->error);
    if (job->status == EMBC_OK)
        start_serving(served);
    model_record_clear(&served->opening.record);
    history_record_clear(&served->opening.history);
    if (job->status == EMBC_OK)
        return job_next(job, served->then);
    if (job->status != EMBC_NOT_FOUND && job->status != EMBC_DENIED)
        log_line(LEVEL_ERROR, "cannot open model \"%s\": %s", served->model.name,
                 job->error.message);
    for (uint32_t i = 0; i < served->model.table_count; i++)
        served->model.tables[i]->dead = true;
    model_remove_dead_tables(&served->model);
    return has_store ? job_offload(job, close_store, job_conclude) : job->status;
}

embc_status served_open(struct job *job, uint32_t uid, bool create, job_phase *then) {
    struct served_model *served = job->served;
    served->changing = true;
    served->then = then;
    bool is_private = served->snapshot[0];
    served->opening =
        (struct opening){.asked = {.name = is_private ? served->folder : served->model.name,
                                   .is_private = is_private,
                                   .create = create,
                                   .uid = uid,
                                   .privileged = is_privileged(uid)}};
    job->engine->opening_models++;
    return job_offload(job, open_store, opened);
}

static embc_status await_store(struct job *job) {
    struct served_model *served = job->served;
    if (served->store_users)
        return job_wait(job, "scans and other calls on its store to end");
    struct store_stats stats = store_stats(served->model.store);
    served->model.statistics.rows_read += stats.rows_read;
    served->model.statistics.rows_written += stats.rows_written;
    job->engine->statistics.rows_read += stats.rows_read;
    job->engine->statistics.rows_written += stats.rows_written;
    job->engine->open_models--;
    served->opening.store = served->model.store;
    served->model.store = NULL;
    job->status = EMBC_OK;
    return job_offload(job, close_store, served->then);
}

static embc_status purge_tables(struct job *job) {
    return served_purge(job, await_store);
}

embc_status served_close(struct job *job, job_phase *then) {
    struct served_model *served = job->served;
    served->changing = true;
    served->then = then;
    for (uint32_t i = 0; i < served->model.table_count; i++)
        served_kill_table(served, served->model.tables[i]);
    return job_next(job, purge_tables);
}
