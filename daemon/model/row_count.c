#include "daemon/model/row_count.h"

#include "protocol/base/util.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_SLICES = 2 * BOUND_GROUPS }; /* that one step's keys are split into, by rank */

static uint64_t *total_of(struct table_record *record, enum counted kind) {
    return kind == COUNTED_ROWS ? &record->info.rows : &record->info.waiting;
}

static struct age *watermark_of(struct table_record *record, enum counted kind) {
    return kind == COUNTED_ROWS ? &record->info.expiry.rows : &record->info.expiry.waiting;
}

uint64_t oldest_live_stamp(const struct table_spec *spec, uint64_t step) {
    return spec->ttl_steps && step >= spec->ttl_steps ? step - spec->ttl_steps + 1 : 0;
}

/* ---- A record's groups ---- */

/* Starts a group at each line of the grid, from the one at or below `stamp` up to the step count.
 */
static void draw_grid(const struct table_info *table, struct age_groups *groups, uint64_t stamp) {
    uint64_t grid = grid_of(&table->spec);
    if (!grid)
        return;
    stamp = max_u64(stamp, groups->items[groups->count - 1].start.stamp);
    for (stamp -= stamp % grid; stamp <= table->step; stamp += grid)
        age_groups_append(groups, (struct age){stamp, 0});
}

/* max_rows needs twice BOUND_GROUPS for older keys, and the slices of two steps. They may outlast
 * it when it is altered. */
static uint32_t capacity_for(const struct table_info *table) {
    uint32_t for_ttl = (uint32_t)min_u64(table->spec.ttl_steps, STAMP_GROUPS) + 4;
    return for_ttl + (table->spec.max_rows || table->altered ? 7 * BOUND_GROUPS : 0);
}

bool row_count_start(struct table_record *record) {
    const struct table_info *table = &record->info;
    if (!table->spec.ttl_steps && !table->spec.max_rows)
        return true;
    struct age oldest = {oldest_live_stamp(&table->spec, table->step), 0};
    /* An altered ttl_steps applies only from the next step. */
    for (enum counted kind = 0; !table->altered && kind < COUNTED_KINDS; kind++)
        *watermark_of(record, kind) = age_max(*watermark_of(record, kind), oldest);
    bool can_wait = table->spec.admit_after || table->altered;
    for (enum counted kind = 0; kind < (can_wait ? COUNTED_KINDS : 1); kind++) {
        struct age_groups *groups = record->groups[kind] = age_groups_create(capacity_for(table));
        if (!groups) {
            row_count_free(record);
            return false;
        }
        draw_grid(table, groups, oldest.stamp);
        age_groups_drop_below(groups, *watermark_of(record, kind));
    }
    return true;
}

bool row_count_inherit(struct table_record *record, const struct table_record *from) {
    if (!row_count_start(record))
        return false;
    for (enum counted kind = 0; kind < COUNTED_KINDS; kind++) {
        struct age_groups *groups = record->groups[kind];
        if (groups && from->groups[kind]) {
            groups->count = from->groups[kind]->count;
            memcpy(groups->items, from->groups[kind]->items,
                   groups->count * sizeof groups->items[0]);
        }
    }
    return true;
}

void row_count_free(struct table_record *record) {
    for (enum counted kind = 0; kind < COUNTED_KINDS; kind++) {
        free(record->groups[kind]);
        record->groups[kind] = NULL;
    }
}

/* ---- Counting ---- */

void count_changes_begin(struct count_changes *changes, struct table_record *record) {
    changes->record = record;
    for (enum counted kind = 0; kind < COUNTED_KINDS; kind++) {
        changes->totals[kind] = 0;
        if (record->groups[kind])
            memset(changes->by_group[kind], 0, record->groups[kind]->count * sizeof(int32_t));
    }
}

void count_changes_add(struct count_changes *changes, enum counted kind, uint64_t key,
                       uint64_t stamp, int32_t amount) {
    const struct age_groups *groups = changes->record->groups[kind];
    if (age_is_below(key, stamp, *watermark_of(changes->record, kind)))
        return;
    changes->totals[kind] += amount;
    if (groups)
        changes->by_group[kind][age_groups_find(groups, key, stamp)] += amount;
}

/* A plain table's groups are just the cells of the grid, so they need no search. */
void count_changes_renew(struct count_changes *changes, const uint64_t *stamps, uint32_t count,
                         uint32_t added) {
    const struct age_groups *groups = changes->record->groups[COUNTED_ROWS];
    changes->totals[COUNTED_ROWS] += (int64_t)added - count;
    if (!groups)
        return;
    uint64_t grid = max_u64(grid_of(&changes->record->info.spec), 1), last = groups->count - 1;
    uint64_t newest = groups->items[last].start.stamp + grid - 1;
    int32_t *by_group = changes->by_group[COUNTED_ROWS];
    for (uint32_t i = 0; i < count; i++)
        by_group[last - min_u64((newest - stamps[i]) / grid, last)]--;
    by_group[last] += (int32_t)added;
}

void count_changes_apply(const struct count_changes *changes) {
    for (enum counted kind = 0; kind < COUNTED_KINDS; kind++) {
        struct age_groups *groups = changes->record->groups[kind];
        for (uint32_t i = 0; groups && i < groups->count; i++)
            if (changes->by_group[kind][i])
                shared_add(&groups->items[i].size, (uint64_t)(int64_t)changes->by_group[kind][i]);
        if (changes->totals[kind])
            shared_add(total_of(changes->record, kind), (uint64_t)changes->totals[kind]);
    }
}

static void count_entry(struct table_record *record, const struct stored_row *entry,
                        uint64_t amount) {
    enum counted kind = entry->size ? COUNTED_ROWS : COUNTED_WAITING;
    struct age_groups *groups = record->groups[kind];
    if ((!entry->size && !entry->absence.count) ||
        age_is_below(entry->key, entry->stamp, *watermark_of(record, kind)))
        return;
    *total_of(record, kind) += amount;
    if (groups)
        groups->items[age_groups_find(groups, entry->key, entry->stamp)].size += amount;
}

void row_count_add(struct table_record *record, const struct stored_row *entry) {
    count_entry(record, entry, 1);
}

void row_count_remove(struct table_record *record, const struct stored_row *entry) {
    count_entry(record, entry, UINT64_MAX);
}

/* With more deletions than rows, an export of all would be smaller than a delta. */
uint64_t row_count_delete(struct table_record *record) {
    struct table_info *table = &record->info;
    uint64_t kept = min_u64(max_u64(table->rows, FEWEST_DELETIONS), ++table->deletions);
    table->expiry.deletions = max_u64(table->expiry.deletions, table->deletions - kept);
    return table->deletions;
}

/* ---- Steps ---- */

void row_count_open_step(struct table_record *record, uint32_t keys) {
    struct table_info *table = &record->info;
    uint64_t bound = table->spec.max_rows;
    uint64_t slices = bound ? min_u64((uint64_t)keys * BOUND_GROUPS / bound + 1, MOST_SLICES) : 0;
    table->step++;
    for (enum counted kind = 0; kind < COUNTED_KINDS && record->groups[kind]; kind++) {
        draw_grid(table, record->groups[kind], table->step);
        for (uint64_t i = 0; i < slices; i++)
            age_groups_append(record->groups[kind],
                              (struct age){table->step, UINT64_MAX / slices * i});
    }
}

/* Returns how many keys have left the count. */
static uint64_t raise_watermark(struct table_record *record, enum counted kind, struct age to) {
    struct age *watermark = watermark_of(record, kind);
    *watermark = age_max(*watermark, to);
    uint64_t gone =
        record->groups[kind] ? age_groups_drop_below(record->groups[kind], *watermark) : 0;
    *total_of(record, kind) -= gone;
    return gone;
}

/* The lowest start of a group from which no more than max_rows keys stay, or else that of the
 * step's own keys. */
static struct age bound_of(const struct table_info *table, const struct age_groups *groups,
                           uint64_t total) {
    uint32_t first = 0;
    while (total > table->spec.max_rows && first + 1 < groups->count &&
           !age_before((struct age){table->step, 0}, groups->items[first + 1].start))
        total -= groups->items[first++].size;
    return first ? groups->items[first].start : (struct age){0};
}

uint64_t row_count_close_step(struct table_record *record) {
    const struct table_info *table = &record->info;
    uint64_t rows = table->rows;
    for (enum counted kind = 0; kind < COUNTED_KINDS; kind++) {
        struct age_groups *groups = record->groups[kind];
        raise_watermark(record, kind,
                        (struct age){oldest_live_stamp(&table->spec, table->step), 0});
        if (!groups || !table->spec.max_rows)
            continue;
        raise_watermark(record, kind, bound_of(table, groups, *total_of(record, kind)));
        age_groups_merge(groups, max_u64(table->spec.max_rows / BOUND_GROUPS, 1),
                         grid_of(&table->spec));
    }
    return rows - table->rows;
}

/* The groups that expire go before the new ones come, so that there is room for those. */
uint64_t row_count_advance(struct table_record *record, uint64_t step) {
    struct table_info *table = &record->info;
    uint64_t rows = table->rows, grid = grid_of(&table->spec);
    uint64_t oldest = oldest_live_stamp(&table->spec, step);
    table->step = step;
    for (enum counted kind = 0; grid && kind < COUNTED_KINDS; kind++) {
        struct age_groups *groups = record->groups[kind];
        if (groups)
            age_groups_append(groups, (struct age){oldest - oldest % grid, 0});
        raise_watermark(record, kind, (struct age){oldest, 0});
        if (groups)
            draw_grid(table, groups, oldest);
    }
    return rows - table->rows;
}

/* A step only moves keys into its own groups. So the keys from a group's start on are afterwards at
 * least what they are now, and at most `keys` more. */
bool row_count_is_too_coarse(const struct table_record *record, uint32_t keys,
                             const uint32_t own[COUNTED_KINDS]) {
    uint64_t bound = record->info.spec.max_rows, slack = max_u64(bound / 12, 4);
    for (enum counted kind = 0; bound && kind < COUNTED_KINDS && record->groups[kind]; kind++) {
        const struct age_groups *groups = record->groups[kind];
        uint64_t left = kind == COUNTED_ROWS ? record->info.rows : record->info.waiting;
        for (uint32_t i = 0; i < groups->count && left + keys > bound; i++) {
            left -= groups->items[i].size;
            if (groups->items[i].size > slack && max_u64(left, own[kind]) + slack < bound)
                return true;
        }
    }
    return false;
}
