#include "daemon/model/age_groups.h"

#include "protocol/base/memory.h"

#include <string.h>

struct age_groups *age_groups_create(uint32_t capacity) {
    struct age_groups *groups = memory_new(1, sizeof *groups + capacity * sizeof groups->items[0]);
    if (groups)
        *groups = (struct age_groups){.count = 1, .capacity = capacity};
    return groups;
}

void age_groups_append(struct age_groups *groups, struct age start) {
    if (groups->count < groups->capacity &&
        age_before(groups->items[groups->count - 1].start, start))
        groups->items[groups->count++] = (struct age_group){start, 0};
}

uint64_t age_groups_drop_below(struct age_groups *groups, struct age watermark) {
    uint64_t size = 0;
    uint32_t dropped = 0;
    while (dropped + 1 < groups->count && !age_before(watermark, groups->items[dropped + 1].start))
        size += groups->items[dropped++].size;
    groups->count -= dropped;
    if (dropped)
        memmove(groups->items, groups->items + dropped, groups->count * sizeof groups->items[0]);
    return size;
}

void age_groups_merge(struct age_groups *groups, uint64_t most, uint64_t grid) {
    struct age_group *last = groups->items;
    for (uint32_t i = 1; i < groups->count; i++) {
        struct age_group next = groups->items[i];
        bool on_grid = grid && !next.start.rank && next.start.stamp % grid == 0;
        if (on_grid || last->size + next.size > most)
            *++last = next;
        else
            last->size += next.size;
    }
    groups->count = (uint32_t)(last - groups->items) + 1;
}
