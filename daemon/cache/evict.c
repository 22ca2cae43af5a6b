#include "daemon/cache/evict.h"

#include "daemon/cache/pages.h"
#include "protocol/base/util.h"

#include <stdlib.h>

enum {
    SAMPLES = 128,
    USUAL_QUANTILE = SAMPLES / 16,
    SPAN_CANDIDATES = 4,
    VICTIM_BATCH = 2 * CHUNK_SLOTS,
};

/* Ranks outside the range that the policy gives. */
#define RANK_FREE INT32_MIN
#define RANK_WARMEST (INT32_MAX - 2)
#define RANK_RESERVED (INT32_MAX - 1)
#define RANK_HELD INT32_MAX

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

/* The eviction rule: a row with a lower rank goes first. */
static int32_t rank_of(const struct cache *cache, const struct slot *slot) {
    int32_t rank = policy_rank(cache->policy, slot->heat);
    rank = rank < RANK_WARMEST ? rank : RANK_WARMEST;
    rank = reservation_is_live(cache->reservations, slot->reservation) ? RANK_RESERVED : rank;
    return slot->pins | (slot->flags & SLOT_LOADING) ? RANK_HELD : rank;
}

static uint32_t random_below(struct cache *cache, uint32_t bound) {
    return (uint32_t)((hash_key(++cache->random, 0) >> 32) * bound >> 32);
}

static int compare_ranks(const void *a, const void *b) {
    int32_t left = *(const int32_t *)a;
    int32_t right = *(const int32_t *)b;
    return (left > right) - (left < right);
}

/* The ranks of random slots of a class that has some, lowest first. */
static void sample_ranks(struct cache *cache, const struct row_class *class, int32_t free_rank,
                         int32_t ranks[SAMPLES]) {
    for (uint32_t i = 0; i < SAMPLES; i++) {
        uint32_t number = class->chunks[random_below(cache, class->chunk_count)];
        uint32_t count = (uint32_t)__builtin_popcountll(cache->chunks[number].all);
        const struct slot *slot = &cache->slots[number * CHUNK_SLOTS + random_below(cache, count)];
        ranks[i] = slot->table ? rank_of(cache, slot) : free_rank;
    }
    qsort(ranks, SAMPLES, sizeof *ranks, compare_ranks);
}

/* Which of the sampled ranks to take as the threshold, so that one turn of the hand finds enough.
 */
static uint32_t quantile_for(const struct row_class *class) {
    uint64_t shortfall = class->wanted - min_u64(class->wanted, class->free_count);
    return (uint32_t)min_u64(max_u64(USUAL_QUANTILE, shortfall * SAMPLES / class->slot_count + 2),
                             SAMPLES - 1);
}

static bool evict_slots(struct cache *cache, const uint32_t *slots, uint32_t count,
                        const struct evictor *evictor) {
    for (uint32_t i = 0; i < count; i++)
        cache_prefetch(cache, cache->slots[slots[i]].table, cache->slots[slots[i]].key);
    for (uint32_t i = 0; i < count; i++) {
        if (!evictor->release(evictor->context, slots[i]))
            return false;
        cache_drop(cache, slots[i]);
    }
    return true;
}

/* Appends the rows of a chunk that rank at or below the threshold. */
static uint32_t list_victims(const struct cache *cache, uint32_t number, int32_t threshold,
                             uint32_t *victims, uint32_t count) {
    const struct chunk *chunk = &cache->chunks[number];
    for (uint64_t bits = chunk->all & ~chunk->free; bits; bits &= bits - 1) {
        victims[count] = number * CHUNK_SLOTS + (uint32_t)__builtin_ctzll(bits);
        count += rank_of(cache, &cache->slots[victims[count]]) <= threshold;
    }
    return count;
}

/* Evicts rows at or below the threshold, for one turn of the hand at most. */
static enum room sweep(struct cache *cache, struct row_class *class, int32_t threshold,
                       const struct evictor *evictor) {
    for (uint32_t visited = 0; class->free_count < class->wanted;) {
        if (visited == class->chunk_count)
            return ROOM_NONE;
        uint64_t shortfall = class->wanted - class->free_count;
        uint32_t victims[VICTIM_BATCH];
        uint32_t count = 0;
        for (; count < min_u64(shortfall, CHUNK_SLOTS) && visited < class->chunk_count; visited++) {
            class->hand = class->hand + 1 < class->chunk_count ? class->hand + 1 : 0;
            count = list_victims(cache, class->chunks[class->hand], threshold, victims, count);
        }
        if (!evict_slots(cache, victims, (uint32_t)min_u64(count, shortfall), evictor))
            return ROOM_LATER;
    }
    return ROOM_MADE;
}

static int32_t highest_threshold(const struct evictor *evictor) {
    return evictor->keep_reserved ? RANK_WARMEST : RANK_RESERVED;
}

static enum room evict_within(struct cache *cache, struct row_class *class,
                              const struct evictor *evictor) {
    int32_t ranks[SAMPLES];
    sample_ranks(cache, class, RANK_HELD, ranks);
    enum room room = ROOM_NONE;
    for (uint32_t at = quantile_for(class);
         room == ROOM_NONE && at < SAMPLES && ranks[at] < RANK_WARMEST; at *= 2)
        room = sweep(cache, class, ranks[at], evictor);
    if (room == ROOM_NONE)
        room = sweep(cache, class, RANK_WARMEST, evictor);
    if (room == ROOM_NONE && !evictor->keep_reserved)
        room = sweep(cache, class, RANK_RESERVED, evictor);
    return room;
}

static enum room evict_span(struct cache *cache, uint32_t first, const struct evictor *evictor) {
    bool emptied = true;
    for (uint32_t at = cache->pages[first].chunk; at != NO_CHUNK; at = cache->chunks[at].sibling) {
        uint32_t victims[CHUNK_SLOTS + 1];
        uint32_t count = list_victims(cache, at, highest_threshold(evictor), victims, 0);
        if (!evict_slots(cache, victims, count, evictor))
            return ROOM_LATER;
        emptied = emptied && cache->chunks[at].free == cache->chunks[at].all;
    }
    if (!emptied)
        return ROOM_NONE;
    pages_remove_span(cache, first);
    return ROOM_MADE;
}

static enum room evict_pages(struct cache *cache, uint32_t first, uint32_t end,
                             const struct evictor *evictor) {
    for (uint32_t page = first; page < end; page++) {
        uint32_t span = cache->pages[page].span;
        enum room room = span == NO_PAGE ? ROOM_MADE : evict_span(cache, span, evictor);
        if (room != ROOM_MADE)
            return room;
    }
    return ROOM_MADE;
}

enum room evict_pages_from(struct cache *cache, uint32_t first_page,
                           const struct evictor *evictor) {
    return evict_pages(cache, first_page, cache->page_count, evictor);
}

/* Whether a class can lose spans and keep what the request needs; unless `forced`, also a margin
 * over what recent requests did, so that pages do not go back and forth. */
static bool can_give_up(const struct row_class *class, uint32_t spans, bool forced) {
    uint64_t keep = forced ? class->needed : 2 * max_u64(class->needed, class->last_needed);
    return class->slot_count >= keep + (uint64_t)spans * class->span_slots;
}

/* How many rows it costs to give `taker` the pages from `first` on, where a row above `threshold`
 * counts for much more than one below. UINT64_MAX if they cannot be had. */
static uint64_t window_cost(const struct cache *cache, const struct row_class *taker,
                            uint32_t first, int32_t threshold, bool forced,
                            const struct evictor *evictor) {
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
            for (uint64_t bits = cache->chunks[at].all & ~cache->chunks[at].free; bits;
                 bits &= bits - 1) {
                int32_t rank =
                    rank_of(cache, &cache->slots[at * CHUNK_SLOTS + __builtin_ctzll(bits)]);
                if (rank > (forced ? highest_threshold(evictor) : RANK_WARMEST))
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
static uint32_t choose_window(struct cache *cache, const struct row_class *taker,
                              const struct evictor *evictor) {
    bool forced = taker->slot_count < taker->needed;
    const struct row_class *donor = coldest_donor(cache, taker, forced);
    if (!donor ||
        (!forced && (int64_t)donor->coldness + policy_margin(cache->policy) >= taker->coldness))
        return NO_PAGE;
    uint32_t best = NO_PAGE;
    uint64_t lowest = UINT64_MAX;
    for (uint32_t i = 0; i < SPAN_CANDIDATES; i++) {
        uint32_t page = cache->chunks[donor->chunks[random_below(cache, donor->chunk_count)]].page;
        uint64_t cost = window_cost(cache, taker, page, donor->coldness, forced, evictor);
        if (cost < lowest) {
            lowest = cost;
            best = page;
        }
    }
    uint32_t start = random_below(cache, cache->page_count);
    for (uint32_t i = 0; forced && best == NO_PAGE && i < cache->page_count; i++) {
        uint32_t page = (start + i) % cache->page_count;
        if (window_cost(cache, taker, page, 0, true, evictor) != UINT64_MAX)
            best = page;
    }
    return best;
}

/* Notes for each class the rank at which it would evict. */
static void measure_coldness(struct cache *cache) {
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        struct row_class *class = used_class(cache, i);
        class->coldness = RANK_HELD;
        if (!class->slot_count)
            continue;
        int32_t ranks[SAMPLES];
        /* Free slots make a span cheap only if they could take all the rows of one. */
        bool has_surplus = !class->wanted && class->free_count >= class->span_slots;
        sample_ranks(cache, class, has_surplus ? RANK_FREE : RANK_HELD, ranks);
        class->coldness = ranks[quantile_for(class)];
    }
}

static enum room gain_pages(struct cache *cache, struct row_class *class, bool *measured,
                            const struct evictor *evictor) {
    while (class->free_count < class->wanted) {
        uint32_t first = pages_find_free(cache, class->span_pages);
        if (first == NO_PAGE && class->slot_count < cache->slot_count) {
            if (!*measured)
                measure_coldness(cache);
            *measured = true;
            first = choose_window(cache, class, evictor);
        }
        if (first == NO_PAGE)
            return class->slot_count < class->needed ? ROOM_NONE : ROOM_MADE;
        enum room room = evict_pages(cache, first, first + class->span_pages, evictor);
        if (room != ROOM_MADE)
            return room;
        if (!pages_add_span(cache, class, first))
            return ROOM_NO_MEMORY;
    }
    return ROOM_MADE;
}

enum room evict_for_request(struct cache *cache, const struct evictor *evictor) {
    /* Pages move first, since that can take free slots from a class. */
    bool measured = false;
    enum room worst = ROOM_MADE;
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        enum room room = gain_pages(cache, used_class(cache, i), &measured, evictor);
        if (room == ROOM_LATER || room == ROOM_NO_MEMORY)
            return room;
    }
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        struct row_class *class = used_class(cache, i);
        if (class->free_count >= class->wanted)
            continue;
        enum room room = class->slot_count ? evict_within(cache, class, evictor) : ROOM_NONE;
        if (room == ROOM_LATER)
            return room;
        worst = room == ROOM_NONE ? room : worst;
    }
    return worst;
}
