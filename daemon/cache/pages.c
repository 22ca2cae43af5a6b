#include "daemon/cache/pages.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <assert.h>
#include <stdlib.h>

enum {
    MIN_PAGE_BYTES = 4096,
    USUAL_PAGE_COUNT = 1024,
    MAX_CHUNKS = NO_SLOT / CHUNK_SLOTS,
};

uint32_t page_bytes_for(uint64_t cache_bytes) {
    uint64_t bytes = UINT64_C(1) << log2_up(cache_bytes / USUAL_PAGE_COUNT / 2 + 1);
    return (uint32_t)min_u64(max_u64(bytes, MIN_PAGE_BYTES), HUGE_PAGE_BYTES);
}

uint32_t page_bytes_after_resize(const struct cache *cache, uint64_t cache_bytes) {
    uint32_t ideal = page_bytes_for(cache_bytes);
    bool near = cache->page_bytes <= 8 * ideal && ideal <= 32 * cache->page_bytes &&
                cache_bytes >= 128 * (uint64_t)cache->page_bytes;
    return near ? cache->page_bytes : ideal;
}

/* The fewest pages that waste no more than an eighth. */
static uint32_t span_pages_for(uint32_t page_bytes, uint32_t slot_bytes) {
    uint32_t pages = 1;
    while (pages * page_bytes % slot_bytes > pages * page_bytes / 8)
        pages++;
    return pages;
}

uint64_t pages_for_rows(uint32_t page_bytes, uint32_t slot_bytes, uint64_t rows) {
    uint32_t span_pages = span_pages_for(page_bytes, slot_bytes);
    return divide_up(rows, span_pages * page_bytes / slot_bytes) * span_pages;
}

static void forget_classes(struct cache *cache) {
    for (uint32_t i = 0; i < cache->used_class_count; i++) {
        struct row_class *class = &cache->classes[cache->used_classes[i]];
        free(class->chunks);
        free(class->free_slots);
        *class = (struct row_class){0};
    }
    cache->used_class_count = 0;
    cache->taker = NULL;
}

bool pages_reserve(struct cache *cache, uint32_t page_count) {
    struct page *pages =
        memory_resize(cache->pages, max_u64(page_count, cache->page_count), sizeof *pages);
    if (pages)
        cache->pages = pages;
    return pages != NULL;
}

void pages_resize(struct cache *cache, uint32_t page_bytes, uint32_t page_count) {
    if (page_bytes != cache->page_bytes) {
        assert(cache->free_pages == cache->page_count);
        forget_classes(cache);
    }
    for (uint32_t page = page_count; page < cache->page_count; page++)
        assert(cache->pages[page].span == NO_PAGE);
    for (uint32_t page = cache->page_count; page < page_count; page++)
        cache->pages[page] = (struct page){NO_PAGE, NO_CHUNK};
    cache->lowest_free_page = 0;
    cache->free_pages += page_count - cache->page_count;
    cache->page_count = page_count;
    cache->page_bytes = page_bytes;
}

static size_t slot_array_bytes(uint64_t chunks) {
    return chunks * CHUNK_SLOTS * sizeof(struct slot);
}

static size_t absence_array_bytes(uint64_t chunks) {
    return chunks * CHUNK_SLOTS * sizeof(struct absence);
}

void pages_free(struct cache *cache) {
    forget_classes(cache);
    memory_unmap(cache->slots, slot_array_bytes(cache->chunk_capacity));
    memory_unmap(cache->absences, absence_array_bytes(cache->absence_chunks));
    free(cache->chunks);
    free(cache->chunk_places);
    free(cache->pages);
}

bool pages_reserve_chunks(struct cache *cache, uint32_t more) {
    uint64_t needed = (uint64_t)cache->chunk_count + more;
    if (needed <= cache->chunk_capacity)
        return true;
    uint64_t capacity = min_u64(UINT64_C(1) << log2_up(max_u64(needed, 64)), MAX_CHUNKS);
    if (needed > capacity)
        return false;
    struct chunk *chunks = memory_resize(cache->chunks, capacity, sizeof *chunks);
    if (!chunks)
        return false;
    cache->chunks = chunks;
    uint64_t *places = memory_resize(cache->chunk_places, capacity, sizeof *places);
    if (!places)
        return false;
    cache->chunk_places = places;
    struct absence *absences = memory_remap(
        cache->absences, absence_array_bytes(cache->absence_chunks), absence_array_bytes(capacity));
    if (!absences)
        return false;
    cache->absences = absences;
    cache->absence_chunks = (uint32_t)capacity;
    struct slot *slots = memory_remap(cache->slots, slot_array_bytes(cache->chunk_capacity),
                                      slot_array_bytes(capacity));
    if (!slots)
        return false;
    cache->slots = slots;
    cache->chunk_capacity = (uint32_t)capacity;
    return true;
}

struct row_class *pages_class(struct cache *cache, uint32_t slot_bytes) {
    struct row_class *class = &cache->classes[slot_bytes / MIN_SLOT_BYTES];
    if (!class->slot_bytes) {
        class->slot_bytes = slot_bytes;
        class->span_pages = span_pages_for(cache->page_bytes, slot_bytes);
        class->span_slots = class->span_pages * cache->page_bytes / slot_bytes;
        cache->used_classes[cache->used_class_count++] = (uint16_t)(slot_bytes / MIN_SLOT_BYTES);
    }
    return class;
}

uint32_t pages_find_free(struct cache *cache, uint32_t count) {
    if (cache->free_pages < count)
        return NO_PAGE;
    while (cache->pages[cache->lowest_free_page].span != NO_PAGE)
        cache->lowest_free_page++;
    uint32_t run = 0;
    for (uint32_t page = cache->lowest_free_page; page < cache->page_count; page++) {
        run = cache->pages[page].span == NO_PAGE ? run + 1 : 0;
        if (run == count)
            return page + 1 - count;
    }
    return NO_PAGE;
}

void pages_return_slots(struct cache *cache, struct row_class *class, const uint32_t *slots,
                        uint32_t count) {
    uint64_t position = __atomic_fetch_add(&class->free_count, count, __ATOMIC_RELAXED);
    for (uint32_t i = 0; i < count; i += 16)
        prefetch_to_write(&class->free_slots[position + i]);
    for (uint32_t i = 0; i < count; i++, position++) {
        class->free_slots[position] = slots[i];
        cache->slots[slots[i]] = (struct slot){.key = position};
    }
}

static bool reserve_span(struct cache *cache, struct row_class *class, uint32_t chunks) {
    if (class->chunk_count + chunks > class->chunk_capacity) {
        uint32_t capacity = 2 * (class->chunk_count + chunks);
        uint32_t *list = memory_resize(class->chunks, capacity, sizeof *list);
        if (!list)
            return false;
        class->chunks = list;
        size_t slots = capacity * min_u64(class->span_slots, CHUNK_SLOTS);
        uint32_t *stack = memory_resize(class->free_slots, slots, sizeof *stack);
        if (!stack)
            return false;
        class->free_slots = stack;
        class->chunk_capacity = capacity;
    }
    return pages_reserve_chunks(cache, chunks);
}

/* Its slots are not free yet. */
static bool add_span(struct cache *cache, struct row_class *class, uint32_t first) {
    uint32_t chunks = (uint32_t)divide_up(class->span_slots, CHUNK_SLOTS);
    if (!reserve_span(cache, class, chunks))
        return false;
    for (uint32_t page = first; page < first + class->span_pages; page++)
        cache->pages[page] = (struct page){first, NO_CHUNK};
    for (uint32_t i = 0; i < chunks; i++) {
        uint32_t number = cache->first_unused_chunk;
        if (number == NO_CHUNK)
            number = cache->chunk_count++;
        else
            cache->first_unused_chunk = cache->chunks[number].sibling;
        cache->chunks[number] = (struct chunk){
            .slot_count = (uint32_t)min_u64(CHUNK_SLOTS, class->span_slots - i * CHUNK_SLOTS),
            .class_number = class->slot_bytes / MIN_SLOT_BYTES,
            .position = class->chunk_count,
            .page = first,
            .sibling = cache->pages[first].chunk};
        cache->chunk_places[number] =
            (uint64_t)first * cache->page_bytes + (uint64_t)i * CHUNK_SLOTS * class->slot_bytes;
        cache->pages[first].chunk = number;
        class->chunks[class->chunk_count++] = number;
    }
    class->slot_count += class->span_slots;
    cache->slot_count += class->span_slots;
    cache->free_pages -= class->span_pages;
    return true;
}

struct new_chunks {
    struct cache *cache;
    struct row_class *class;
    uint32_t first; /* in the class's list */
};

static void free_new_chunk(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct new_chunks *added = context;
    uint32_t number = added->class->chunks[added->first + index];
    uint32_t slots[CHUNK_SLOTS];
    for (uint32_t i = 0; i < CHUNK_SLOTS; i++)
        slots[i] = number * CHUNK_SLOTS + i;
    pages_return_slots(added->cache, added->class, slots, added->cache->chunks[number].slot_count);
}

/* The index grows once, for all that the class still wants and the free pages can give it. */
bool pages_add_spans(struct cache *cache, struct row_class *class, uint32_t first, uint64_t slots) {
    uint64_t spans = min_u64(divide_up(class->wanted - class->free_count, class->span_slots),
                             cache->free_pages / class->span_pages);
    if (!index_reserve(&cache->index, cache->pool, cache->slot_count + spans * class->span_slots,
                       cache->slots, cache_slot_end(cache)))
        return false;
    struct new_chunks added = {cache, class, class->chunk_count};
    uint64_t gained = 0;
    bool enough_memory = true;
    for (; enough_memory && first != NO_PAGE && gained < slots; gained += class->span_slots) {
        enough_memory = add_span(cache, class, first);
        first = pages_find_free(cache, class->span_pages);
    }
    pool_spread(cache->pool, class->chunk_count - added.first, gained, free_new_chunk, &added);
    return enough_memory;
}

static void unstack(struct cache *cache, struct row_class *class, uint32_t slot) {
    assert(!cache->slots[slot].table);
    uint32_t top = class->free_slots[--class->free_count];
    class->free_slots[cache->slots[slot].key] = top;
    cache->slots[top].key = cache->slots[slot].key;
}

void pages_remove_span(struct cache *cache, uint32_t first) {
    struct row_class *class = pages_owner(cache, first);
    for (uint32_t number = cache->pages[first].chunk, next; number != NO_CHUNK; number = next) {
        struct chunk *chunk = &cache->chunks[number];
        for (uint32_t i = 0; i < chunk->slot_count; i++)
            unstack(cache, class, number * CHUNK_SLOTS + i);
        uint32_t last = class->chunks[--class->chunk_count];
        class->chunks[chunk->position] = last;
        cache->chunks[last].position = chunk->position;
        next = chunk->sibling;
        *chunk = (struct chunk){.sibling = cache->first_unused_chunk};
        cache->first_unused_chunk = number;
    }
    for (uint32_t page = first; page < first + class->span_pages; page++)
        cache->pages[page] = (struct page){NO_PAGE, NO_CHUNK};
    class->slot_count -= class->span_slots;
    cache->slot_count -= class->span_slots;
    cache->free_pages += class->span_pages;
    cache->lowest_free_page = (uint32_t)min_u64(cache->lowest_free_page, first);
}
