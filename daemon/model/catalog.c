#include "daemon/model/catalog.h"

#include "daemon/model/row_count.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "protocol/cursor.h"
#include "protocol/limits.h"
#include "protocol/options.h"
#include "protocol/validate.h"

#include <stdlib.h>

_Static_assert(sizeof(embc_optimizer) == 4, "enums are stored in 32 bits");

/* The catalog's version is the format of the store that it needs. */
enum { CATALOG_VERSION = STORAGE_FORMAT };

bool fits_format_1(const struct table_spec *spec) {
    return spec->optimizer <= EMBC_SPARSE_ADAM && options_are_default(&table_options, spec);
}

static void head_fields(struct cursor *cursor, uint32_t *version, struct model_record *model,
                        uint32_t *table_count) {
    cursor_u32(cursor, version);
    cursor_u64(cursor, &model->step_count);
    cursor_u32(cursor, &model->last_store_id);
    cursor_u32(cursor, table_count);
}

static void table_fields(struct cursor *cursor, uint32_t version, struct table_record *table) {
    struct table_spec *spec = &table->info.spec;
    cursor_u32(cursor, &table->info.id);
    cursor_u32(cursor, &table->store_id);
    cursor_text(cursor, "a table's name", table->info.name, sizeof table->info.name);
    cursor_u32(cursor, &spec->dim);
    cursor_bytes(cursor, &spec->optimizer, 4);
    cursor_bytes(cursor, &spec->dtype, 4);
    cursor_bytes(cursor, &spec->state_dtype, 4);
    cursor_bytes(cursor, &spec->init, 4);
    cursor_f64(cursor, &spec->init_scale);
    cursor_u64(cursor, &spec->seed);
    cursor_f64(cursor, &spec->initial_accumulator);
    cursor_u64(cursor, &spec->ttl_steps);
    cursor_u64(cursor, &table->info.step);
    cursor_u64(cursor, &table->info.rows);
    if (version >= 2) {
        options_fields(cursor, &table_options, spec);
        options_fields(cursor, &table_state, &table->info);
    }
}

/* Version 1 has the size of each cell of the grid, at the cell's number modulo STAMP_RING. */
static void ring_fields(struct cursor *cursor, struct age_groups *groups, uint64_t grid) {
    enum { STAMP_RING = STAMP_GROUPS + 2 };
    uint64_t ring[STAMP_RING] = {0};
    for (struct age_group *group = groups->items; group < groups->items + groups->count; group++)
        ring[group->start.stamp / grid % STAMP_RING] = group->size;
    cursor_bytes(cursor, ring, sizeof ring);
    for (uint32_t i = 0; !cursor->out && i < groups->count; i++)
        groups->items[i].size = ring[groups->items[i].start.stamp / grid % STAMP_RING];
}

static void groups_fields(struct cursor *cursor, uint32_t version, struct table_record *table) {
    for (enum counted kind = 0; kind < COUNTED_KINDS && table->groups[kind]; kind++) {
        struct age_groups *groups = table->groups[kind];
        if (version == 1) {
            ring_fields(cursor, groups, max_u64(grid_of(&table->info.spec), 1));
            continue;
        }
        cursor_u32(cursor, &groups->count);
        if (!groups->count || groups->count > groups->capacity)
            CURSOR_FAIL(cursor, EMBC_CORRUPT, "too many groups");
        else
            cursor_bytes(cursor, groups->items, groups->count * sizeof groups->items[0]);
    }
}

embc_status catalog_encode(const struct model_record *model, struct catalog *catalog,
                           embc_error *error) {
    struct byte_buffer out = {0};
    struct cursor cursor = {.out = &out, .left = SIZE_MAX};
    struct model_record head = *model;
    uint32_t version = model->format ? model->format : 1;
    head_fields(&cursor, &version, &head, &head.table_count);
    for (struct table_record *table = head.tables; head.table_count--; table++) {
        table_fields(&cursor, version, table);
        groups_fields(&cursor, version, table);
    }
    if (cursor.status != EMBC_OK) {
        free(out.bytes);
        return FAIL_NO_MEMORY(error, "the list of tables");
    }
    *catalog = (struct catalog){out.bytes, out.size, model->step_count, .format = version};
    return EMBC_OK;
}

static embc_status damaged(embc_error *error, const char *why) {
    return FAIL(error, EMBC_CORRUPT, "the commit's list of tables is damaged: %s", why);
}

static embc_status read_table(struct cursor *cursor, struct model_record *model,
                              embc_error *error) {
    uint32_t previous_id = model->table_count ? model->tables[model->table_count - 1].info.id : 0;
    struct table_record *table = &model->tables[model->table_count++];
    table_fields(cursor, model->format, table);
    if (cursor->status != EMBC_OK)
        return damaged(error, "a table is cut short, or its name or an option is not valid");
    if (table->info.id <= previous_id || table->info.id == NO_TABLES || !table->store_id ||
        table->store_id > model->last_store_id)
        return damaged(error, "a table's id is out of place");
    embc_error cause;
    if (validate_table(table->info.name, &table->info.spec, &cause) != EMBC_OK)
        return damaged(error, cause.message);
    if (table->info.step > INT64_MAX)
        return damaged(error, "a table's step count is out of range");
    if (!row_count_start(table))
        return FAIL_NO_MEMORY(error, "the list of tables");
    groups_fields(cursor, model->format, table);
    return cursor->status == EMBC_OK ? EMBC_OK : damaged(error, "a table's counts are not valid");
}

embc_status catalog_decode(const void *bytes, size_t size, struct model_record *model,
                           embc_error *error) {
    *model = (struct model_record){0};
    if (size == 0)
        return EMBC_OK;
    struct cursor cursor = {.in = bytes, .left = size};
    uint32_t version = 0;
    uint32_t table_count = 0;
    head_fields(&cursor, &version, model, &table_count);
    if (version > CATALOG_VERSION)
        return FAIL(error, EMBC_VERSION,
                    "the commit's list of tables has version %u, and this daemon reads up to %d",
                    version, CATALOG_VERSION);
    if (cursor.status != EMBC_OK || version == 0 || table_count > MAX_TABLES)
        return damaged(error, "its head is not valid");
    model->format = version;
    model->tables = memory_new(table_count, sizeof *model->tables);
    if (!model->tables)
        return FAIL_NO_MEMORY(error, "the list of tables");
    while (model->table_count < table_count)
        TRY(read_table(&cursor, model, error));
    return cursor.left == 0 ? EMBC_OK : damaged(error, "it has bytes after its end");
}

void model_record_clear(struct model_record *model) {
    for (uint32_t i = 0; i < model->table_count; i++)
        row_count_free(&model->tables[i]);
    free(model->tables);
    *model = (struct model_record){0};
}
