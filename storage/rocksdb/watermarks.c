#include "storage/rocksdb/watermarks.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <stdlib.h>
#include <string.h>

/* A binary search for the index that the table has, or would be inserted at. */
static size_t place_of(const struct watermarks *watermarks, uint32_t table) {
    size_t low = 0, high = watermarks->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (watermarks->items[middle].table < table)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const struct expiry *watermarks_get(const struct watermarks *watermarks, uint32_t table) {
    static const struct expiry none;
    size_t at = place_of(watermarks, table);
    return at < watermarks->count && watermarks->items[at].table == table
               ? &watermarks->items[at].expiry
               : &none;
}

bool watermarks_cover(const struct watermarks *watermarks, uint32_t first, uint32_t last) {
    size_t at = place_of(watermarks, first);
    return at < watermarks->count && watermarks->items[at].table <= last;
}

bool watermarks_raise(struct watermarks *watermarks, uint32_t table, struct expiry to) {
    size_t at = place_of(watermarks, table);
    if (at == watermarks->count || watermarks->items[at].table != table) {
        struct table_watermark *items =
            memory_resize(watermarks->items, watermarks->count + 1, sizeof *items);
        if (!items)
            return false;
        memmove(items + at + 1, items + at, (watermarks->count++ - at) * sizeof *items);
        items[at] = (struct table_watermark){.table = table};
        watermarks->items = items;
        watermarks->version++;
    }
    struct expiry *now = &watermarks->items[at].expiry;
    to = (struct expiry){age_max(now->rows, to.rows), age_max(now->waiting, to.waiting),
                         max_u64(now->deletions, to.deletions)};
    watermarks->version += memcmp(now, &to, sizeof to) != 0;
    *now = to;
    return true;
}

bool watermarks_copy(struct watermarks *to, const struct watermarks *from) {
    *to = (struct watermarks){memory_new(from->count, sizeof *from->items), 0, from->version};
    if (to->items && from->count)
        memcpy(to->items, from->items, (to->count = from->count) * sizeof *from->items);
    return to->items != NULL;
}

void watermarks_free(struct watermarks *watermarks) {
    free(watermarks->items);
    *watermarks = (struct watermarks){0};
}
