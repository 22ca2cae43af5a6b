#include "daemon/cache/evict.h"

#include "daemon/cache/pages.h"
#include "protocol/base/util.h"

enum { SPAN_CANDIDATES = 4 };

static struct row_class *used_class(const struct cache *cache, uint32_t i) {
    return &cache->classes[cache->used_classes[i]];
}

void evict_begin(struct cache *cache) {
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        struct row_class *class = used_class(cache, i);
        /* Fading, so that a class which is no longer used ends up with nothing. */
        class->last_needed = max_u64(class->needed, class->last_needed * 15 / 16);
        class->needed = class->wanted = 0;
    }
    cache->measured = false;
}

void evict_want(struct cache *cache, uint32_t slot_bytes, uint64_t rows, uint64_t missing) {
    struct row_class *class = pages_class(cache, slot_bytes);
    class->needed += rows;
    class->wanted += missing;
}

static uint64_t bytes_needed(const struct cache *cache, uint32_t page_bytes) {
    uint64_t pages = 0;
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        const struct row_class *class = used_class(cache, i);
        pages += pages_for_rows(page_bytes, class->slot_bytes, class->needed);
    }
    return pages * page_bytes;
}

bool evict_fits(const struct cache *cache) {
    return bytes_needed(cache, cache->page_bytes) <=
           (uint64_t)cache->page_count * cache->page_bytes;
}

uint64_t evict_size_needed(const struct cache *cache) {
    /* The cache's size decides its page size, which decides how much is wasted. The answer must
     * hold whether the new size comes with a restart or with a reload.  */
    for (uint64_t size = bytes_needed(cache, cache->page_bytes);;) {
        size = round_up(size, size > GIB ? GIB / 2 : MIB);
        uint64_t needed = max_u64(bytes_needed(cache, page_bytes_for(size)),
                                  bytes_needed(cache, page_bytes_after_resize(cache, size)));
        if (needed <= size)
            return size;
        size = needed;
    }
}

/* ---- Emptying pages ---- */

/* Frees the span if it is empty, and else lists its rows. */
static enum room empty_span(struct cache *cache, uint32_t first, struct victims *victims) {
    uint32_t most = victims_begin(victims, pages_owner(cache, first));
    for (uint32_t at = cache->pages[first].chunk; at != NO_CHUNK; at = cache->chunks[at].sibling) {
        for (uint32_t i = 0; i < cache->chunks[at].slot_count; i++) {
            const struct slot *row = &cache->slots[at * CHUNK_SLOTS + i];
            if (!row->table)
                continue;
            if (rank_of(cache->ranking, cache->rules, row) == RANK_HELD)
                return ROOM_NONE;
            if (victims->count < most)
                victims->slots[victims->count++] = at * CHUNK_SLOTS + i;
        }
    }
    if (victims->count)
        return ROOM_VICTIMS;
    pages_remove_span(cache, first);
    return ROOM_MADE;
}

static enum room empty_pages(struct cache *cache, uint32_t first, uint32_t end,
                             struct victims *victims) {
    for (uint32_t page = first; page < end; page++) {
        uint32_t span = cache->pages[page].span;
        enum room room = span == NO_PAGE ? ROOM_MADE : empty_span(cache, span, victims);
        if (room != ROOM_MADE)
            return room;
    }
    return ROOM_MADE;
}

enum room evict_pages_from(struct cache *cache, uint32_t first_page, struct victims *victims) {
    cache->taker = NULL;
    for (uint32_t i = 0; first_page < cache->page_count && i < cache->used_class_count; i++) {
        victims_from_page(cache, used_class(cache, i), first_page, victims);
        if (victims->count)
            return ROOM_VICTIMS;
    }
    return empty_pages(cache, first_page, cache->page_count, victims);
}

/* ---- Moving pages between classes ---- */

/* Whether a class can lose spans and keep what the request needs; unless `forced`, also a margin
 * over what recent requests did, so that pages do not go back and forth. */
static bool can_give_up(const struct row_class *class, uint32_t spans, bool forced) {
    uint64_t keep = forced ? class->needed : 2 * max_u64(class->needed, class->last_needed);
    return class->slot_count >= keep + (uint64_t)spans * class->span_slots;
}

/* How many rows it costs to give `taker` the pages from `first` on, where a row above `threshold`
 * counts for much more than one below. UINT64_MAX if they cannot be had. */
static uint64_t window_cost(const struct cache *cache, const struct row_class *taker,
                            uint32_t first, int32_t threshold, bool forced) {
    if (first + taker->span_pages > cache->page_count)
        return UINT64_MAX;
    uint64_t cost = 0;
    uint32_t spans = 0;
    for (uint32_t page = first; page < first + taker->span_pages; page++) {
        uint32_t span = cache->pages[page].span;
        if (span == NO_PAGE || (page != first && page != span))
            continue;
        const struct row_class *owner = pages_owner(cache, span);
        if (owner == taker || !can_give_up(owner, ++spans, forced))
            return UINT64_MAX;
        for (uint32_t at = cache->pages[span].chunk; at != NO_CHUNK; at = cache->chunks[at].sibling)
            for (uint32_t i = 0; i < cache->chunks[at].slot_count; i++) {
                const struct slot *row = &cache->slots[at * CHUNK_SLOTS + i];
                if (!row->table)
                    continue;
                int32_t rank = rank_of(cache->ranking, cache->rules, row);
                if (rank == RANK_HELD)
                    return UINT64_MAX;
                cost += rank > threshold ? 16 : 1;
            }
    }
    return cost;
}

static const struct row_class *coldest_donor(const struct cache *cache,
                                             const struct row_class *taker, bool forced) {
    const struct row_class *coldest = NULL;
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        const struct row_class *class = used_class(cache, i);
        if (class != taker && can_give_up(class, 1, forced) &&
            (!coldest || class->coldness < coldest->coldness))
            coldest = class;
    }
    return coldest;
}

/* Pages of other classes that are worth more to `taker`, or that it cannot do without. */
static uint32_t choose_window(struct cache *cache, const struct row_class *taker) {
    bool forced = taker->slot_count < taker->needed;
    const struct row_class *donor = coldest_donor(cache, taker, forced);
    if (!donor || (!forced && (int64_t)donor->coldness + policy_margin(&cache->ranking->policy) >=
                                  taker->coldness))
        return NO_PAGE;
    uint32_t best = NO_PAGE;
    uint64_t lowest = UINT64_MAX;
    for (uint32_t i = 0; i < SPAN_CANDIDATES; i++) {
        uint32_t page =
            cache->chunks[donor->chunks[victims_random_below(cache, donor->chunk_count)]].page;
        uint64_t cost = window_cost(cache, taker, page, donor->coldness, forced);
        if (cost < lowest) {
            lowest = cost;
            best = page;
        }
    }
    uint32_t start = victims_random_below(cache, cache->page_count);
    for (uint32_t i = 0; forced && best == NO_PAGE && i < cache->page_count; i++) {
        uint32_t page = (start + i) % cache->page_count;
        if (window_cost(cache, taker, page, 0, true) != UINT64_MAX)
            best = page;
    }
    return best;
}

/* Notes for each class the rank at which it would evict. */
static void measure_coldness(struct cache *cache) {
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        struct row_class *class = used_class(cache, i);
        /* Free slots make a span cheap only if they could take all the rows of one. */
        bool has_surplus = !class->wanted && class->free_count >= class->span_slots;
        class->coldness = class->slot_count
                              ? victims_threshold(cache, class, has_surplus ? RANK_FREE : RANK_HELD)
                              : RANK_HELD;
    }
    cache->measured = true;
}

/* The first of the pages that the class is to get next, which may still have to be emptied. */
static uint32_t next_window(struct cache *cache, struct row_class *class) {
    uint32_t first = pages_find_free(cache, class->span_pages);
    if (first != NO_PAGE || class->slot_count == cache->slot_count)
        return first;
    if (cache->taker == class && window_cost(cache, class, cache->window, 0, true) != UINT64_MAX)
        return cache->window;
    if (!cache->measured)
        measure_coldness(cache);
    return choose_window(cache, class);
}

/* ROOM_MADE means that it has all the pages that it can get, or needs. */
static enum room gain_pages(struct cache *cache, struct row_class *class, struct victims *victims) {
    uint32_t first = class->free_count < class->wanted ? next_window(cache, class) : NO_PAGE;
    if (first == NO_PAGE)
        return ROOM_MADE;
    cache->taker = class;
    cache->window = first;
    enum room room = empty_pages(cache, first, first + class->span_pages, victims);
    if (room != ROOM_MADE)
        return room;
    cache->taker = NULL;
    victims_begin(victims, class);
    uint64_t slots = min_u64(class->wanted - class->free_count, victims->capacity);
    return pages_add_spans(cache, class, first, slots) ? ROOM_VICTIMS : ROOM_NO_MEMORY;
}

enum room evict_for_request(struct cache *cache, struct victims *victims) {
    /* Pages move first, since that can take free slots from a class. */
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        enum room room = gain_pages(cache, used_class(cache, i), victims);
        if (room != ROOM_MADE)
            return room;
    }
    enum room room = ROOM_MADE;
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        struct row_class *class = used_class(cache, i);
        if (class->free_count >= class->wanted)
            continue;
        victims_of_class(cache, class, victims);
        if (victims->count)
            return ROOM_VICTIMS;
        room = ROOM_NONE;
    }
    return room;
}
