/* Claims. tiering.h has their states. */
#include "daemon/model/row_count.h"
#include "daemon/tiering/internal.h"
#include "daemon/tiering/locate.h"

enum { AHEAD = 16 };

bool room_take_turn(struct tiering *tiering, struct room_turn *turn) {
    if (!turn->queued)
        TAILQ_INSERT_TAIL(&tiering->claims.queue, turn, link);
    turn->queued = true;
    return TAILQ_FIRST(&tiering->claims.queue) == turn;
}

void room_end_turn(struct tiering *tiering, struct room_turn *turn) {
    if (turn->queued) {
        TAILQ_REMOVE(&tiering->claims.queue, turn, link);
        tiering->changed = true;
    }
    turn->queued = false;
}

/* ---- Pins ---- */

static void pin_rows(struct tiering *tiering, struct claim *claim) {
    struct slot *slots = tiering->tiers[TIER_DEVICE].slots;
    const struct plan *plan = claim->plan;
    for (uint32_t i = 0; i < plan->batch.row_count; i++)
        if (plan->placement.slots[i] != NO_SLOT)
            slots[plan->placement.slots[i]].pins++;
    claim->pinned = true;
    claim->loaded = 0;
    LIST_INSERT_HEAD(&tiering->claims.pinning, claim, pinning_link);
}

static void unpin_rows(struct tiering *tiering, struct claim *claim) {
    if (!claim->pinned)
        return;
    const struct plan *plan = claim->plan;
    for (uint32_t i = 0; i < plan->batch.row_count; i++)
        if (plan->placement.slots[i] != NO_SLOT)
            cache_unpin(&tiering->tiers[TIER_DEVICE], plan->placement.slots[i]);
    claim->pinned = false;
    LIST_REMOVE(claim, pinning_link);
    tiering->claims.releases++;
    tiering->changed = true;
}

void claim_end(struct tiering *tiering, struct claim *claim) {
    unpin_rows(tiering, claim);
    room_end_turn(tiering, &claim->turn);
    fill_disown(&claim->filling);
    claim->state = CLAIM_NEW;
}

/* ---- Getting slots ---- */

static struct located find_rows(struct tiering *tiering, struct claim *claim) {
    struct plan *plan = claim->plan;
    bool first_look = claim->purpose == CLAIM_LOOKUP && !claim->counted;
    uint64_t began_ns = monotonic_ns();
    struct located found = locate_rows(tiering, plan, first_look);
    for (uint32_t i = 0; first_look && i < plan->batch.table_count; i++)
        count_hits(plan->tables[i].table, TIER_DEVICE,
                   plan->batch.tables[i].row_count - plan->tables[i].missing,
                   plan->tables[i].missing);
    claim->counted = true;
    claim->since_ns = count_stage(claim->model, STAGE_FIND, began_ns);
    return found;
}

static embc_status check_fit(struct tiering *tiering, const struct claim *claim) {
    const struct cache *cache = &tiering->tiers[TIER_DEVICE];
    locate_want(tiering, claim->plan);
    if (evict_fits(cache))
        return EMBC_OK;
    return FAIL(claim->error, EMBC_CACHE_TOO_SMALL,
                "this %s needs %s of rows at once, and cache.size is %s", claim->what,
                size_text(evict_size_needed(cache)).text,
                size_text(tiering->size_bytes[TIER_DEVICE]).text);
}

static embc_status look(struct tiering *tiering, struct claim *claim, bool *resident) {
    struct located found = find_rows(tiering, claim);
    if (!found.missing) {
        room_end_turn(tiering, &claim->turn);
        *resident = !found.loading;
        if (found.loading)
            pin_rows(tiering, claim);
        claim->state = found.loading ? CLAIM_LOADING : CLAIM_NEW;
    } else if (room_take_turn(tiering, &claim->turn)) {
        TRY(check_fit(tiering, claim));
        pin_rows(tiering, claim);
        claim->barrier = tiering->evictions.added;
        claim->stuck = false;
        claim->state = CLAIM_EVICTING;
    } else {
        claim->state = CLAIM_QUEUED;
    }
    return EMBC_OK;
}

static bool others_hold_pins(const struct tiering *tiering, const struct claim *claim) {
    const struct claim *first = LIST_FIRST(&tiering->claims.pinning);
    return first && (first != claim || LIST_NEXT(first, pinning_link));
}

/* The cache still has this claim's needs from check_fit(): only the head of the queue for room
 * describes a request to it. */
static embc_status make_room(struct tiering *tiering, struct claim *claim) {
    if (claim->stuck && claim->releases == tiering->claims.releases)
        return EMBC_OK;
    if (claim->backed_up && !eviction_queue_has_room(&tiering->evictions))
        return eviction_queue_health(tiering, claim->error);
    enum room room = claim->state == CLAIM_EMPTYING ? empty_pages_of(tiering, TIER_DEVICE, 0)
                                                    : make_room_in(tiering, TIER_DEVICE, false);
    claim->backed_up = room == ROOM_LATER;
    claim->stuck =
        room == ROOM_NONE && (others_hold_pins(tiering, claim) || tiering->fills.loading);
    claim->releases = tiering->claims.releases;
    if (room == ROOM_NO_MEMORY)
        return FAIL_NO_MEMORY(claim->error, "the cache's index");
    if (claim->backed_up)
        return eviction_queue_health(tiering, claim->error);
    if (claim->stuck)
        return EMBC_OK;
    if (room == ROOM_NONE) {
        unpin_rows(tiering, claim);
        claim->state = CLAIM_EMPTYING;
    } else if (claim->state == CLAIM_EMPTYING) {
        claim->state = CLAIM_NEW;
    } else {
        claim->filling = (struct fill_owner){.error = claim->error};
        TRY(locate_claim(tiering, claim->plan, claim->barrier, claim->purpose == CLAIM_LOOKUP,
                         &claim->filling, claim->error));
        room_end_turn(tiering, &claim->turn);
        claim->since_ns = count_stage(claim->model, STAGE_ROOM, claim->since_ns);
        claim->state = CLAIM_LOADING;
    }
    return EMBC_OK;
}

static embc_status await_rows(struct tiering *tiering, struct claim *claim) {
    const struct cache *cache = &tiering->tiers[TIER_DEVICE];
    struct plan *plan = claim->plan;
    TRY(claim->filling.status);
    for (; claim->loaded < plan->batch.row_count; claim->loaded++) {
        uint8_t flags = cache->slots[plan->placement.slots[claim->loaded]].flags;
        if (flags & SLOT_LOADING)
            return EMBC_OK;
        if (flags & SLOT_LOST) {
            /* The fill that failed was not this claim's own, so it starts again. */
            claim_end(tiering, claim);
            return EMBC_OK;
        }
    }
    plan->placement.complete = true;
    plan->placement.removals = cache->removals;
    count_stage(claim->model, STAGE_FILL, claim->since_ns);
    claim->state = CLAIM_HELD;
    return EMBC_OK;
}

static embc_status get_slots(struct tiering *tiering, struct claim *claim, bool *resident) {
    for (;;) {
        enum claim_state before = claim->state;
        if (before == CLAIM_NEW) {
            TRY(look(tiering, claim, resident));
        } else if (before == CLAIM_QUEUED && room_take_turn(tiering, &claim->turn)) {
            count_stage(claim->model, STAGE_ROOM, claim->since_ns);
            claim->state = CLAIM_NEW;
        } else if (before == CLAIM_EVICTING || before == CLAIM_EMPTYING) {
            TRY(make_room(tiering, claim));
        } else if (before == CLAIM_LOADING) {
            TRY(await_rows(tiering, claim));
        }
        *resident |= claim->state == CLAIM_HELD;
        if (*resident || claim->state == before)
            return EMBC_OK;
    }
}

/* ---- Before the rows are used ---- */

static bool is_expired(const struct table *table, const struct slot *row) {
    return (row->flags & SLOT_EXISTS) && has_expired(&table->record.info, row->stamp);
}

/* Queues copies of the rows that the open checkpoint still needs, and that are about to change.
 * False if the queue filled up first. */
static bool save_for_checkpoint(struct tiering *tiering, const struct claim *claim) {
    const struct plan *plan = claim->plan;
    struct slot *slots = tiering->tiers[TIER_DEVICE].slots;
    bool saved = true;
    for (uint32_t t = 0; saved && t < plan->batch.table_count; t++) {
        const struct table *table = plan->tables[t].table;
        if (claim->purpose != CLAIM_CHANGE && !table->record.rows_by_stamp)
            continue;
        uint32_t end = plan->batch.tables[t].first_row + plan->batch.tables[t].row_count;
        for (uint32_t i = plan->batch.tables[t].first_row; saved && i < end; i++) {
            __builtin_prefetch(&slots[plan->placement.slots[min_u64(i + AHEAD, end - 1)]]);
            const struct slot *row = &slots[plan->placement.slots[i]];
            if (is_for_checkpoint(claim->model, row) &&
                (claim->purpose == CLAIM_CHANGE || is_expired(table, row)))
                saved = copy_for_checkpoint(tiering, plan->placement.slots[i]);
        }
    }
    eviction_queue_flush(tiering);
    return saved;
}

/* Gives expired rows their initial values. Such a row keeps its stamp and its dirty mark: it must
 * still reach the store, or an older version there could be taken for the newest. */
static void blank_expired(struct tiering *tiering, const struct plan *plan) {
    struct slot *slots = tiering->tiers[TIER_DEVICE].slots;
    struct row_inits inits;
    inits.count = 0;
    for (uint32_t t = 0; t < plan->batch.table_count; t++) {
        const struct table *table = plan->tables[t].table;
        uint32_t end = plan->batch.tables[t].first_row + plan->batch.tables[t].row_count;
        for (uint32_t i = plan->batch.tables[t].first_row; table->record.rows_by_stamp && i < end;
             i++) {
            __builtin_prefetch(&slots[plan->placement.slots[min_u64(i + AHEAD, end - 1)]]);
            struct slot *row = &slots[plan->placement.slots[i]];
            if (is_expired(table, row)) {
                row->flags &= (uint8_t)~SLOT_EXISTS;
                row_inits_add(tiering, &inits, table, plan->placement.slots[i]);
            }
        }
    }
    row_inits_flush(tiering, &inits);
}

embc_status claim_advance(struct tiering *tiering, struct claim *claim, bool *ready) {
    *ready = false;
    if (claim->purges != tiering->claims.purges)
        TRY(plan_check_tables(claim->plan, claim->error));
    claim->purges = tiering->claims.purges;

    if (claim->saving && !eviction_queue_has_room(&tiering->evictions))
        return eviction_queue_health(tiering, claim->error);
    bool resident = false;
    TRY(get_slots(tiering, claim, &resident));
    claim->saving =
        resident && checkpoint_has_rows(claim->model) && !save_for_checkpoint(tiering, claim);
    if (claim->saving)
        return eviction_queue_health(tiering, claim->error);
    if (resident)
        blank_expired(tiering, claim->plan);
    *ready = resident;
    return EMBC_OK;
}

const char *claim_waits_for(const struct claim *claim) {
    if (claim->saving)
        return "room in the eviction queue, to copy rows for a commit";
    if (claim->state == CLAIM_QUEUED)
        return "its turn to make room in the cache";
    if (claim->state == CLAIM_LOADING)
        return "its rows to be loaded";
    return claim->backed_up ? "evicted rows to be written" : "other requests to unpin their rows";
}
