#include "daemon/engine/served_model.h"

#include "daemon/engine/state.h"
#include "protocol/base/memory.h"

#include <stdlib.h>
#include <string.h>

struct served_model *served_find(struct engine *engine, const char *name) {
    struct served_model *served;
    TAILQ_FOREACH(served, &engine->models, link) {
        if (strcmp(served->model.name, name) == 0)
            break;
    }
    return served;
}

struct served_model *served_acquire(struct engine *engine, const char *name) {
    struct served_model *served = served_find(engine, name);
    if (!served)
        return served_create(engine, name);
    served->references++;
    return served;
}

struct served_model *served_create(struct engine *engine, const char *name) {
    struct served_model *served = memory_new(1, sizeof *served);
    if (!served)
        return NULL;
    model_init(&served->model, name, &engine->tables, &engine->statistics);
    served->engine = engine;
    served->references = 1;
    served->account.budget = &engine->budget;
    TAILQ_INIT(&served->connections);
    TAILQ_INSERT_TAIL(&engine->models, served, link);
    return served;
}

void served_release(struct served_model *served) {
    if (--served->references)
        return;
    if (!served->model.store)
        served_free(served);
    else if (served->snapshot[0] && !served->engine->stop.closing)
        served_start_closing(served);
}

bool served_is_idle(const struct served_model *served) {
    return served->model.store && TAILQ_EMPTY(&served->connections) && !served->turn;
}

static embc_status close_if_idle(struct job *job) {
    if (!served_is_idle(job->served) || !served_is_committed(job->served) || !served_take_turn(job))
        return job_finish(job);
    return served_close(job, job_finish);
}

static void end_closing(struct job *job) {
    job->served->has_own_job = false;
}

void served_start_closing(struct served_model *served) {
    static const struct job_kind closing = {
        .name = "closing", .start = close_if_idle, .end = end_closing};
    struct job *job = job_create(served->engine, &closing);
    if (job) {
        served->has_own_job = true;
        job_begin(job, served);
    }
}

void served_free(struct served_model *served) {
    model_clear(&served->model);
    TAILQ_REMOVE(&served->engine->models, served, link);
    free(served->checkpoint.catalog.bytes);
    free(served);
}

static const char for_turn[] = "another commit, scan, drop, restore or opening of its model";

bool served_turn_is_free(const struct job *job) {
    for (const struct job *other = TAILQ_FIRST(&job->engine->jobs); other != job;
         other = TAILQ_NEXT(other, link))
        if (other->served == job->served && other->waits_for == for_turn)
            return false;
    return !job->served->turn;
}

bool served_take_turn(struct job *job) {
    job->wants_turn = true;
    if (served_turn_is_free(job))
        job->served->turn = job;
    return job->served->turn == job;
}

embc_status served_await_turn(struct job *job) {
    return job_wait(job, for_turn);
}

void served_end_turn(struct served_model *served) {
    served->turn = NULL;
    served->recount.table = NULL;
    served->changing = false;
    served->engine->moved = true;
}

void served_kill_table(struct served_model *served, struct table *table) {
    tiering_kill_table(served->engine->tiering, table);
    served->purge = (struct sweep){0};
}

embc_status served_purge(struct job *job, job_phase *then) {
    struct served_model *served = job->served;
    enum outcome end = tiering_purge(job->engine->tiering, &served->model, &served->purge);
    if (end == OUTCOME_BLOCKED)
        return job_wait(job, "reads, writes and requests that use the rows that it drops");
    return end == OUTCOME_DONE ? job_next(job, then) : job_yield(job, job->phase);
}

embc_status served_check_whole(const struct served_model *served, embc_error *error) {
    if (served->damage.status != EMBC_OK)
        *error = served->damage;
    return served->damage.status;
}

bool served_shares_cache(const struct served_model *served) {
    const struct served_model *other;
    TAILQ_FOREACH(other, &served->engine->models, link) {
        if (other != served && !TAILQ_EMPTY(&other->connections))
            return true;
    }
    return false;
}

uint32_t served_connection_count(const struct served_model *served) {
    uint32_t count = 0;
    const struct connection *connection;
    TAILQ_FOREACH(connection, &served->connections, link) {
        count++;
    }
    return count;
}

uint64_t served_progress(const struct engine *engine, const struct served_model *served) {
    if (served && served->model.store)
        return served->progress + store_stats(served->model.store).progress;
    struct storage_stats stats = storage_stats(engine->storage);
    return stats.disk_read_bytes + stats.disk_written_bytes;
}
