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
        *class = (struct row_class){0};
    }
    cache->used_class_count = 0;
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

void pages_free(struct cache *cache) {
    forget_classes(cache);
    memory_unmap(cache->slots, slot_array_bytes(cache->chunk_capacity));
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
        class->first_open = NO_CHUNK;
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

static void open_chunk(struct cache *cache, struct row_class *class, uint32_t number) {
    cache->chunks[number].previous_open = NO_CHUNK;
    cache->chunks[number].next_open = class->first_open;
    if (class->first_open != NO_CHUNK)
        cache->chunks[class->first_open].previous_open = number;
    class->first_open = number;
}

static void close_chunk(struct cache *cache, struct row_class *class, uint32_t number) {
    const struct chunk *chunk = &cache->chunks[number];
    if (chunk->previous_open == NO_CHUNK)
        class->first_open = chunk->next_open;
    else
        cache->chunks[chunk->previous_open].next_open = chunk->next_open;
    if (chunk->next_open != NO_CHUNK)
        cache->chunks[chunk->next_open].previous_open = chunk->previous_open;
}

static bool reserve_span(struct cache *cache, struct row_class *class, uint32_t chunks) {
    if (class->chunk_count + chunks > class->chunk_capacity) {
        uint32_t capacity = 2 * (class->chunk_count + chunks);
        uint32_t *list = memory_resize(class->chunks, capacity, sizeof *list);
        if (!list)
            return false;
        class->chunks = list;
        class->chunk_capacity = capacity;
    }
    return pages_reserve_chunks(cache, chunks) &&
           index_reserve(&cache->index, cache->slot_count + class->span_slots, cache->slots,
                         cache_slot_end(cache));
}

bool pages_add_span(struct cache *cache, struct row_class *class, uint32_t first) {
    uint32_t chunks = (uint32_t)divide_up(class->span_slots, CHUNK_SLOTS);
    if (!reserve_span(cache, class, chunks))
        return false;
    for (uint32_t page = first; page < first + class->span_pages; page++)
        cache->pages[page] = (struct page){first, NO_CHUNK};
    for (uint32_t i = chunks; i-- > 0;) {
        uint32_t number = cache->first_unused_chunk;
        if (number == NO_CHUNK)
            number = cache->chunk_count++;
        else
            cache->first_unused_chunk = cache->chunks[number].sibling;
        uint64_t count = min_u64(CHUNK_SLOTS, class->span_slots - i * CHUNK_SLOTS);
        uint64_t all = UINT64_MAX >> (CHUNK_SLOTS - count);
        cache->chunks[number] = (struct chunk){.all = all,
                                               .free = all,
                                               .class_number = class->slot_bytes / MIN_SLOT_BYTES,
                                               .position = class->chunk_count,
                                               .page = first,
                                               .sibling = cache->pages[first].chunk};
        cache->chunk_places[number] =
            (uint64_t)first * cache->page_bytes + (uint64_t)i * CHUNK_SLOTS * class->slot_bytes;
        cache->pages[first].chunk = number;
        class->chunks[class->chunk_count++] = number;
        open_chunk(cache, class, number);
    }
    class->slot_count += class->span_slots;
    class->free_count += class->span_slots;
    cache->slot_count += class->span_slots;
    cache->free_pages -= class->span_pages;
    return true;
}

void pages_remove_span(struct cache *cache, uint32_t first) {
    struct row_class *class = pages_owner(cache, first);
    for (uint32_t number = cache->pages[first].chunk, next; number != NO_CHUNK; number = next) {
        struct chunk *chunk = &cache->chunks[number];
        assert(chunk->free == chunk->all);
        close_chunk(cache, class, number);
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
    class->free_count -= class->span_slots;
    cache->slot_count -= class->span_slots;
    cache->free_pages += class->span_pages;
    cache->lowest_free_page = (uint32_t)min_u64(cache->lowest_free_page, first);
}

uint32_t pages_take_slot(struct cache *cache, uint32_t slot_bytes) {
    struct row_class *class = &cache->classes[slot_bytes / MIN_SLOT_BYTES];
    if (!class->free_count)
        return NO_SLOT;
    uint32_t number = class->first_open;
    struct chunk *chunk = &cache->chunks[number];
    uint32_t slot = number * CHUNK_SLOTS + (uint32_t)__builtin_ctzll(chunk->free);
    chunk->free &= chunk->free - 1;
    if (!chunk->free)
        close_chunk(cache, class, number);
    class->free_count--;
    cache->row_count++;
    cache->used_bytes += slot_bytes;
    return slot;
}

void pages_return_slot(struct cache *cache, uint32_t slot) {
    struct chunk *chunk = &cache->chunks[slot / CHUNK_SLOTS];
    struct row_class *class = &cache->classes[chunk->class_number];
    if (!chunk->free)
        open_chunk(cache, class, slot / CHUNK_SLOTS);
    chunk->free |= UINT64_C(1) << slot % CHUNK_SLOTS;
    cache->slots[slot] = (struct slot){0};
    class->free_count++;
    cache->row_count--;
    cache->used_bytes -= class->slot_bytes;
}
