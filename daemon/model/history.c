#include "daemon/model/history.h"

#include "daemon/model/model.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "protocol/cursor.h"
#include "protocol/limits.h"

#include <stdlib.h>
#include <sys/random.h>

/* ---- The record ---- */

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

static embc_status describe(const struct history_record *, const struct model_record *,
                            struct lineage *, embc_error *);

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

static struct backdating backdating_of(const struct history_record *record, uint32_t store_id) {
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

embc_status lineage_of_catalog(const struct catalog *catalog, const struct model_record *model,
                               struct lineage *lineage, embc_error *error) {
    struct history_record record;
    embc_status status = history_decode(catalog, model, &record, error);
    if (status == EMBC_OK)
        status = describe(&record, model, lineage, error);
    history_record_clear(&record);
    return status;
}

/* ---- An open model ---- */

static uint64_t random_id(void) {
    uint64_t id;
    if (getrandom(&id, sizeof id, GRND_NONBLOCK) < 0)
        id = monotonic_ns() ^ (uint64_t)time(NULL) << 32;
    return id;
}

static void set_sequence(struct model *model, uint64_t sequence) {
    model->history.sequence = sequence;
    store_set_sequence(model->store, sequence);
}

void history_open(struct model *model, struct history_record *record) {
    for (uint32_t i = 0; i < model->table_count; i++)
        model->tables[i]->backdating = backdating_of(record, model->tables[i]->record.store_id);
    history_record_clear(&model->history.record);
    model->history =
        (struct history){.record = *record, .branch = random_id(), .changes = model->changes};
    *record = (struct history_record){0};
    set_sequence(model, lineage_position(&model->history.record.lineage).sequence + 1);
}

bool history_has_moved(const struct model *model) {
    return model->changes != model->history.changes || model->history.unsettled;
}

static void take_position(struct history *history) {
    struct lineage *lineage = &history->record.lineage;
    if (lineage_position(lineage).history != history->branch) {
        if (lineage->branch_count == MAX_BRANCHES)
            memmove(lineage->branches, lineage->branches + 1,
                    --lineage->branch_count * sizeof *lineage->branches);
        lineage->branch_count++;
    }
    lineage->branches[lineage->branch_count - 1] =
        (struct position){history->branch, history->sequence};
}

static void settle_backdating(struct table *table) {
    struct backdating *backdating = &table->backdating;
    const struct expiry *expiry = &table->record.info.expiry;
    struct age watermark = age_max(expiry->rows, expiry->waiting);
    if (backdating->sequence && backdating->stamp < watermark.stamp + (watermark.rank != 0))
        *backdating = (struct backdating){.expired = backdating->sequence};
}

embc_status history_encode(struct model *model, struct catalog *catalog, embc_error *error) {
    if (history_has_moved(model))
        take_position(&model->history);
    struct history_record record = model->history.record;
    record.backdating_count = 0;
    if (!(record.backdatings = memory_new(model->table_count, sizeof *record.backdatings)))
        return FAIL_NO_MEMORY(error, "a history");
    for (uint32_t i = 0; i < model->table_count; i++) {
        struct table *table = model->tables[i];
        settle_backdating(table);
        table->backdating.store_id = table->record.store_id;
        if (table->backdating.expired || table->backdating.sequence)
            record.backdatings[record.backdating_count++] = table->backdating;
    }
    struct byte_buffer out = {
        .bytes = catalog->bytes, .size = catalog->size, .capacity = catalog->size};
    struct cursor cursor = {.out = &out, .left = SIZE_MAX};
    record_fields(&cursor, &record);
    free(record.backdatings);
    catalog->bytes = out.bytes;
    catalog->history =
        (struct catalog_history){.origin = record.lineage.source,
                                 .sequence = lineage_position(&record.lineage).sequence,
                                 .size = out.size - catalog->size};
    return cursor.status ? FAIL_NO_MEMORY(error, "a history") : EMBC_OK;
}

void history_begin_checkpoint(struct model *model) {
    if (history_has_moved(model))
        set_sequence(model, model->history.sequence + 1);
    model->history.changes = model->changes;
    model->history.unsettled = false;
}

/* The rows that it did not save will get the next number, so the next checkpoint must take that. */
void history_abandon_checkpoint(struct model *model) {
    model->history.unsettled = true;
}

void history_note_stamp(struct table *table, uint64_t stamp) {
    struct backdating *backdating = &table->backdating;
    if (stamp >= table->record.info.step)
        return;
    settle_backdating(table);
    backdating->stamp = backdating->sequence ? min_u64(backdating->stamp, stamp) : stamp;
    backdating->sequence = table->model->history.sequence;
}

uint64_t history_reserve(struct model *model) {
    enum { CHECKPOINTS_AHEAD = 1 << 16 };
    struct history *history = &model->history;
    return history->reserved = max_u64(history->reserved, history->sequence) + CHECKPOINTS_AHEAD;
}

bool history_skip_to(struct model *model, uint64_t sequence) {
    bool ahead = sequence >= model->history.sequence;
    if (ahead)
        set_sequence(model, sequence);
    return ahead;
}

void history_lose_changes(struct table *table) {
    table->backdating = (struct backdating){.expired = table->model->history.sequence};
}
