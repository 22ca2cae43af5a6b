/* A histogram of keys by age, which tells how many expire when a watermark rises. A group has the
 * keys from its start up to the next group's. Its size is exact, whatever the cache holds. */
#ifndef EMBC_AGE_GROUPS_H
#define EMBC_AGE_GROUPS_H

#include "protocol/base/expiry.h"

struct age_group {
    struct age start;
    uint64_t size;
};

struct age_groups {
    uint32_t count; /* 1 or more */
    uint32_t capacity;
    struct age_group items[]; /* oldest first */
};

/* One empty group, for all ages. NULL when out of memory. Release it with free(). */
struct age_groups *age_groups_create(uint32_t capacity);

/* The group that has this key. The first one stands for all that are older, too. */
static inline uint32_t age_groups_find(const struct age_groups *groups, uint64_t key,
                                       uint64_t stamp) {
    __extension__ typedef unsigned __int128 wide;
    wide age = (wide)stamp << 64 | key_rank(key);
    uint32_t at = 0;
    for (uint32_t left = groups->count; left > 1; left -= left / 2) {
        struct age start = groups->items[at + left / 2].start;
        at += ((wide)start.stamp << 64 | start.rank) <= age ? left / 2 : 0;
    }
    return at;
}

/* Starts a new, empty group, unless the newest starts there or later, or there is no room. */
void age_groups_append(struct age_groups *, struct age start);

/* Removes the groups that lie wholly below the watermark, and returns the sum of their sizes. */
uint64_t age_groups_drop_below(struct age_groups *, struct age watermark);

/* Joins neighbours that have `most` keys or fewer together. Unless `grid` is 0, a group stays apart
 * if it starts at the first rank of a stamp that is a multiple of that. */
void age_groups_merge(struct age_groups *, uint64_t most, uint64_t grid);

#endif
