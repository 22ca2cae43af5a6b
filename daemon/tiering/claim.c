/* Claims. tiering.h has their states. Each state has a function here, which either sets the next
 * state or gives the outcome that stops the claim for now. */
#include "daemon/tiering/internal.h"
#include "daemon/tiering/pins.h"
#include "daemon/tiering/room.h"

static bool is_preload(const struct claim *claim) {
    return claim->purpose == CLAIM_PRELOAD;
}

/* Invariant 5. Whoever waits for room may be able to go on once pins stop being firm. */
static void set_firm(struct tiering *tiering, struct claim *claim, bool firm) {
    struct placement *placement = &claim->plan->placement;
    if (placement->firm && !firm && tiering->room_holder)
        note_release(tiering);
    placement->firm = firm && !is_preload(claim);
}

static void leave_gate(struct tiering *tiering, struct claim *claim) {
    tiering->changed |= gate_leave(&claim->pass);
}

static embc_status meet(struct tiering *tiering, struct claim *claim, enum obstacle obstacle,
                        enum outcome *outcome) {
    *outcome = hold_up(tiering, &claim->holdup, obstacle);
    return check_obstacle(tiering, claim->model, obstacle, claim->error);
}

static void end_stage(struct claim *claim, enum stage stage) {
    uint64_t now_ns = monotonic_ns();
    count_stage(claim->model, stage, now_ns - claim->since_ns);
    claim->since_ns = now_ns;
}

static embc_status start(struct tiering *tiering, struct claim *claim, enum outcome *outcome) {
    struct plan *plan = claim->plan;
    if (claim->purpose == CLAIM_CHANGE && claim->shares_cache) {
        TRY(meet(tiering, claim, tiering_write_back(tiering, claim->model, plan->row_bytes),
                 outcome));
        if (*outcome != OUTCOME_DONE)
            return EMBC_OK;
    }
    TRY(plan_make_placement(plan, claim->error));
    /* The lookup that a thin plan is for makes another, which counts the use. */
    plan->placement.touch = claim->purpose == CLAIM_LOOKUP || (is_preload(claim) && plan->keys);
    if (plan->placement.losses != claim->model->rows.losses)
        tiering_release(tiering, plan);
    claim->state = CLAIM_FINDING;
    return EMBC_OK;
}

static void count_found(struct claim *claim) {
    const struct plan *plan = claim->plan;
    for (uint32_t i = 0; claim->purpose == CLAIM_LOOKUP && i < plan->batch.table_count; i++)
        count_hits(plan->tables[i].table, TIER_DEVICE,
                   plan->batch.tables[i].row_count - plan->tables[i].missing,
                   plan->tables[i].missing);
    count_stage(claim->model, STAGE_FIND, claim->find_ns);
    claim->counted = true;
    claim->since_ns = monotonic_ns();
}

static void begin_loading(struct tiering *tiering, struct claim *claim) {
    if (claim->turn.queued)
        end_stage(claim, STAGE_ROOM);
    room_end_turn(tiering, &claim->turn);
    claim->state = is_preload(claim) ? CLAIM_READY : CLAIM_LOADING;
}

static embc_status find(struct tiering *tiering, struct claim *claim, enum outcome *outcome) {
    set_firm(tiering, claim, true);
    if (!pins_are_current(tiering, claim->plan)) {
        uint64_t began_ns = monotonic_ns();
        bool found = pins_find(tiering, claim->model, claim->plan);
        claim->find_ns += monotonic_ns() - began_ns;
        if (!found)
            return meet(tiering, claim, OBSTACLE_TURN, outcome);
    }
    if (!claim->counted)
        count_found(claim);
    if (claim->plan->placement.missing)
        claim->state = CLAIM_QUEUED;
    else
        begin_loading(tiering, claim);
    return EMBC_OK;
}

static embc_status await_turn(struct tiering *tiering, struct claim *claim, enum outcome *outcome) {
    bool has_turn = room_take_turn(tiering, &claim->turn, claim->model);
    set_firm(tiering, claim, has_turn);
    if (has_turn)
        claim->state = pins_are_current(tiering, claim->plan) ? CLAIM_ADMITTING : CLAIM_FINDING;
    else
        *outcome = OUTCOME_BLOCKED;
    return EMBC_OK;
}

static embc_status describe_needs(struct tiering *tiering, const struct claim *claim) {
    struct cache *cache = &tiering->tiers[TIER_DEVICE];
    const struct plan *plan = claim->plan;
    evict_begin(cache);
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        evict_want(cache, plan->batch.tables[i].layout->slot_bytes, plan->batch.tables[i].row_count,
                   plan->tables[i].missing);
    if (evict_fits(cache))
        return EMBC_OK;
    return FAIL(claim->error, EMBC_CACHE_TOO_SMALL,
                "this %s needs %s of rows at once, and cache.size is %s", claim->what,
                size_text(evict_size_needed(cache)).text,
                size_text(tiering->size_bytes[TIER_DEVICE]).text);
}

/* For a claim that has the turn, and could not make all the room that it needs. */
static embc_status wait_for_room(struct tiering *tiering, struct claim *claim,
                                 enum obstacle obstacle, enum outcome *outcome) {
    bool may_clear = pins_held_by_others(tiering, claim->plan) || tiering->fills.loading;
    if (obstacle == OBSTACLE_STORE && !is_preload(claim)) {
        room_stall(tiering, &claim->turn);
        set_firm(tiering, claim, false);
        claim->state = CLAIM_QUEUED;
    } else if (obstacle == OBSTACLE_OTHER_STORE && may_clear) {
        obstacle = OBSTACLE_PINS;
    } else if (obstacle == OBSTACLE_PINS && !may_clear && !is_preload(claim)) {
        tiering_release(tiering, claim->plan);
        claim->state = CLAIM_EMPTYING;
        return EMBC_OK;
    }
    return meet(tiering, claim, obstacle, outcome);
}

/* It admits what it has room for, even if that is not all: their reads can start, and no claim that
 * passes it can take those slots. */
static embc_status admit(struct tiering *tiering, struct claim *claim, enum outcome *outcome) {
    const struct placement *placement = &claim->plan->placement;
    TRY(describe_needs(tiering, claim));
    enum obstacle obstacle = room_make(tiering, claim->model, !is_preload(claim));
    bool admits = obstacle != OBSTACLE_TURN && obstacle != OBSTACLE_MEMORY &&
                  (obstacle != OBSTACLE_PINS || is_preload(claim));
    for (uint32_t count = admits; count && placement->missing;) {
        TRY(admit_rows(tiering, claim, &count));
        claim->admitted += count;
        claim->model->statistics.prefetched_rows += is_preload(claim) ? count : 0;
        if (count && placement->missing && pool_turn_is_over(tiering->pool))
            return meet(tiering, claim, OBSTACLE_TURN, outcome);
    }
    if (placement->missing)
        return wait_for_room(tiering, claim, obstacle, outcome);
    begin_loading(tiering, claim);
    return EMBC_OK;
}

static embc_status empty(struct tiering *tiering, struct claim *claim, enum outcome *outcome) {
    enum obstacle obstacle = room_empty(tiering, claim->model, TIER_DEVICE, 0);
    if (obstacle != OBSTACLE_NONE)
        return wait_for_room(tiering, claim, obstacle, outcome);
    claim->state = CLAIM_FINDING;
    return EMBC_OK;
}

static embc_status await_rows(struct tiering *tiering, struct claim *claim, enum outcome *outcome) {
    struct placement *placement = &claim->plan->placement;
    if (fills_awaited(tiering, claim)) {
        *outcome = OUTCOME_BLOCKED;
    } else if (placement->losses != claim->model->rows.losses) {
        /* A fill that was not this claim's own has failed, so it starts again. */
        tiering_release(tiering, claim->plan);
        claim->state = CLAIM_FINDING;
    } else {
        if (placement->fills)
            end_stage(claim, STAGE_FILL);
        placement->fills = 0;
        claim->state = CLAIM_HELD;
    }
    return EMBC_OK;
}

static embc_status prepare(struct tiering *tiering, struct claim *claim, enum outcome *outcome) {
    if (!gate_enter(&claim->model->gate, &claim->pass, claim->purpose == CLAIM_CHANGE)) {
        *outcome = OUTCOME_BLOCKED;
        return EMBC_OK;
    }
    TRY(meet(tiering, claim, prepare_rows(tiering, claim), outcome));
    if (*outcome == OUTCOME_BLOCKED)
        leave_gate(tiering, claim);
    if (*outcome == OUTCOME_DONE)
        claim->state = CLAIM_READY;
    return EMBC_OK;
}

static embc_status advance(struct tiering *tiering, struct claim *claim, enum outcome *outcome) {
    static embc_status (*const steps[])(struct tiering *, struct claim *, enum outcome *) = {
        [CLAIM_NEW] = start,       [CLAIM_FINDING] = find,   [CLAIM_QUEUED] = await_turn,
        [CLAIM_ADMITTING] = admit, [CLAIM_EMPTYING] = empty, [CLAIM_LOADING] = await_rows,
        [CLAIM_HELD] = prepare,
    };
    if (claim->purges != tiering->purges)
        TRY(plan_check_tables(claim->plan, claim->error));
    claim->purges = tiering->purges;
    TRY(claim->fill_status);
    if (is_held_up(tiering, &claim->holdup) ||
        (is_preload(claim) && !room_is_free(tiering, claim->model))) {
        *outcome = OUTCOME_BLOCKED;
        return check_obstacle(tiering, claim->model, claim->holdup.obstacle, claim->error);
    }
    claim->holdup.obstacle = OBSTACLE_NONE;
    while (*outcome == OUTCOME_DONE && claim->state != CLAIM_READY) {
        TRY(steps[claim->state](tiering, claim, outcome));
        TRY(claim->fill_status);
    }
    return EMBC_OK;
}

/* A preload has the turn only within a call, so that it keeps no claim waiting. */
embc_status claim_advance(struct tiering *tiering, struct claim *claim, enum outcome *outcome) {
    *outcome = OUTCOME_DONE;
    if (claim->state == CLAIM_READY)
        return EMBC_OK;
    embc_status status = advance(tiering, claim, outcome);
    if (is_preload(claim) && claim->turn.queued) {
        room_end_turn(tiering, &claim->turn);
        claim->state = CLAIM_FINDING;
    }
    return status;
}

void claim_end(struct tiering *tiering, struct claim *claim) {
    if (!claim->plan)
        return;
    if (claim->admitted)
        fills_disown(tiering, claim);
    room_end_turn(tiering, &claim->turn);
    leave_gate(tiering, claim);
    set_firm(tiering, claim, false);
    /* A purge may be waiting for it. */
    tiering->changed |= claim->purges != tiering->purges;
    if (claim->purpose == CLAIM_LOOKUP)
        claim->plan->placement.forecast = false;
    claim->plan = NULL;
}

const char *claim_waits_for(const struct claim *claim) {
    switch (claim->holdup.obstacle) {
    case OBSTACLE_QUEUE:
        return "room in the eviction queue";
    case OBSTACLE_STORE:
        return claim->state == CLAIM_HELD
                   ? "room in the write-back buffer, to copy rows for a commit"
                   : "evicted rows to be written";
    case OBSTACLE_OTHER_STORE:
        return "another model's evicted rows to be written";
    case OBSTACLE_PINS:
        return "other requests to unpin their rows";
    default:
        break;
    }
    if (claim->state == CLAIM_QUEUED)
        return "its turn to make room in the cache";
    return claim->state == CLAIM_LOADING ? "its rows to be loaded"
                                         : "another request that is using its model's rows";
}
