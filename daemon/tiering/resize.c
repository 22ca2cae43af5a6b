/* Resizing the tiers. All memory that the new sizes need is taken first, so that a failure changes
 * nothing. Then the pages that go are emptied, in a turn at making room. */
#include "daemon/cache/pages.h"
#include "daemon/tiering/internal.h"
#include "daemon/tiering/room.h"
#include "protocol/base/log.h"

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
    const struct backend_ops *ops = tiering->backend->ops;
    TRY((tier == TIER_DEVICE ? ops->resize : ops->resize_host)(tiering->backend, bytes, error));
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

/* The RAM tier is emptied last, because the first tier's victims go there. */
static enum obstacle empty_pages(struct tiering *tiering, const struct tier_resize *resize) {
    enum obstacle obstacle = OBSTACLE_NONE;
    for (enum tier tier = 0; tier < TIER_COUNT && obstacle == OBSTACLE_NONE; tier++) {
        bool same_pages = resize->page_bytes[tier] == tiering->tiers[tier].page_bytes;
        obstacle = room_empty(tiering, NULL, tier,
                              same_pages ? (uint32_t)new_page_count(resize, tier) : 0);
    }
    return obstacle;
}

embc_status tiering_resize(struct tiering *tiering, struct tier_resize *resize,
                           enum outcome *outcome, embc_error *error) {
    *outcome = OUTCOME_BLOCKED;
    if (!room_take_turn(tiering, &resize->turn, NULL))
        return EMBC_OK;
    if (!resize->allocated)
        TRY(allocate(tiering, resize, error));
    if (!is_held_up(tiering, &resize->holdup))
        *outcome = hold_up(tiering, &resize->holdup, empty_pages(tiering, resize));
    TRY(check_obstacle(tiering, NULL, resize->holdup.obstacle, error));
    if (*outcome == OUTCOME_DONE)
        apply(tiering, resize);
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
    note_release(tiering);
}
