#include "daemon/model/staged_tables.h"

#include "daemon/model/regroup.h"
#include "daemon/model/row_count.h"
#include "daemon/model/row_scan.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"
#include "protocol/validate.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

embc_status staged_tables_init(struct staged_tables *tables, struct model *model,
                               uint32_t filter_bytes, embc_error *error) {
    *tables = (struct staged_tables){model, model->changes, history_reserve(model),
                                     .keys = {memory_new(filter_bytes, 1), filter_bytes}};
    return tables->keys.bits ? EMBC_OK : FAIL_NO_MEMORY(error, "an import");
}

void staged_tables_free(struct staged_tables *tables) {
    for (uint32_t i = 0; i < tables->count; i++) {
        row_count_free(&tables->items[i].record);
        group_starts_free(&tables->items[i].groups);
    }
    free(tables->items);
    free(tables->keys.bits);
    free(tables->dropped);
}

/* ---- Records ---- */

/* The table as it will be, but with no keys counted. */
static struct table_info info_after(const struct staged_table *table, const struct table *present) {
    const struct table_info *given = &table->given;
    struct table_info info = present ? present->record.info : *given;
    if (!present) {
        info.deletions = 0;
        info.expiry = (struct expiry){0};
        info.first = info.altered ? info.first : (struct retention){0};
    } else if (table->action == TABLE_FOLLOW) {
        if (given->altered && !info.altered)
            info.first = retention_of(&info.spec);
        info.altered |= given->altered;
        retention_set(&info, retention_of(&given->spec));
    }
    if (table->adopts) {
        info.expiry.rows = age_max(info.expiry.rows, given->expiry.rows);
        info.expiry.waiting = age_max(info.expiry.waiting, given->expiry.waiting);
    }
    info.step = max_u64(info.step, given->step);
    info.rows = info.waiting = 0;
    return info;
}

/* Makes the record count what `present` has, or with NULL nothing. Where that cannot be told from
 * its counts, the table is left `uncounted`. */
static embc_status begin_count(struct staged_table *table, const struct table *present,
                               embc_error *error) {
    struct table_record *record = &table->record;
    struct table_info info = info_after(table, present);
    row_count_free(record);
    table->uncounted = false;
    if (present && !table->adopts && info.altered == present->record.info.altered &&
        !validate_same_table("", &present->record.info.spec, &info.spec, NULL)) {
        if (!row_count_copy(record, &present->record))
            return FAIL_NO_MEMORY(error, "a table");
        if (info.step > record->info.step)
            row_count_advance(record, info.step);
        return EMBC_OK;
    }
    record->info = info;
    if (!row_count_start(record))
        return FAIL_NO_MEMORY(error, "a table");
    regroup_start(record, &table->groups);
    table->uncounted = present && !regroup_counts(record, &present->record);
    return EMBC_OK;
}

/* The declaration that the table must have for this merge. */
static struct table_spec spec_to_match(const struct staged_table *table,
                                       const struct table *present) {
    return table->action == TABLE_FOLLOW
               ? with_retention(&table->given.spec, retention_of(&present->record.info.spec))
               : table->given.spec;
}

static void count_entry(void *context, const struct stored_row *staged,
                        const struct row_read *present) {
    struct table_record *record = context;
    if (present && (present->found || present->absent))
        row_count_remove(record, &(struct stored_row){.size = present->found ? present->size : 0,
                                                      .key = present->key,
                                                      .stamp = present->stamp,
                                                      .absence = present->absence});
    row_count_add(record, staged);
}

/* ---- Staging ---- */

static bool is_staged(const struct staged_tables *tables, const char *name) {
    for (uint32_t i = 0; i < tables->count; i++)
        if (strcmp(tables->items[i].record.info.name, name) == 0)
            return true;
    return false;
}

static embc_status make_room(struct staged_tables *tables, embc_error *error) {
    if (tables->count < tables->capacity)
        return EMBC_OK;
    uint32_t capacity = 2 * tables->capacity + 8;
    struct staged_table *items = memory_resize(tables->items, capacity, sizeof *items);
    if (!items)
        return FAIL_NO_MEMORY(error, "a table");
    tables->items = items;
    tables->capacity = capacity;
    return EMBC_OK;
}

embc_status staged_tables_append(struct staged_tables *tables, const struct table_info *info,
                                 enum table_action action, struct group_starts *groups,
                                 embc_error *error) {
    if (is_staged(tables, info->name))
        return FAIL(error, EMBC_INVALID, "table \"%s\" is staged already", info->name);
    TRY(make_room(tables, error));
    struct staged_table table = {.record.info = *info,
                                 .action = action,
                                 .given = *info,
                                 .adopts = groups != NULL,
                                 .oldest_stamp = UINT64_MAX};
    if (action != TABLE_DROP) {
        struct table *present =
            action != TABLE_REPLACE ? model_table_named(tables->model, info->name) : NULL;
        present = present && !present->dead ? present : NULL;
        if (present) {
            struct table_spec spec = spec_to_match(&table, present);
            TRY(validate_same_table(info->name, &present->record.info.spec, &spec, error));
            table.earlier_deletions = present->record.info.deletions;
            table.record.store_id = present->record.store_id;
        } else {
            TRY(model_take_store_id(tables->model, &table.record.store_id, error));
        }
        table.layout = row_layout_of(info->name, &info->spec);
        table.fresh = !present;
        table.counted = !present || !(present->record.info.rows || present->record.info.waiting);
        table.groups = groups ? *groups : table.groups;
        TRY(begin_count(&table, present, error));
        if (groups)
            *groups = (struct group_starts){0};
    }
    tables->items[tables->count++] = table;
    return EMBC_OK;
}

/* A count that goes over a row or a deletion hides that, so it counts as a deletion too. */
embc_status staged_table_absence(struct staged_table *table, uint64_t key, uint64_t stamp,
                                 uint64_t count, struct stored_row *entry, embc_error *error) {
    const struct table_info *info = &table->record.info;
    if (count && !info->spec.admit_after && !info->altered)
        return FAIL(error, EMBC_INVALID, "table \"%s\" has no admit_after, so no key can wait",
                    info->name);
    if (count >> ABSENCE_COUNT_BITS || stamp > info->step)
        return FAIL(error, EMBC_INVALID,
                    "key %" PRId64 " of table \"%s\" cannot have a count of %" PRIu64
                    " at step %" PRIu64,
                    (int64_t)key, info->name, count, stamp);
    bool deletes = !count || !table->fresh;
    table->deletions += deletes;
    *entry = (struct stored_row){
        .table = table->record.store_id,
        .key = key,
        .stamp = count ? stamp : info->step,
        .absence = {count, deletes ? table->earlier_deletions + table->deletions : 0}};
    return EMBC_OK;
}

/* While keys rise into an empty table, each entry is the only one of its key. */
void staged_tables_note(struct staged_tables *tables, struct staged_table *table,
                        const struct stored_row *entry) {
    table->counted &= !table->has_entries || entry->key > table->last_key;
    table->has_entries = true;
    table->last_key = entry->key;
    if (entry->size || entry->absence.count)
        table->oldest_stamp = min_u64(table->oldest_stamp, entry->stamp);
    if (table->counted)
        count_entry(&table->record, entry, NULL);
    if (!table->fresh)
        key_filter_add(&tables->keys, entry->table, entry->key);
}

/* ---- The switch ---- */

static embc_status match(struct staged_tables *tables, struct staged_table *table,
                         embc_error *error) {
    struct table_record *record = &table->record;
    const struct table *present = table->present =
        model_table_named(tables->model, record->info.name);
    if (table->action == TABLE_DROP)
        return EMBC_OK;
    bool merges = present && present->record.store_id == record->store_id;
    if (merges) {
        struct table_spec spec = spec_to_match(table, present);
        merges = !validate_same_table("", &present->record.info.spec, &spec, NULL);
    }
    if (table->action != TABLE_REPLACE && (table->fresh ? present != NULL : !merges))
        return FAIL(error, EMBC_CONFLICT, "table \"%s\" was %s during the import",
                    record->info.name, table->fresh ? "declared" : "dropped, replaced or altered");
    table->counted &= table->fresh || tables->changes == tables->model->changes;
    if (!table->counted)
        TRY(begin_count(table, merges ? present : NULL, error));
    tables->needs_view |= table->uncounted;
    return EMBC_OK;
}

embc_status staged_tables_match(struct staged_tables *tables, bool drop_others, embc_error *error) {
    struct model *model = tables->model;
    for (uint32_t i = 0; drop_others && i < model->table_count; i++) {
        const struct table_info *info = &model->tables[i]->record.info;
        if (!is_staged(tables, info->name))
            TRY(staged_tables_append(tables, info, TABLE_DROP, NULL, error));
    }
    uint32_t table_count = model->table_count;
    for (struct staged_table *table = tables->items; table < tables->items + tables->count;
         table++) {
        TRY(match(tables, table, error));
        table_count += (table->action != TABLE_DROP) - (table->present != NULL);
    }
    TRY(model_check_table_count(model, table_count, error));
    tables->dropped = memory_new(tables->count, sizeof *tables->dropped);
    return tables->dropped ? EMBC_OK : FAIL_NO_MEMORY(error, "the list of tables");
}

embc_status staged_tables_count(struct staged_tables *tables, struct store_stage *stage,
                                struct store_view *view, embc_error *error) {
    for (struct staged_table *table = tables->items; table < tables->items + tables->count;
         table++) {
        if (table->uncounted)
            TRY(row_count_scan(&table->record, view, error));
        if (table->has_entries && !table->counted)
            TRY(stage_compare(stage, table->record.store_id, table->layout.row_bytes, count_entry,
                              &table->record, error));
        for (uint64_t i = 0; i < table->deletions; i++)
            row_count_delete(&table->record);
    }
    return EMBC_OK;
}

/* If so it keeps its id, and with that the handles, tickets and prefetches of its clients. */
static bool can_stay(const struct table *present, const struct table_spec *spec) {
    struct table_spec altered = with_retention(&present->record.info.spec, retention_of(spec));
    return !validate_same_table("", &altered, spec, NULL);
}

embc_status staged_tables_add(struct staged_tables *tables, embc_error *error) {
    for (struct staged_table *table = tables->items; table < tables->items + tables->count;
         table++) {
        struct table_info *info = &table->record.info;
        if (table->action == TABLE_DROP)
            continue;
        if (table->present && can_stay(table->present, &info->spec)) {
            table->present->replaced = table->fresh;
            continue;
        }
        struct table_spec first = first_spec(info);
        info->id = model_free_id(tables->model, info->name, &first);
        TRY(model_add_table(tables->model, &table->record, &table->added, error));
    }
    return EMBC_OK;
}

void staged_tables_apply(struct staged_tables *tables) {
    struct model *model = tables->model;
    bool in_sequence = history_skip_to(model, tables->sequence);
    for (struct staged_table *table = tables->items; table < tables->items + tables->count;
         table++) {
        struct table *present = table->present, *now = table->added;
        if (present && (table->fresh || table->action == TABLE_DROP))
            tables->dropped[tables->dropped_count++] = present->record.store_id;
        if (present_table_stays(table)) {
            struct table_record old = present->record;
            present->record = table->record;
            present->record.info.id = old.info.id;
            table->record = old;
            now = present;
        }
        if (!now)
            continue;
        now->spilled |= table->has_entries;
        /* Other requests may have taken the numbers that its entries were given. */
        bool numbered = in_sequence &&
                        (!table->deletions ||
                         now->record.info.deletions == table->earlier_deletions + table->deletions);
        if (table->fresh || (table->has_entries && !numbered))
            history_lose_changes(now);
        else
            history_note_stamp(now, table->oldest_stamp);
        if (!fits_format_1(&now->record.info.spec) || now->record.info.altered ||
            now->record.info.deletions)
            model_need_format_2(model);
        model_report_expiry(now);
    }
    model->changes++;
}
