#include "daemon/model/regroup.h"

#include "daemon/model/row_count.h"

static struct age watermark_of(const struct table_info *table, enum counted kind) {
    return kind == COUNTED_ROWS ? table->expiry.rows : table->expiry.waiting;
}

static uint64_t total_of(const struct table_info *table, enum counted kind) {
    return kind == COUNTED_ROWS ? table->rows : table->waiting;
}

void regroup_start(struct table_record *record, const struct group_starts *starts) {
    for (enum counted kind = 0; kind < COUNTED_KINDS; kind++) {
        struct age_groups *groups = record->groups[kind];
        if (!groups || !starts->counts[kind])
            continue;
        groups->count = 1;
        groups->items[0] = (struct age_group){0};
        for (uint32_t i = 0; i < starts->counts[kind]; i++) {
            struct age start = starts->ages[kind][i];
            if (start.stamp > record->info.step)
                break;
            if (i)
                age_groups_append(groups, start);
            else
                groups->items[0].start = start;
        }
        age_groups_drop_below(groups, watermark_of(&record->info, kind));
    }
}

/* Whether each of the earlier groups has all of its keys on one side of this age. */
static bool splits_none(const struct table_record *earlier, enum counted kind, struct age age) {
    const struct age_groups *groups = earlier->groups[kind];
    if (age.stamp > earlier->info.step || !age_before(watermark_of(&earlier->info, kind), age))
        return true;
    for (uint32_t i = 1; groups && i < groups->count; i++)
        if (!age_before(groups->items[i].start, age))
            return !age_before(age, groups->items[i].start);
    return false;
}

/* A long ttl_steps may leave its watermark within a group; see row_count.h. */
static bool can_regroup(const struct table_record *record, const struct table_record *earlier,
                        enum counted kind) {
    const struct table_info *table = &record->info;
    const struct age_groups *groups = record->groups[kind];
    struct age watermark = watermark_of(table, kind);
    struct age by_ttl = {oldest_live_stamp(&table->spec, table->step), 0};
    if (!total_of(&earlier->info, kind))
        return true;
    for (uint32_t i = 1; groups && i < groups->count; i++)
        if (!splits_none(earlier, kind, groups->items[i].start))
            return false;
    if (table->spec.ttl_steps != earlier->info.spec.ttl_steps)
        return false;
    return splits_none(earlier, kind, watermark) ||
           (table->spec.ttl_steps > STAMP_GROUPS && !age_before(by_ttl, watermark));
}

static uint64_t move_counts(struct table_record *record, const struct table_record *earlier,
                            enum counted kind) {
    const struct age_groups *from = earlier->groups[kind];
    struct age_groups *to = record->groups[kind];
    uint64_t total = 0;
    for (uint32_t i = 0, at = 0, count = from ? from->count : 1; i < count; i++) {
        struct age end =
            i + 1 < count ? from->items[i + 1].start : (struct age){earlier->info.step + 1, 0};
        if (!age_before(watermark_of(&record->info, kind), end))
            continue;
        uint64_t size = from ? from->items[i].size : total_of(&earlier->info, kind);
        while (to && at + 1 < to->count && age_before(to->items[at + 1].start, end))
            at++;
        if (to)
            to->items[at].size += size;
        total += size;
    }
    return total;
}

bool regroup_counts(struct table_record *record, const struct table_record *earlier) {
    if (!can_regroup(record, earlier, COUNTED_ROWS) ||
        !can_regroup(record, earlier, COUNTED_WAITING))
        return false;
    record->info.rows = move_counts(record, earlier, COUNTED_ROWS);
    record->info.waiting = move_counts(record, earlier, COUNTED_WAITING);
    return true;
}
