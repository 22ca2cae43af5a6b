/* Making room in a tier: which rows go, and which class gives up pages to which.
 * It is CLOCK with a sampled threshold. A random sample of ranks (policy.h) gives a threshold that
 * about a sixteenth of the rows are under. A hand then sweeps over the slots, and takes those.
 * Pinned and loading rows never go, and reserved ones go last. A call that cannot finish keeps what
 * it has freed, so calling again carries on. */
#ifndef EMBC_EVICT_H
#define EMBC_EVICT_H

#include "daemon/cache/cache.h"

enum room {
    ROOM_MADE,
    ROOM_LATER, /* a victim has nowhere to go yet */
    ROOM_NONE,  /* what is in the way may not be evicted */
    ROOM_NO_MEMORY,
};

struct evictor {
    /* Saves a victim, just before it is dropped. It returns false if the row has nowhere to go yet,
     * and must not change any cache. */
    bool (*release)(void *context, uint32_t slot);
    void *context;
    bool keep_reserved; /* reserved rows may not go either */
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
enum room evict_for_request(struct cache *, const struct evictor *);

/* Empties and frees every span that reaches `first_page` or beyond. */
enum room evict_pages_from(struct cache *, uint32_t first_page, const struct evictor *);

#endif
