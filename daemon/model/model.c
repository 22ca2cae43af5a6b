#include "daemon/model/model.h"

#include "daemon/model/live_bytes.h"
#include "daemon/model/row_count.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

void model_init(struct model *model, const char *name, struct table_registry *registry,
                struct daemon_statistics *totals) {
    *model = (struct model){.registry = registry, .rows.mark = FIRST_MARK, .totals = totals};
    TAILQ_INIT(&model->gate);
    snprintf(model->name, sizeof model->name, "%s", name);
}

void model_clear(struct model *model) {
    for (uint32_t i = 0; i < model->table_count; i++)
        table_retire(model->registry, model->tables[i]);
    free(model->tables);
    history_record_clear(&model->history.record);
}

uint32_t model_position_of(const struct model *model, uint32_t id) {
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
    uint32_t at = model_position_of(model, id);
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

struct table *model_table_named(const struct model *model, const char *name) {
    for (uint32_t i = 0; i < model->table_count; i++)
        if (strcmp(model->tables[i]->record.info.name, name) == 0)
            return model->tables[i];
    return NULL;
}

/* An id follows from the declaration, not from the order of declarations. So one that a client kept
 * across a restore names the same table or none, never another. */
uint32_t model_free_id(const struct model *model, const char *name, const struct table_spec *spec) {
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
        if (id && !model_table(model, id))
            return id;
    }
}

embc_status model_check_table_count(const struct model *model, uint32_t count, embc_error *error) {
    if (count > MAX_TABLES)
        return FAIL(error, EMBC_LIMIT, "model \"%s\" has reached the limit of %d tables",
                    model->name, MAX_TABLES);
    return EMBC_OK;
}

embc_status model_take_store_id(struct model *model, uint32_t *store_id, embc_error *error) {
    if (model->last_store_id >= INT32_MAX)
        return FAIL(error, EMBC_LIMIT, "model \"%s\" has used up its table ids", model->name);
    *store_id = ++model->last_store_id;
    return EMBC_OK;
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
    TRY(table_create(model->registry, model, record, table, error));
    uint32_t at = model_position_of(model, record->info.id);
    memmove(&model->tables[at + 1], &model->tables[at],
            (model->table_count++ - at) * sizeof(struct table *));
    model->tables[at] = *table;
    if (!fits_format_1(&(*table)->record.info.spec) || (*table)->record.info.altered)
        model_need_format_2(model);
    return EMBC_OK;
}

void model_replace_record(struct table *table, const struct table_record *record) {
    /* Under a long ttl_steps, the old count had some rows that have expired. */
    uint64_t before = table->record.info.rows;
    count_fate(table, FATE_EXPIRED, before - min_u64(before, record->info.rows));
    row_count_free(&table->record);
    table->record = *record;
    table->model->changes++;
    if (record->info.altered)
        model_need_format_2(table->model);
}

void model_remove_dead_tables(struct model *model) {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < model->table_count; i++) {
        if (model->tables[i]->dead)
            table_retire(model->registry, model->tables[i]);
        else
            model->tables[kept++] = model->tables[i];
    }
    model->table_count = kept;
}

bool model_report_expiry(const struct table *table) {
    const struct table_info *info = &table->record.info;
    bool has_dead = has_expired_rows(info) || info->expiry.waiting.stamp ||
                    info->expiry.waiting.rank || info->deletions;
    return !has_dead || store_expire(table->model->store, table->record.store_id, info->expiry);
}

static struct age oldest_group(const struct table *table, enum counted kind) {
    return table->record.groups[kind] ? table->record.groups[kind]->items[0].start
                                      : (struct age){0};
}

/* The store hears only of whole groups, since each report makes it compact all key ranges anew. */
static void expire(struct table *table, uint64_t step) {
    struct age rows = oldest_group(table, COUNTED_ROWS),
               waiting = oldest_group(table, COUNTED_WAITING);
    uint64_t expired =
        step ? row_count_advance(&table->record, step) : row_count_close_step(&table->record);
    count_fate(table, FATE_EXPIRED, expired);
    if (age_before(rows, oldest_group(table, COUNTED_ROWS)) ||
        age_before(waiting, oldest_group(table, COUNTED_WAITING)))
        model_report_expiry(table);
}

void model_close_step(struct table *table) {
    expire(table, 0);
}

void model_advance_table(struct table *table, uint64_t step) {
    if (step)
        expire(table, step);
}

embc_status model_encode(const struct model *model, struct catalog *catalog, embc_error *error) {
    struct model_record record = {.step_count = model->step_count,
                                  .last_store_id = model->last_store_id,
                                  .table_count = model->table_count,
                                  .tables = memory_new(model->table_count, sizeof *record.tables),
                                  .format = model->format};
    if (!record.tables)
        return FAIL_NO_MEMORY(error, "the list of tables");
    for (uint32_t i = 0; i < model->table_count; i++)
        record.tables[i] = model->tables[i]->record;
    model_report_live_bytes(model);
    embc_status status = catalog_encode(&record, catalog, error);
    free(record.tables);
    return status;
}
