#include "daemon/model/table.h"

#include "daemon/model/row_count.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>
#include <string.h>

static uint32_t free_number(struct table_registry *registry) {
    uint32_t number = (uint32_t)max_u64(registry->lowest_free, 1);
    while (number < registry->capacity && registry->tables[number])
        number++;
    if (number >= registry->capacity) {
        uint32_t capacity = 2 * number + 62;
        struct table **tables = memory_resize(registry->tables, capacity, sizeof *tables);
        if (!tables)
            return 0;
        memset(tables + registry->capacity, 0, (capacity - registry->capacity) * sizeof *tables);
        registry->tables = tables;
        registry->capacity = capacity;
    }
    registry->lowest_free = number;
    return number;
}

embc_status table_create(struct table_registry *registry, struct model *model,
                         struct table_record *record, struct table **created, embc_error *error) {
    uint32_t number = free_number(registry);
    struct table *table = number ? memory_new(1, sizeof *table) : NULL;
    if (!table)
        return FAIL_NO_MEMORY(error, "a table");
    table->record = *record;
    memset(record->groups, 0, sizeof record->groups);
    table->layout = row_layout_of(record->info.name, &record->info.spec);
    table->model = model;
    table->number = number;
    table->references = 1;
    table->spilled = record->info.rows || record->info.waiting || record->info.deletions;
    registry->tables[number] = *created = table;
    return EMBC_OK;
}

void table_retire(struct table_registry *registry, struct table *table) {
    registry->tables[table->number] = NULL;
    registry->lowest_free = (uint32_t)min_u64(registry->lowest_free, table->number);
    table_release(table);
}

void retention_set(struct table_info *table, struct retention retention) {
    struct retention present = retention_of(&table->spec);
    if (!table->altered && memcmp(&present, &retention, sizeof present) != 0) {
        table->altered = true;
        table->first = present;
    }
    table->spec = with_retention(&table->spec, retention);
}

void table_release(struct table *table) {
    if (--table->references)
        return;
    row_count_free(&table->record);
    free(table);
}

embc_status table_check_alive(const struct table *table, embc_error *error) {
    if (table->dead)
        return FAIL(error, EMBC_NOT_FOUND, "table \"%s\" was dropped", table->record.info.name);
    return EMBC_OK;
}
