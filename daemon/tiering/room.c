#include "daemon/tiering/room.h"

#include "daemon/tiering/internal.h"
#include "daemon/tiering/pins.h"
#include "protocol/base/memory.h"

/* ---- Turns ---- */

static struct room_turn *next_in_line(const struct tiering *tiering) {
    struct room_turn *turn = TAILQ_FIRST(&tiering->room_queue);
    while (turn && turn->model && turn->model->rows.stalled)
        turn = TAILQ_NEXT(turn, link);
    return turn;
}

static void end_stall(struct room_turn *turn) {
    if (turn->stalled)
        turn->model->rows.stalled = false;
    turn->stalled = false;
}

bool room_take_turn(struct tiering *tiering, struct room_turn *turn, struct model *model) {
    if (!turn->queued) {
        *turn = (struct room_turn){.queued = true, .model = model};
        TAILQ_INSERT_TAIL(&tiering->room_queue, turn, link);
    }
    end_stall(turn);
    if (!tiering->room_holder && next_in_line(tiering) == turn)
        tiering->room_holder = turn;
    return tiering->room_holder == turn;
}

void room_stall(struct tiering *tiering, struct room_turn *turn) {
    turn->stalled = turn->model->rows.stalled = true;
    tiering->room_holder = NULL;
    tiering->changed |= next_in_line(tiering) != NULL;
}

void room_end_turn(struct tiering *tiering, struct room_turn *turn) {
    if (!turn->queued)
        return;
    end_stall(turn);
    TAILQ_REMOVE(&tiering->room_queue, turn, link);
    turn->queued = false;
    if (tiering->room_holder == turn)
        tiering->room_holder = NULL;
    tiering->changed |= !TAILQ_EMPTY(&tiering->room_queue);
}

bool room_is_free(const struct tiering *tiering, const struct model *model) {
    return !tiering->room_holder && !next_in_line(tiering) && !model->rows.stalled &&
           !model->rows.forgetting;
}

/* ---- Evicting ---- */

#define FOR_REQUEST UINT32_MAX

/* What one call knows as it evicts. */
struct evictor {
    struct tiering *tiering;
    const struct model *model;
    bool passed_over[TIER_COUNT]; /* some other model's dirty rows are unsaveable */
};

static struct table_rule *rules_of(const struct tiering *tiering, enum tier tier) {
    return tiering->rules + (size_t)tier * tiering->rule_capacity;
}

static bool reserve_rules(struct tiering *tiering) {
    uint32_t capacity = tiering->tables->capacity + 1;
    if (capacity <= tiering->rule_capacity)
        return true;
    struct table_rule *rules = memory_resize(tiering->rules, capacity, TIER_COUNT * sizeof *rules);
    if (rules) {
        tiering->rules = rules;
        tiering->rule_capacity = capacity;
    }
    return rules != NULL;
}

static void make_rules(struct tiering *tiering, enum tier tier) {
    if (tiering->tiers[tier].rules)
        return;
    struct table_rule *rules = rules_of(tiering, tier);
    for (uint32_t i = 0; i < tiering->rule_capacity; i++)
        rules[i] = (struct table_rule){NO_CEILING, false};
    rank_forecasts(tiering, rules);
    tiering->tiers[tier].rules = rules;
}

static void pass_over(struct evictor *evictor, enum tier tier, const struct model *model) {
    make_rules(evictor->tiering, tier);
    for (uint32_t i = 0; i < model->table_count; i++)
        rules_of(evictor->tiering, tier)[model->tables[i]->number].unsaveable =
            !model->tables[i]->dead;
    evictor->passed_over[tier] = true;
    embc_error cause;
    if (store_health(model->store, &cause) != EMBC_OK)
        evictor->tiering->passed_over = cause;
}

static bool needs_no_saving(const struct tiering *tiering, const void *context, struct slot *row) {
    (void)context;
    return !row->dirty || table_of(tiering, row)->dead;
}

/* Takes victims out of the cache altogether. Those that cannot be saved stay. */
static enum obstacle expel(struct evictor *evictor, struct slot_list list) {
    struct tiering *tiering = evictor->tiering;
    slots_drop(tiering, slots_take_if(tiering, &list, (struct row_test){needs_no_saving, NULL}));
    while (list.count) {
        struct slot_list alike = slots_take_alike(tiering, &list);
        const struct model *model =
            table_of(tiering, &tiering->tiers[list.tier].slots[alike.slots[0]])->model;
        enum obstacle obstacle = eviction_queue_add(tiering, &alike, false);
        slots_drop(tiering, alike);
        if (obstacle == OBSTACLE_STORE && model != evictor->model)
            pass_over(evictor, list.tier, model);
        else if (obstacle != OBSTACLE_NONE)
            return obstacle;
    }
    return OBSTACLE_NONE;
}

/* Gives OBSTACLE_NONE and a list, which may be empty, or else sets `finished`. */
static enum obstacle choose(struct evictor *evictor, enum tier tier, uint32_t first_page,
                            struct slot_list *list, bool *finished) {
    struct tiering *tiering = evictor->tiering;
    struct cache *cache = &tiering->tiers[tier];
    if (!LIST_EMPTY(&tiering->lookaheads))
        make_rules(tiering, tier);
    /* No round of demotions displaces much of the RAM tier. */
    uint64_t host_bytes = tier == TIER_DEVICE ? tiering->size_bytes[TIER_HOST] : 0;
    struct victims victims = {tiering->scratch->listed[tier], batch_rows(tiering, UINT32_MAX),
                              .most_bytes = host_bytes ? host_bytes / 4 : UINT64_MAX};
    enum room room = first_page == FOR_REQUEST ? evict_for_request(cache, &victims)
                                               : evict_pages_from(cache, first_page, &victims);
    *list = (struct slot_list){tier, victims.slots, victims.count};
    *finished = room != ROOM_VICTIMS;
    if (room == ROOM_NONE)
        return evictor->passed_over[tier] ? OBSTACLE_OTHER_STORE : OBSTACLE_PINS;
    return room == ROOM_NO_MEMORY ? OBSTACLE_MEMORY : OBSTACLE_NONE;
}

static enum obstacle make_host_room(struct evictor *evictor, struct slot_list demoted) {
    struct tiering *tiering = evictor->tiering;
    const struct slot *first = &tiering->tiers[TIER_DEVICE].slots[demoted.slots[0]];
    evict_begin(&tiering->tiers[TIER_HOST]);
    evict_want(&tiering->tiers[TIER_HOST], table_of(tiering, first)->layout.slot_bytes,
               demoted.count, demoted.count);
    for (;;) {
        struct slot_list list;
        bool finished;
        enum obstacle obstacle = choose(evictor, TIER_HOST, FOR_REQUEST, &list, &finished);
        if (finished || (obstacle = expel(evictor, list)) != OBSTACLE_NONE)
            return obstacle;
    }
}

static bool is_worth_keeping(const struct tiering *tiering, const void *context, struct slot *row) {
    (void)context;
    return (row->dirty || (row->flags & (SLOT_EXISTS | SLOT_ABSENT))) &&
           !table_of(tiering, row)->dead;
}

/* Victims of the first tier go to the RAM tier. They wait for it if it is only short of room in the
 * queue or the caller's store, and else pass it by. */
static enum obstacle demote(struct evictor *evictor, struct slot_list list) {
    struct tiering *tiering = evictor->tiering;
    struct slot_list kept =
        slots_take_if(tiering, &list, (struct row_test){is_worth_keeping, NULL});
    slots_drop(tiering, list);
    if (!kept.count)
        return OBSTACLE_NONE;
    enum obstacle obstacle = make_host_room(evictor, kept);
    slots_demote(tiering, &kept);
    return obstacle == OBSTACLE_QUEUE || obstacle == OBSTACLE_STORE ? obstacle
                                                                    : expel(evictor, kept);
}

static enum obstacle evict(struct tiering *tiering, const struct model *model, enum tier tier,
                           uint32_t first_page, bool revoke) {
    struct evictor evictor = {tiering, model, {false}};
    if (!reserve_rules(tiering))
        return OBSTACLE_MEMORY;
    tiering->tiers[TIER_DEVICE].rules = tiering->tiers[TIER_HOST].rules = NULL;
    tiering->passed_over.status = EMBC_OK;
    bool demotes = tier == TIER_DEVICE && tiering->tiers[TIER_HOST].page_count;
    for (uint32_t revoked = 1;;) {
        struct slot_list list;
        bool finished;
        enum obstacle obstacle = choose(&evictor, tier, first_page, &list, &finished);
        bool crowded = obstacle == OBSTACLE_PINS || obstacle == OBSTACLE_OTHER_STORE;
        /* Each look costs a turn of the hand, so it revokes twice as many each time. */
        if (crowded && revoke && pins_revoke(tiering, revoked)) {
            revoked *= 2;
            continue;
        }
        if (finished || (obstacle = (demotes ? demote : expel)(&evictor, list)) != OBSTACLE_NONE)
            return obstacle;
        /* What it has passed over would have to be found out again. */
        if (pool_turn_is_over(tiering->pool) && !evictor.passed_over[tier])
            return OBSTACLE_TURN;
    }
}

enum obstacle room_make(struct tiering *tiering, struct model *model, bool revoke) {
    return evict(tiering, model, TIER_DEVICE, FOR_REQUEST, revoke);
}

enum obstacle room_empty(struct tiering *tiering, struct model *model, enum tier tier,
                         uint32_t first_page) {
    return evict(tiering, model, tier, first_page, tier == TIER_DEVICE);
}
