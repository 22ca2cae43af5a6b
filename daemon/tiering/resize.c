/* Resizing the tiers. All memory that the new sizes need is taken first, so that a failure changes
 * nothing. Then the pages that go are emptied, at the head of the queue for room. */
#include "daemon/cache/pages.h"
#include "daemon/tiering/internal.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"

static uint64_t extent_of(const struct cache *cache) {
    return (uint64_t)cache->page_count * cache->page_bytes;
}

static uint64_t new_page_count(const struct tier_resize *resize, enum tier tier) {
    return resize->bytes[tier] / resize->page_bytes[tier];
}

static embc_status set_memory(struct tiering *tiering, enum tier tier, uint64_t bytes,
                              embc_error *error) {
    if (bytes == tiering->memory_bytes[tier])
        return EMBC_OK;
    if (tier == TIER_DEVICE) {
        TRY(tiering->backend->ops->resize(tiering->backend, bytes, error));
    } else {
        char *rows = memory_remap(tiering->host_rows, tiering->memory_bytes[tier], bytes);
        if (!rows)
            return FAIL(error, EMBC_NO_MEMORY, "out of memory for a cache.host_size of %s",
                        size_text(bytes).text);
        tiering->host_rows = rows;
    }
    tiering->memory_bytes[tier] = bytes;
    return EMBC_OK;
}

static embc_status allocate(struct tiering *tiering, struct tier_resize *resize,
                            embc_error *error) {
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        struct cache *cache = &tiering->tiers[tier];
        resize->page_bytes[tier] = page_bytes_after_resize(cache, resize->bytes[tier]);
        uint64_t page_count = new_page_count(resize, tier);
        TRY(set_memory(tiering, tier,
                       max_u64(extent_of(cache), page_count * resize->page_bytes[tier]), error));
        if (!pages_reserve(cache, (uint32_t)page_count))
            return FAIL_NO_MEMORY(error, "the cache's pages");
    }
    if (resize->bytes[TIER_DEVICE] != tiering->size_bytes[TIER_DEVICE] &&
        !(resize->advisor = advisor_create(resize->bytes[TIER_DEVICE])))
        return FAIL_NO_MEMORY(error, "the advisor");
    resize->allocated = true;
    return EMBC_OK;
}

static void apply(struct tiering *tiering, struct tier_resize *resize) {
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        pages_resize(&tiering->tiers[tier], resize->page_bytes[tier],
                     (uint32_t)new_page_count(resize, tier));
        tiering->size_bytes[tier] = resize->bytes[tier];
    }
    if (resize->advisor) {
        advisor_destroy(tiering->advisor);
        tiering->advisor = resize->advisor;
        resize->advisor = NULL;
    }
}

/* The RAM tier is emptied last, and the new sizes apply in the same call, because the rows that the
 * eviction queue delivers would take its free pages again. */
embc_status tiering_resize(struct tiering *tiering, struct tier_resize *resize, bool *done,
                           embc_error *error) {
    *done = false;
    if (!room_take_turn(tiering, &resize->turn))
        return EMBC_OK;
    if (!resize->allocated)
        TRY(allocate(tiering, resize, error));
    for (enum tier tier = 0; tier < TIER_COUNT; tier++) {
        bool same_pages = resize->page_bytes[tier] == tiering->tiers[tier].page_bytes;
        eviction_queue_advance(tiering);
        enum room room =
            empty_pages_of(tiering, tier, same_pages ? (uint32_t)new_page_count(resize, tier) : 0);
        if (room != ROOM_MADE)
            return room == ROOM_LATER ? storage_health(tiering->storage, error) : EMBC_OK;
    }
    apply(tiering, resize);
    *done = true;
    return EMBC_OK;
}

/* Gives back the memory that the sizes in force, old or new, do not need. */
void tiering_end_resize(struct tiering *tiering, struct tier_resize *resize) {
    embc_error error;
    advisor_destroy(resize->advisor);
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        if (set_memory(tiering, tier, extent_of(&tiering->tiers[tier]), &error) != EMBC_OK)
            log_line(LEVEL_WARNING, "cannot give memory back: %s", error.message);
    room_end_turn(tiering, &resize->turn);
}
