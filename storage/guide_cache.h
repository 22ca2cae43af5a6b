/* The pages of guides that are in RAM, for all models, under one budget. Memory is touched only as
 * pages come in. When it is all used, a page that has not been found lately makes way. Any thread
 * may call. */
#ifndef EMBC_STORAGE_GUIDE_CACHE_H
#define EMBC_STORAGE_GUIDE_CACHE_H

#include "storage/guide.h"

struct guide_cache;

/* NULL when out of memory. */
struct guide_cache *guide_cache_create(uint64_t bytes);
void guide_cache_destroy(struct guide_cache *);
uint64_t guide_cache_used_bytes(const struct guide_cache *);

/* Gives numbers to a guide's pages, which no others ever have, and returns the first. */
uint64_t guide_cache_number(struct guide_cache *, uint32_t page_count);

/* Pages are found between these two, and stay until the second. The thread makes no other call
 * here meanwhile. */
void guide_cache_enter(struct guide_cache *);
void guide_cache_leave(struct guide_cache *);
/* Gives NULL for a page that is not here. */
void guide_cache_find(struct guide_cache *, const uint64_t *numbers, size_t count,
                      const struct guide_page **pages);

void guide_cache_add(struct guide_cache *, uint64_t number, const struct guide_page *);
void guide_cache_forget(struct guide_cache *, uint64_t first, uint32_t page_count);

#endif
