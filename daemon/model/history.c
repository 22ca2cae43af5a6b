#include "daemon/model/history.h"

#include "daemon/model/model.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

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
    embc_status status = history_append(&record, catalog, error);
    free(record.backdatings);
    return status;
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
