/* Making room in a tier: which rows go, and which class gives up pages to which.
 * It only chooses. The caller drops the victims, or as many of them as it can, and asks again. */
#ifndef EMBC_EVICT_H
#define EMBC_EVICT_H

#include "daemon/cache/victims.h"

enum room {
    ROOM_MADE,
    ROOM_VICTIMS, /* drop these, of which there may be none, and call again */
    ROOM_NONE,    /* what is in the way may not be evicted */
    ROOM_NO_MEMORY,
};

/* Describe a request to the cache with evict_begin(), and then evict_want() for each of its tables:
 * it has `rows` rows of this size, of which `missing` need a slot. The calls below are about the
 * request that was described last. */
void evict_begin(struct cache *);
void evict_want(struct cache *, uint32_t slot_bytes, uint64_t rows, uint64_t missing);

/* Whether the request would fit if the cache were empty, and if not, a size at which it would. */
bool evict_fits(const struct cache *);
uint64_t evict_size_needed(const struct cache *);

/* Frees a slot for each missing row. */
enum room evict_for_request(struct cache *, struct victims *);

/* Empties and frees every span that reaches `first_page` or beyond. */
enum room evict_pages_from(struct cache *, uint32_t first_page, struct victims *);

#endif
