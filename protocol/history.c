#include "protocol/history.h"

#include "protocol/cursor.h"
#include "protocol/limits.h"

#include <stdlib.h>

bool lineage_includes(const struct lineage *lineage, struct position position) {
    for (uint32_t i = 0; i < lineage->branch_count; i++)
        if (lineage->branches[i].history == position.history)
            return position.sequence <= lineage->branches[i].sequence;
    return false;
}

static void position_fields(struct cursor *c, void *item) {
    struct position *position = item;
    cursor_u64(c, &position->history);
    cursor_u64(c, &position->sequence);
}

static void linked_table_fields(struct cursor *c, void *item) {
    struct linked_table *table = item;
    cursor_text(c, "a table's name", table->name, sizeof table->name);
    cursor_u32(c, &table->serial);
    cursor_u64(c, &table->step);
    cursor_u64(c, &table->deletions);
    cursor_u64(c, &table->backdated);
}

void lineage_fields(struct cursor *c, struct lineage *lineage) {
    cursor_u64(c, &lineage->source);
    cursor_array(c, &lineage->branch_count, &lineage->branches, sizeof *lineage->branches, 16,
                 position_fields);
    cursor_array(c, &lineage->table_count, &lineage->tables, sizeof *lineage->tables, 30,
                 linked_table_fields);
}

void lineage_free(struct lineage *lineage) {
    free(lineage->branches);
    free(lineage->tables);
    *lineage = (struct lineage){0};
}

static void age_fields(struct cursor *c, void *item) {
    struct age *age = item;
    cursor_u64(c, &age->stamp);
    cursor_u64(c, &age->rank);
}

void group_starts_fields(struct cursor *c, struct group_starts *starts) {
    for (int kind = 0; kind < 2; kind++)
        cursor_array(c, &starts->counts[kind], &starts->ages[kind], sizeof(struct age), 16,
                     age_fields);
}

void group_starts_free(struct group_starts *starts) {
    free(starts->ages[0]);
    free(starts->ages[1]);
    *starts = (struct group_starts){0};
}

uint64_t mark_table(const char *name) {
    uint64_t hash = 0xcbf29ce484222325;
    for (; *name; name++)
        hash = (hash ^ (uint8_t)*name) * 0x100000001b3;
    return hash | 1;
}

struct import_mark *import_marks_find(const struct import_marks *marks, uint64_t source,
                                      uint64_t table) {
    for (uint32_t i = 0; i < marks->count; i++)
        if (marks->items[i].source == source && marks->items[i].table == table)
            return &marks->items[i];
    return NULL;
}

static void mark_fields(struct cursor *c, void *item) {
    struct import_mark *mark = item;
    cursor_u64(c, &mark->source);
    cursor_u64(c, &mark->table);
    position_fields(c, &mark->position);
    cursor_u64(c, &mark->step);
    cursor_u32(c, &mark->flags);
    cursor_u64(c, &mark->key);
}

void import_marks_fields(struct cursor *c, struct import_marks *marks) {
    cursor_array(c, &marks->count, &marks->items, sizeof *marks->items, 52, mark_fields);
    if (marks->count > MAX_IMPORT_MARKS)
        CURSOR_FAIL(c, EMBC_LIMIT,
                    "a model knows what it imported for %d tables and sources at most",
                    MAX_IMPORT_MARKS);
}
