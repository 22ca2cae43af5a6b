#include "daemon/engine/claim.h"

#include "daemon/engine/census.h"
#include "daemon/engine/locate.h"
#include "daemon/engine/state.h"

enum { AHEAD = 16 };

bool room_take_turn(struct engine *engine, struct room_turn *turn) {
    if (!turn->queued)
        TAILQ_INSERT_TAIL(&engine->claims.queue, turn, link);
    turn->queued = true;
    return TAILQ_FIRST(&engine->claims.queue) == turn;
}

void room_end_turn(struct engine *engine, struct room_turn *turn) {
    if (turn->queued) {
        TAILQ_REMOVE(&engine->claims.queue, turn, link);
        engine->moved = true;
    }
    turn->queued = false;
}

/* ---- Pins ---- */

static void pin_rows(struct engine *engine, struct claim *claim) {
    struct slot *slots = engine->tiers[TIER_DEVICE].slots;
    const struct plan *plan = claim->plan;
    for (uint32_t i = 0; i < plan->batch.row_count; i++)
        if (plan->slots[i] != NO_SLOT)
            slots[plan->slots[i]].pins++;
    claim->pinned = true;
    claim->loaded = 0;
    engine->claims.pinning++;
}

static void unpin_rows(struct engine *engine, struct claim *claim) {
    if (!claim->pinned)
        return;
    const struct plan *plan = claim->plan;
    for (uint32_t i = 0; i < plan->batch.row_count; i++)
        if (plan->slots[i] != NO_SLOT)
            cache_unpin(&engine->tiers[TIER_DEVICE], plan->slots[i]);
    claim->pinned = false;
    engine->claims.pinning--;
    engine->claims.releases++;
    engine->moved = true;
}

void claim_end(struct engine *engine, struct claim *claim) {
    unpin_rows(engine, claim);
    room_end_turn(engine, &claim->turn);
    fill_disown(&claim->filling);
    claim->state = CLAIM_NEW;
}

/* ---- Getting slots ---- */

static struct whereabouts find_rows(struct job *job, struct claim *claim) {
    struct plan *plan = claim->plan;
    bool first_look = claim->purpose == CLAIM_LOOKUP && !claim->counted;
    uint64_t began_ns = monotonic_ns();
    struct whereabouts found = locate_rows(job->engine, plan, first_look);
    for (uint32_t i = 0; first_look && i < plan->batch.table_count; i++)
        count_hits(plan->tables[i].table, TIER_DEVICE,
                   plan->batch.tables[i].row_count - plan->tables[i].missing,
                   plan->tables[i].missing);
    claim->counted = true;
    claim->since_ns = count_stage(job->model, STAGE_FIND, began_ns);
    return found;
}

static embc_status check_fit(struct job *job, const struct claim *claim) {
    const struct cache *cache = &job->engine->tiers[TIER_DEVICE];
    locate_want(job->engine, claim->plan);
    if (evict_fits(cache))
        return EMBC_OK;
    return FAIL(&job->error, EMBC_CACHE_TOO_SMALL,
                "this %s needs %s of rows at once, and cache.size is %s", claim->what,
                size_text(evict_size_needed(cache)).text,
                size_text(job->engine->counters.tiers[TIER_DEVICE].size_bytes).text);
}

static embc_status look(struct job *job, struct claim *claim, bool *resident) {
    struct engine *engine = job->engine;
    struct whereabouts found = find_rows(job, claim);
    if (!found.missing) {
        room_end_turn(engine, &claim->turn);
        *resident = !found.loading;
        if (found.loading)
            pin_rows(engine, claim);
        claim->state = found.loading ? CLAIM_LOADING : CLAIM_NEW;
    } else if (room_take_turn(engine, &claim->turn)) {
        TRY(check_fit(job, claim));
        pin_rows(engine, claim);
        claim->barrier = engine->outflow.added;
        claim->stuck = false;
        claim->state = CLAIM_EVICTING;
    } else {
        claim->state = CLAIM_QUEUED;
    }
    return EMBC_OK;
}

/* Nobody else changes what eviction is told while this claim has the turn. */
static embc_status make_room(struct job *job, struct claim *claim) {
    struct engine *engine = job->engine;
    struct cache *cache = &engine->tiers[TIER_DEVICE];
    if (claim->stuck && claim->releases == engine->claims.releases)
        return EMBC_OK;
    if (claim->backed_up && !outflow_has_room(&engine->outflow))
        return outflow_health(engine, &job->error);
    struct evictor evictor = evictor_for(engine, TIER_DEVICE, false);
    enum room room = claim->state == CLAIM_EMPTYING ? evict_pages_from(cache, 0, &evictor)
                                                    : evict_for_request(cache, &evictor);
    outflow_flush(engine);
    claim->backed_up = room == ROOM_LATER;
    claim->stuck = room == ROOM_NONE &&
                   (engine->claims.pinning > (uint32_t)claim->pinned || engine->inflow.loading);
    claim->releases = engine->claims.releases;
    if (room == ROOM_NO_MEMORY)
        return FAIL_NO_MEMORY(&job->error, "the cache's index");
    if (claim->backed_up)
        return outflow_health(engine, &job->error);
    if (claim->stuck)
        return EMBC_OK;
    if (room == ROOM_NONE) {
        unpin_rows(engine, claim);
        claim->state = CLAIM_EMPTYING;
    } else if (claim->state == CLAIM_EMPTYING) {
        claim->state = CLAIM_NEW;
    } else {
        claim->filling = (struct fill_owner){.error = &job->error};
        TRY(locate_claim(engine, claim->plan, claim->barrier, claim->purpose == CLAIM_LOOKUP,
                         &claim->filling, &job->error));
        room_end_turn(engine, &claim->turn);
        claim->since_ns = count_stage(job->model, STAGE_ROOM, claim->since_ns);
        claim->state = CLAIM_LOADING;
    }
    return EMBC_OK;
}

static embc_status await_rows(struct job *job, struct claim *claim) {
    const struct cache *cache = &job->engine->tiers[TIER_DEVICE];
    struct plan *plan = claim->plan;
    TRY(claim->filling.status);
    for (; claim->loaded < plan->batch.row_count; claim->loaded++) {
        uint8_t flags = cache->slots[plan->slots[claim->loaded]].flags;
        if (flags & SLOT_LOADING)
            return EMBC_OK;
        if (flags & SLOT_LOST) {
            /* Another's fill failed. This one tries for itself. */
            claim_end(job->engine, claim);
            return EMBC_OK;
        }
    }
    plan->located = true;
    plan->removals = cache->removals;
    count_stage(job->model, STAGE_FILL, claim->since_ns);
    claim->state = CLAIM_HELD;
    return EMBC_OK;
}

static embc_status get_slots(struct job *job, struct claim *claim, bool *resident) {
    for (;;) {
        enum claim_state before = claim->state;
        if (before == CLAIM_NEW) {
            TRY(look(job, claim, resident));
        } else if (before == CLAIM_QUEUED && room_take_turn(job->engine, &claim->turn)) {
            count_stage(job->model, STAGE_ROOM, claim->since_ns);
            claim->state = CLAIM_NEW;
        } else if (before == CLAIM_EVICTING || before == CLAIM_EMPTYING) {
            TRY(make_room(job, claim));
        } else if (before == CLAIM_LOADING) {
            TRY(await_rows(job, claim));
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

/* Copies out the rows that the open cut still needs, and that are about to change. */
static bool save_for_cut(struct engine *engine, const struct claim *claim, struct model *model) {
    const struct plan *plan = claim->plan;
    struct slot *slots = engine->tiers[TIER_DEVICE].slots;
    bool saved = true;
    for (uint32_t t = 0; saved && t < plan->batch.table_count; t++) {
        const struct table *table = plan->tables[t].table;
        if (claim->purpose != CLAIM_CHANGE && !table->record.census)
            continue;
        uint32_t end = plan->batch.tables[t].first_row + plan->batch.tables[t].row_count;
        for (uint32_t i = plan->batch.tables[t].first_row; saved && i < end; i++) {
            __builtin_prefetch(&slots[plan->slots[min_u64(i + AHEAD, end - 1)]]);
            const struct slot *row = &slots[plan->slots[i]];
            if (in_cut(&model->cut, row) &&
                (claim->purpose == CLAIM_CHANGE || is_expired(table, row)))
                saved = cut_copy_row(engine, plan->slots[i]);
        }
    }
    outflow_flush(engine);
    return saved;
}

/* An expired row keeps its stamp and its dirty mark, so that it still hides older versions. */
static void blank_expired(struct engine *engine, const struct plan *plan) {
    struct slot *slots = engine->tiers[TIER_DEVICE].slots;
    struct births births;
    births.count = 0;
    for (uint32_t t = 0; t < plan->batch.table_count; t++) {
        const struct table *table = plan->tables[t].table;
        uint32_t end = plan->batch.tables[t].first_row + plan->batch.tables[t].row_count;
        for (uint32_t i = plan->batch.tables[t].first_row; table->record.census && i < end; i++) {
            __builtin_prefetch(&slots[plan->slots[min_u64(i + AHEAD, end - 1)]]);
            struct slot *row = &slots[plan->slots[i]];
            if (is_expired(table, row)) {
                row->flags &= (uint8_t)~SLOT_EXISTS;
                births_add(engine, &births, table, plan->slots[i]);
            }
        }
    }
    births_flush(engine, &births);
}

embc_status claim_advance(struct job *job, struct claim *claim, bool *ready) {
    struct engine *engine = job->engine;
    *ready = false;
    TRY(job_wanted(job));
    if (claim->drops != engine->claims.drops)
        TRY(plan_check_tables(claim->plan, &job->error));
    claim->drops = engine->claims.drops;

    if (claim->saving && !outflow_has_room(&engine->outflow))
        return outflow_health(engine, &job->error);
    bool resident = false;
    TRY(get_slots(job, claim, &resident));
    claim->saving =
        resident && cut_has_rows(&job->model->cut) && !save_for_cut(engine, claim, job->model);
    if (claim->saving)
        return outflow_health(engine, &job->error);
    if (resident)
        blank_expired(engine, claim->plan);
    *ready = resident;
    return EMBC_OK;
}
