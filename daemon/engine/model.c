#include "daemon/engine/model.h"

#include "daemon/engine/census.h"
#include "daemon/engine/state.h"
#include "protocol/base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct model *model_find(struct engine *engine, const char *name) {
    struct model *model;
    TAILQ_FOREACH(model, &engine->models, link) {
        if (strcmp(model->name, name) == 0)
            break;
    }
    return model;
}

struct model *model_acquire(struct engine *engine, const char *name) {
    struct model *model = model_find(engine, name);
    if (model) {
        model->references++;
        return model;
    }
    model = memory_new(1, sizeof *model);
    if (!model)
        return NULL;
    model->engine = engine;
    model->references = 1;
    model->account.budget = &engine->budget;
    model->cut.mark = FIRST_MARK;
    snprintf(model->name, sizeof model->name, "%s", name);
    TAILQ_INIT(&model->connections);
    TAILQ_INSERT_TAIL(&engine->models, model, link);
    return model;
}

void model_release(struct model *model) {
    if (--model->references == 0 && !model->store)
        model_free(model);
}

void model_free(struct model *model) {
    for (uint32_t i = 0; i < model->table_count; i++)
        table_retire(&model->engine->tables, model->tables[i]);
    TAILQ_REMOVE(&model->engine->models, model, link);
    free(model->cut.catalog.bytes);
    free(model->tables);
    free(model);
}

bool model_take_turn(struct job *job) {
    if (!job->model->turn)
        job->model->turn = job;
    return job->model->turn == job;
}

void model_end_turn(struct model *model) {
    model->turn = NULL;
    model->changing = false;
    model->engine->moved = true;
}

embc_status model_check_whole(const struct model *model, embc_error *error) {
    if (model->damage.status != EMBC_OK)
        *error = model->damage;
    return model->damage.status;
}

/* Where the id is, or would go. */
static uint32_t position_of(const struct model *model, uint32_t id) {
    uint32_t low = 0;
    for (uint32_t high = model->table_count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (model->tables[middle]->record.info.id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct table *model_table(const struct model *model, uint32_t id) {
    uint32_t at = position_of(model, id);
    bool found = at < model->table_count && model->tables[at]->record.info.id == id;
    return found ? model->tables[at] : NULL;
}

embc_status model_need_table(const struct model *model, uint32_t id, struct table **table,
                             embc_error *error) {
    *table = model_table(model, id);
    if (*table)
        return table_check_alive(*table, error);
    return FAIL(error, EMBC_NOT_FOUND,
                "model \"%s\" has no table %u; it may have been dropped, or removed by a restore",
                model->name, id);
}

embc_status model_add_table(struct model *model, struct table_record *record, struct table **table,
                            embc_error *error) {
    if (model->table_count == model->table_capacity) {
        uint32_t capacity = 2 * model->table_capacity + 8;
        struct table **tables = memory_resize(model->tables, capacity, sizeof(struct table *));
        if (!tables)
            return FAIL_NO_MEMORY(error, "a table");
        model->tables = tables;
        model->table_capacity = capacity;
    }
    TRY(table_create(&model->engine->tables, model, record, table, error));
    uint32_t at = position_of(model, record->info.id);
    memmove(&model->tables[at + 1], &model->tables[at],
            (model->table_count++ - at) * sizeof(struct table *));
    model->tables[at] = *table;
    return EMBC_OK;
}

void model_remove_dead_tables(struct model *model) {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < model->table_count; i++) {
        if (model->tables[i]->dead)
            table_retire(&model->engine->tables, model->tables[i]);
        else
            model->tables[kept++] = model->tables[i];
    }
    model->table_count = kept;
}

void model_advance_table(struct table *table, uint64_t step) {
    struct table_record *record = &table->record;
    if (census_advance(&record->info, record->census, step))
        store_expire(table->model->store, record->store_id, oldest_live_stamp(&record->info));
}

embc_status model_encode(const struct model *model, struct catalog *catalog, embc_error *error) {
    struct model_record record = {model->step_count, model->last_store_id, model->table_count,
                                  memory_new(model->table_count, sizeof *record.tables)};
    if (!record.tables)
        return FAIL_NO_MEMORY(error, "the list of tables");
    for (uint32_t i = 0; i < model->table_count; i++)
        record.tables[i] = model->tables[i]->record;
    embc_status status = catalog_encode(&record, catalog, error);
    free(record.tables);
    return status;
}
