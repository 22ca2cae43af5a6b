/* The cache of hash index pages, for all models under one budget (storage.index_size). It evicts
 * by CLOCK, and its memory becomes resident only as pages come in. Any thread may call. */
#ifndef EMBC_STORAGE_SST_INDEX_CACHE_H
#define EMBC_STORAGE_SST_INDEX_CACHE_H

#include "storage/sst/hash_index.h"

struct index_cache;

/* Returns NULL when out of memory. */
struct index_cache *index_cache_create(uint64_t bytes);
void index_cache_destroy(struct index_cache *);
uint64_t index_cache_used_bytes(const struct index_cache *);

/* Pages are cached by id. This reserves consecutive ids for the pages of one hash index, and
 * returns the first. No id is ever given out twice. */
uint64_t index_cache_reserve_ids(struct index_cache *, uint32_t page_count);

/* Call index_cache_find() between these two, and use the pages that it gives only until the second.
 * In between, the thread must not add or forget pages, which takes the write lock. */
void index_cache_read_lock(struct index_cache *);
void index_cache_read_unlock(struct index_cache *);
/* Sets each of `pages` to the page with that id, or to NULL if it is not cached. */
void index_cache_find(struct index_cache *, const uint64_t *ids, size_t count,
                      const struct index_page **pages);

/* Copies a page in, unless it is cached already. */
void index_cache_add(struct index_cache *, uint64_t id, const struct index_page *);
void index_cache_forget(struct index_cache *, uint64_t first_id, uint32_t page_count);

#endif
