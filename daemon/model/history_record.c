#include "daemon/model/history_record.h"

#include "protocol/base/memory.h"
#include "protocol/cursor.h"
#include "protocol/limits.h"

#include <stdlib.h>

static void backdating_fields(struct cursor *cursor, void *item) {
    struct backdating *backdating = item;
    cursor_u32(cursor, &backdating->store_id);
    cursor_u64(cursor, &backdating->expired);
    cursor_u64(cursor, &backdating->sequence);
    cursor_u64(cursor, &backdating->stamp);
}

static void record_fields(struct cursor *cursor, struct history_record *record) {
    lineage_fields(cursor, &record->lineage);
    import_marks_fields(cursor, &record->marks);
    cursor_array(cursor, &record->backdating_count, &record->backdatings,
                 sizeof *record->backdatings, 28, backdating_fields);
    cursor_text(cursor, "a snapshot's name", record->fork_name, sizeof record->fork_name);
    lineage_fields(cursor, &record->fork);
}

void history_record_clear(struct history_record *record) {
    lineage_free(&record->lineage);
    lineage_free(&record->fork);
    free(record->marks.items);
    free(record->backdatings);
    *record = (struct history_record){0};
}

embc_status lineage_copy(struct lineage *to, const struct lineage *from, embc_error *error) {
    *to = *from;
    to->branches = memory_new(from->branch_count, sizeof *from->branches);
    to->tables = memory_new(from->table_count, sizeof *from->tables);
    if (!to->branches || !to->tables)
        return FAIL_NO_MEMORY(error, "a history");
    for (uint32_t i = 0; i < from->branch_count; i++)
        to->branches[i] = from->branches[i];
    for (uint32_t i = 0; i < from->table_count; i++)
        to->tables[i] = from->tables[i];
    return EMBC_OK;
}

struct backdating backdating_of(const struct history_record *record, uint32_t store_id) {
    for (uint32_t i = 0; i < record->backdating_count; i++)
        if (record->backdatings[i].store_id == store_id)
            return record->backdatings[i];
    return (struct backdating){0};
}

static embc_status describe(const struct history_record *record, const struct model_record *model,
                            struct lineage *lineage, embc_error *error) {
    TRY(lineage_copy(lineage, &record->lineage, error));
    free(lineage->tables);
    if (!(lineage->tables = memory_new(model->table_count, sizeof *lineage->tables)))
        return FAIL_NO_MEMORY(error, "a history");
    lineage->table_count = model->table_count;
    for (uint32_t i = 0; i < model->table_count; i++) {
        const struct table_record *table = &model->tables[i];
        struct linked_table *linked = &lineage->tables[i];
        memcpy(linked->name, table->info.name, sizeof linked->name);
        linked->serial = table->store_id;
        linked->step = table->info.step;
        linked->deletions = table->info.deletions;
        linked->backdated = backdating_of(record, table->store_id).expired;
    }
    return EMBC_OK;
}

embc_status history_decode(const struct catalog *catalog, const struct model_record *model,
                           struct history_record *record, embc_error *error) {
    const struct catalog_history *stored = &catalog->history;
    struct lineage *lineage = &record->lineage;
    *record = (struct history_record){0};
    if (stored->size) {
        struct cursor cursor = {.in = (uint8_t *)catalog->bytes + catalog->size,
                                .left = stored->size};
        record_fields(&cursor, record);
        if (cursor.status == EMBC_NO_MEMORY)
            return FAIL_NO_MEMORY(error, "a history");
        if (cursor.status || cursor.left || !lineage->branch_count ||
            lineage->branch_count > MAX_BRANCHES)
            return FAIL(error, EMBC_CORRUPT, "the commit's history is damaged");
    }
    /* Room for a first branch, and for that of this opening. */
    void *branches =
        memory_resize(lineage->branches, lineage->branch_count + 2, sizeof(struct position));
    if (!branches)
        return FAIL_NO_MEMORY(error, "a history");
    lineage->branches = branches;
    if (!stored->size) {
        lineage->source = stored->origin;
        lineage->branches[lineage->branch_count++] =
            (struct position){stored->origin, stored->sequence};
    }
    if (!stored->forked_from[0])
        return EMBC_OK;
    memcpy(record->fork_name, stored->forked_from, sizeof record->fork_name);
    lineage_free(&record->fork);
    return describe(record, model, &record->fork, error);
}

embc_status lineage_of_catalog(const struct catalog *catalog, const struct model_record *model,
                               struct lineage *lineage, embc_error *error) {
    struct history_record record;
    embc_status status = history_decode(catalog, model, &record, error);
    if (status == EMBC_OK)
        status = describe(&record, model, lineage, error);
    history_record_clear(&record);
    return status;
}

embc_status history_append(struct history_record *record, struct catalog *catalog,
                           embc_error *error) {
    struct byte_buffer out = {
        .bytes = catalog->bytes, .size = catalog->size, .capacity = catalog->size};
    struct cursor cursor = {.out = &out, .left = SIZE_MAX};
    record_fields(&cursor, record);
    catalog->bytes = out.bytes;
    catalog->history =
        (struct catalog_history){.origin = record->lineage.source,
                                 .sequence = lineage_position(&record->lineage).sequence,
                                 .size = out.size - catalog->size};
    return cursor.status ? FAIL_NO_MEMORY(error, "a history") : EMBC_OK;
}
