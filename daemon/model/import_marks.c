#include "daemon/model/import_marks.h"

#include "protocol/base/memory.h"
#include "protocol/limits.h"

embc_status import_marks_prepare(struct import_marks *marks, const struct import_marks *expected,
                                 const struct import_marks *added, bool whole, embc_error *error) {
    for (uint32_t i = 0; i < expected->count; i++) {
        const struct import_mark *wanted = &expected->items[i];
        const struct import_mark *own = import_marks_find(marks, wanted->source, wanted->table);
        if (!own || !same_position(own->position, wanted->position) || own->step != wanted->step)
            return FAIL(error, EMBC_CONFLICT,
                        "the model has had another import from this source, or has lost a table, "
                        "since this import began");
    }
    uint32_t count = marks->count;
    for (uint32_t i = 0; i < added->count; i++)
        count += !import_marks_find(marks, added->items[i].source, added->items[i].table);
    if (count > MAX_IMPORT_MARKS && !whole)
        return FAIL(error, EMBC_LIMIT,
                    "a model may have imported %d tables at most, counted once for each source; "
                    "import with replace",
                    MAX_IMPORT_MARKS);
    struct import_mark *items = memory_resize(marks->items, count + 1, sizeof *items);
    if (!items)
        return FAIL_NO_MEMORY(error, "an import");
    marks->items = items;
    return EMBC_OK;
}

void import_marks_add(struct import_marks *marks, const struct import_marks *added) {
    for (uint32_t i = 0; i < added->count; i++) {
        const struct import_mark *mark = &added->items[i];
        struct import_mark *own = import_marks_find(marks, mark->source, mark->table);
        *(own ? own : &marks->items[marks->count++]) = *mark;
    }
}

void import_marks_drop(struct import_marks *marks, const char *name) {
    uint64_t table = mark_table(name);
    uint32_t kept = 0;
    for (uint32_t i = 0; i < marks->count; i++)
        if (marks->items[i].table != table)
            marks->items[kept++] = marks->items[i];
    marks->count = kept;
}
