/* Preloads: a prefetch's rows come in whenever no claim needs room. They pin nothing. */
#include "daemon/tiering/internal.h"
#include "daemon/tiering/locate.h"

static bool is_due(const struct tiering *tiering, const struct preload *preload) {
    return TAILQ_EMPTY(&tiering->claims.queue) &&
           !(preload->backed_up && !eviction_queue_has_room(&tiering->evictions)) &&
           !(preload->crowded && preload->reservations_ended == tiering->reservations.ended_count);
}

bool preload_advance(struct tiering *tiering, struct preload *preload, struct model *model,
                     struct plan *plan) {
    if (!is_due(tiering, preload))
        return false;
    if (plan_check_tables(plan, NULL) != EMBC_OK)
        return true;
    uint64_t began_ns = monotonic_ns();
    uint32_t missing = locate_rows(tiering, plan, false).missing;
    began_ns = count_stage(model, STAGE_FIND, began_ns);
    if (!missing)
        return true;
    locate_want(tiering, plan);
    if (!evict_fits(&tiering->tiers[TIER_DEVICE]))
        return true;
    uint64_t barrier = tiering->evictions.added;
    enum room room = make_room_in(tiering, TIER_DEVICE, true);
    *preload =
        (struct preload){room == ROOM_LATER, room == ROOM_NONE, tiering->reservations.ended_count};
    embc_status status = locate_claim(tiering, plan, barrier, false, NULL, NULL);
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        missing -= plan->tables[i].missing;
    model->statistics.prefetched_rows += missing;
    count_stage(model, STAGE_ROOM, began_ns);
    return status != EMBC_OK || !(preload->backed_up || preload->crowded);
}
