/* Dealing the cache's budget out to classes, and their slots to rows. cache.h has the terms. */
#ifndef EMBC_PAGES_H
#define EMBC_PAGES_H

#include "daemon/cache/cache.h"

/* The page size that a cache of this size starts with. */
uint32_t page_bytes_for(uint64_t cache_bytes);

/* The page size after a resize. It is kept while it is near enough, since a change empties the
 * cache. */
uint32_t page_bytes_after_resize(const struct cache *, uint64_t cache_bytes);

/* The pages that this many rows of one size take. */
uint64_t pages_for_rows(uint32_t page_bytes, uint32_t slot_bytes, uint64_t rows);

/* Prepares for a resize to this many pages. False when out of memory. */
bool pages_reserve(struct cache *, uint32_t page_count);
/* Pages that go must be free, and all must be if the page size changes. */
void pages_resize(struct cache *, uint32_t page_bytes, uint32_t page_count);
void pages_free(struct cache *);
bool pages_reserve_chunks(struct cache *, uint32_t more);

struct row_class *pages_class(struct cache *, uint32_t slot_bytes);

/* The first of `count` adjacent free pages, or NO_PAGE. */
uint32_t pages_find_free(struct cache *, uint32_t count);

/* Gives a class the free pages from `first` on, as one span, and then other free pages while it has
 * gained under `slots` slots. False when out of memory. */
bool pages_add_spans(struct cache *, struct row_class *, uint32_t first, uint64_t slots);
/* Frees the pages of a span that holds no row. */
void pages_remove_span(struct cache *, uint32_t first);

static inline struct row_class *pages_owner(const struct cache *cache, uint32_t first) {
    return &cache->classes[cache->chunks[cache->pages[first].chunk].class_number];
}

/* Any thread may call, while none takes slots. */
void pages_return_slots(struct cache *, struct row_class *, const uint32_t *slots, uint32_t count);

#endif
