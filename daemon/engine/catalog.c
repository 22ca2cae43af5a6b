#include "daemon/engine/catalog.h"

#include "daemon/engine/census.h"
#include "protocol/base/memory.h"
#include "protocol/limits.h"
#include "protocol/validate.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "fields are stored as they lie");
_Static_assert(sizeof(embc_optimizer) == 4, "enums are stored in 32 bits");

enum { CATALOG_VERSION = 1 };

/* Walks the fields in one order for all three jobs: sizing, writing and reading. */
struct cursor {
    char *out;
    const char *in;
    size_t size; /* of `in` */
    size_t at;
    bool overrun;
};

static void field(struct cursor *cursor, void *value, size_t size) {
    if (cursor->in && (cursor->overrun || size > cursor->size - cursor->at)) {
        cursor->overrun = true;
        return;
    }
    if (cursor->in)
        memcpy(value, cursor->in + cursor->at, size);
    else if (cursor->out)
        memcpy(cursor->out + cursor->at, value, size);
    cursor->at += size;
}

static void head_fields(struct cursor *cursor, uint32_t *version, struct model_record *model,
                        uint32_t *table_count) {
    field(cursor, version, 4);
    field(cursor, &model->step_count, 8);
    field(cursor, &model->last_store_id, 4);
    field(cursor, table_count, 4);
}

static void table_fields(struct cursor *cursor, struct table_record *table) {
    embc_table_spec *spec = &table->info.spec;
    uint8_t name_bytes = (uint8_t)strlen(table->info.name);
    field(cursor, &table->info.id, 4);
    field(cursor, &table->store_id, 4);
    field(cursor, &name_bytes, 1);
    field(cursor, table->info.name, name_bytes);
    field(cursor, &spec->dim, 4);
    field(cursor, &spec->optimizer, 4);
    field(cursor, &spec->dtype, 4);
    field(cursor, &spec->state_dtype, 4);
    field(cursor, &spec->init, 4);
    field(cursor, &spec->init_scale, 8);
    field(cursor, &spec->seed, 8);
    field(cursor, &spec->initial_accumulator, 8);
    field(cursor, &spec->ttl_steps, 8);
    field(cursor, &table->info.step, 8);
    field(cursor, &table->info.rows, 8);
}

static void write_model(struct cursor *cursor, struct model_record model) {
    uint32_t version = CATALOG_VERSION;
    head_fields(cursor, &version, &model, &model.table_count);
    for (uint32_t i = 0; i < model.table_count; i++) {
        table_fields(cursor, &model.tables[i]);
        if (model.tables[i].census)
            field(cursor, model.tables[i].census, CENSUS_RING * sizeof(uint64_t));
    }
}

embc_status catalog_encode(const struct model_record *model, struct catalog *catalog,
                           embc_error *error) {
    struct cursor sizing = {0};
    write_model(&sizing, *model);
    struct cursor writing = {.out = memory_new(sizing.at, 1)};
    if (!writing.out)
        return FAIL_NO_MEMORY(error, "the list of tables");
    write_model(&writing, *model);
    *catalog = (struct catalog){writing.out, writing.at, model->step_count};
    return EMBC_OK;
}

static embc_status damaged(embc_error *error, const char *why) {
    return FAIL(error, EMBC_CORRUPT, "the commit's list of tables is damaged: %s", why);
}

static embc_status read_table(struct cursor *cursor, struct model_record *model,
                              embc_error *error) {
    uint32_t previous_id = model->table_count ? model->tables[model->table_count - 1].info.id : 0;
    struct table_record *table = &model->tables[model->table_count++];
    table_fields(cursor, table);
    if (table->info.spec.ttl_steps) {
        table->census = memory_new(CENSUS_RING, sizeof *table->census);
        if (!table->census)
            return FAIL_NO_MEMORY(error, "the list of tables");
        field(cursor, table->census, CENSUS_RING * sizeof *table->census);
    }
    if (cursor->overrun)
        return damaged(error, "it ends early");
    if (table->info.id <= previous_id || table->info.id == NO_TABLES || !table->store_id ||
        table->store_id > model->last_store_id)
        return damaged(error, "a table's id is out of place");
    embc_error cause;
    if (validate_table(table->info.name, &table->info.spec, &cause) != EMBC_OK)
        return damaged(error, cause.message);
    return EMBC_OK;
}

embc_status catalog_decode(const void *bytes, size_t size, struct model_record *model,
                           embc_error *error) {
    *model = (struct model_record){0};
    if (size == 0)
        return EMBC_OK;
    struct cursor cursor = {.in = bytes, .size = size};
    uint32_t version = 0;
    uint32_t table_count = 0;
    head_fields(&cursor, &version, model, &table_count);
    if (version > CATALOG_VERSION)
        return FAIL(error, EMBC_VERSION,
                    "the commit's list of tables has version %u, and this daemon reads up to %d",
                    version, CATALOG_VERSION);
    if (cursor.overrun || version == 0 || table_count > MAX_TABLES)
        return damaged(error, "its head is not valid");
    model->tables = memory_new(table_count, sizeof *model->tables);
    if (!model->tables)
        return FAIL_NO_MEMORY(error, "the list of tables");
    while (model->table_count < table_count)
        TRY(read_table(&cursor, model, error));
    return cursor.at == size ? EMBC_OK : damaged(error, "it has bytes after its end");
}

void model_record_clear(struct model_record *model) {
    for (uint32_t i = 0; i < model->table_count; i++)
        free(model->tables[i].census);
    free(model->tables);
    *model = (struct model_record){0};
}
