/* With max_rows, a first pass samples the newest keys, and their quantiles become the starts of
 * groups. A second pass counts. Both depend only on the entries that are alive. */
#include "daemon/model/row_scan.h"

#include "daemon/model/row_count.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>

enum {
    BOUND_SAMPLES = 64 * BOUND_GROUPS, /* that stand for max_rows keys */
    KEPT_SAMPLES = BOUND_SAMPLES / 8 * 9,
    ENTRIES_PER_LOCK = 4096,
};

struct age_sample {
    uint32_t count;
    struct age ages[2 * KEPT_SAMPLES];
};

struct table_pass {
    struct table_record *record;
    const _Atomic bool *called_off;
    struct age_sample *samples; /* [COUNTED_KINDS] in the first pass; else NULL */
    uint64_t most_hash;         /* of a key that is sampled */
};

static int newest_first(const void *left, const void *right) {
    struct age a = *(const struct age *)left, b = *(const struct age *)right;
    return age_before(a, b) - age_before(b, a);
}

static void keep_newest(struct age_sample *sample) {
    qsort(sample->ages, sample->count, sizeof sample->ages[0], newest_first);
    sample->count = (uint32_t)min_u64(sample->count, KEPT_SAMPLES);
}

static void sample_entry(struct table_pass *pass, const struct stored_row *entry) {
    const struct expiry *expiry = &pass->record->info.expiry;
    uint64_t rank = key_rank(entry->key);
    bool counts =
        entry->size ? !entry_is_dead(expiry, entry) : entry_waiting_count(expiry, entry) > 0;
    if (!counts || key_rank(rank) > pass->most_hash)
        return;
    struct age_sample *sample = &pass->samples[entry->size ? COUNTED_ROWS : COUNTED_WAITING];
    sample->ages[sample->count++] = (struct age){entry->stamp, rank};
    if (sample->count == COUNT_OF(sample->ages))
        keep_newest(sample);
}

static embc_status visit_some(struct table_pass *pass, struct store_view *view, bool *finished,
                              embc_error *error) {
    for (uint32_t i = 0; i < ENTRIES_PER_LOCK && !*finished; i++) {
        struct stored_row entry;
        TRY(view_next(view, &entry, error));
        *finished = !entry.table;
        if (entry.table && pass->samples)
            sample_entry(pass, &entry);
        else if (entry.table)
            row_count_add(pass->record, &entry);
    }
    return EMBC_OK;
}

static embc_status visit_all(struct table_pass *pass, struct store_view *view, embc_error *error) {
    view_lock(view);
    embc_status status = view_seek(view, pass->record->store_id, error);
    view_unlock(view);
    for (bool finished = false; status == EMBC_OK && !finished;) {
        if (pass->called_off && *pass->called_off)
            return FAIL(error, EMBC_INTERRUPTED, "the count was called off");
        view_lock(view);
        status = visit_some(pass, view, &finished, error);
        view_unlock(view);
    }
    return status;
}

/* Adds a start at every `stride`th of the sampled ages to those of the grid. */
static bool split_groups(struct age_groups **groups, struct age_sample *sample, uint32_t stride) {
    const struct age_groups *grid = *groups;
    struct age_groups *split = age_groups_create(grid->capacity);
    if (!split)
        return false;
    split->items[0] = grid->items[0];
    uint32_t line = 1;
    for (uint32_t at = sample->count / stride * stride; at; at -= stride) {
        while (line < grid->count && age_before(grid->items[line].start, sample->ages[at - 1]))
            age_groups_append(split, grid->items[line++].start);
        age_groups_append(split, sample->ages[at - 1]);
    }
    while (line < grid->count)
        age_groups_append(split, grid->items[line++].start);
    free(*groups);
    *groups = split;
    return true;
}

static embc_status choose_groups(struct table_pass pass, struct store_view *view,
                                 embc_error *error) {
    struct table_record *record = pass.record;
    uint64_t bound = record->info.spec.max_rows;
    pass.most_hash = bound > BOUND_SAMPLES ? UINT64_MAX / bound * BOUND_SAMPLES : UINT64_MAX;
    pass.samples = memory_new(COUNTED_KINDS, sizeof *pass.samples);
    if (!pass.samples)
        return FAIL_NO_MEMORY(error, "counting a table's rows");
    embc_status status = visit_all(&pass, view, error);
    uint32_t stride = (uint32_t)divide_up(min_u64(bound, BOUND_SAMPLES), BOUND_GROUPS);
    for (enum counted kind = 0; status == EMBC_OK && kind < COUNTED_KINDS; kind++) {
        keep_newest(&pass.samples[kind]);
        pass.samples[kind].count =
            (uint32_t)min_u64(pass.samples[kind].count, stride * (BOUND_GROUPS / 8 * 9));
        if (record->groups[kind] &&
            !split_groups(&record->groups[kind], &pass.samples[kind], stride))
            status = FAIL_NO_MEMORY(error, "counting a table's rows");
    }
    free(pass.samples);
    return status;
}

embc_status row_count_rebuild(struct table_record *record, struct store_view *view,
                              const _Atomic bool *called_off, embc_error *error) {
    struct table_pass pass = {record, .called_off = called_off};
    row_count_free(record);
    record->info.rows = record->info.waiting = 0;
    if (!row_count_start(record))
        return FAIL_NO_MEMORY(error, "counting a table's rows");
    if (record->info.spec.max_rows)
        TRY(choose_groups(pass, view, error));
    return visit_all(&pass, view, error);
}

embc_status row_count_scan(struct table_record *record, struct store_view *view,
                           embc_error *error) {
    return visit_all(&(struct table_pass){.record = record}, view, error);
}
