#include "daemon/tiering/slot_lists.h"

#include "daemon/tiering/internal.h"

#include <stdatomic.h>

/* What a row costs in each pass, in the unit of pool_spread(). */
enum { TEST_WORK = 4, DROP_WORK = 8, DEMOTE_WORK = 16 };

static uint32_t blocks_of(uint64_t rows) {
    return (uint32_t)divide_up(rows, BLOCK_ROWS);
}

static struct slot_list block_of(struct slot_list list, uint32_t block) {
    uint32_t begin = block * BLOCK_ROWS;
    return (struct slot_list){list.tier, list.slots + begin,
                              (uint32_t)min_u64(BLOCK_ROWS, list.count - begin)};
}

static uint32_t slot_bytes_of(const struct tiering *tiering, struct slot_list list) {
    return table_of(tiering, &tiering->tiers[list.tier].slots[list.slots[0]])->layout.slot_bytes;
}

static void prefetch_slots(const struct tiering *tiering, struct slot_list list) {
    for (uint32_t i = 0; i < list.count; i++)
        prefetch_to_write(&tiering->tiers[list.tier].slots[list.slots[i]]);
}

/* ---- Choosing ---- */

struct slot_list slots_take(struct slot_list *list, uint32_t count) {
    struct slot_list taken = {list->tier, list->slots, count};
    list->slots += count;
    list->count -= count;
    return taken;
}

/* Those that pass fill `chosen` from its start, and the others from its end. */
struct row_choice {
    const struct tiering *tiering;
    struct row_test test;
    struct slot_list list;
    uint32_t *chosen;
    _Atomic uint32_t passed;
    _Atomic uint32_t failed;
};

static void partition_block(void *context, uint32_t block, uint32_t thread) {
    (void)thread;
    struct row_choice *choice = context;
    const struct tiering *tiering = choice->tiering;
    const struct row_test test = choice->test;
    struct slot_list list = block_of(choice->list, block);
    struct slot *slots = tiering->tiers[list.tier].slots;
    uint32_t passing[BLOCK_ROWS];
    uint32_t failing[BLOCK_ROWS];
    uint32_t passed = 0;
    prefetch_slots(tiering, list);
    for (uint32_t i = 0; i < list.count; i++) {
        passing[passed] = failing[i - passed] = list.slots[i];
        passed += test.passes(tiering, test.context, &slots[list.slots[i]]);
    }
    uint32_t failed = list.count - passed;
    memcpy(choice->chosen + atomic_fetch_add(&choice->passed, passed), passing,
           passed * sizeof *passing);
    memcpy(choice->chosen + choice->list.count - atomic_fetch_add(&choice->failed, failed) - failed,
           failing, failed * sizeof *failing);
}

struct slot_list slots_take_if(struct tiering *tiering, struct slot_list *list,
                               struct row_test test) {
    struct row_choice choice = {tiering, test, *list, .chosen = tiering->scratch->partitioned};
    pool_spread(tiering->pool, blocks_of(list->count), (uint64_t)list->count * TEST_WORK,
                partition_block, &choice);
    if (choice.passed && choice.failed)
        memcpy(list->slots, choice.chosen, list->count * sizeof *list->slots);
    return slots_take(list, choice.passed);
}

struct row_likeness {
    const struct model *model;
    uint32_t slot_bytes;
    uint8_t dirty;
};

static bool is_alike(const struct tiering *tiering, const void *context, struct slot *row) {
    const struct row_likeness *like = context;
    const struct table *table = table_of(tiering, row);
    return table->model == like->model && table->layout.slot_bytes == like->slot_bytes &&
           row->dirty == like->dirty;
}

struct slot_list slots_take_alike(struct tiering *tiering, struct slot_list *list) {
    const struct slot *first = &tiering->tiers[list->tier].slots[list->slots[0]];
    const struct table *table = table_of(tiering, first);
    struct row_likeness like = {table->model, table->layout.slot_bytes, first->dirty};
    return slots_take_if(tiering, list, (struct row_test){is_alike, &like});
}

struct tier_window {
    struct row_choice choice; /* its list has only a tier */
    uint32_t begin;
    uint32_t end;
};

static void sweep_block(void *context, uint32_t block, uint32_t thread) {
    (void)thread;
    struct tier_window *window = context;
    const struct tiering *tiering = window->choice.tiering;
    const struct row_test test = window->choice.test;
    struct slot *slots = tiering->tiers[window->choice.list.tier].slots;
    uint32_t begin = window->begin + block * BLOCK_ROWS;
    uint32_t passing[BLOCK_ROWS];
    uint32_t passed = 0;
    for (uint64_t slot = begin, end = min_u64(slot + BLOCK_ROWS, window->end); slot < end; slot++) {
        passing[passed] = (uint32_t)slot;
        passed += slots[slot].table && test.passes(tiering, test.context, &slots[slot]);
    }
    if (passed)
        memcpy(window->choice.chosen + atomic_fetch_add(&window->choice.passed, passed), passing,
               passed * sizeof *passing);
}

/* A position has the tier in its high half, so that it stays put when a tier grows. */
uint64_t slots_sweep_end(const struct tiering *tiering) {
    return UINT64_C(1) << 32 | cache_slot_end(&tiering->tiers[TIER_DEVICE]);
}

struct slot_list slots_sweep(struct tiering *tiering, uint64_t *position, uint32_t enough,
                             struct row_test test) {
    if (*position >> 32 == 0 && *position >= cache_slot_end(&tiering->tiers[TIER_HOST]))
        *position = UINT64_C(1) << 32;
    enum tier tier = *position >> 32 ? TIER_DEVICE : TIER_HOST;
    uint32_t tier_end = cache_slot_end(&tiering->tiers[tier]);
    struct tier_window window = {
        {tiering, test, {.tier = tier}, .chosen = tiering->scratch->listed[tier]},
        .end = (uint32_t)*position};
    enough = (uint32_t)min_u64(enough, BATCH_ROWS / 2);
    do {
        window.begin = window.end;
        uint32_t slots = (uint32_t)min_u64(max_u64(enough, BLOCK_ROWS), tier_end - window.begin);
        window.end += slots;
        pool_spread(tiering->pool, blocks_of(slots), slots, sweep_block, &window);
    } while (window.end < tier_end && window.choice.passed < enough &&
             !pool_turn_is_over(tiering->pool));
    *position += window.end - (uint32_t)*position;
    return (struct slot_list){tier, window.choice.chosen, window.choice.passed};
}

/* ---- Leaving a tier ---- */

enum { TALLIES = 32 };

/* The rows of one table that a task has taken out, and not yet counted. Counting each by itself
 * would have all threads fight over a few cache lines. */
struct departures {
    uint32_t table;
    uint32_t flags; /* that any of them has */
    uint32_t by_mark[MARK_END];
};

struct leaving {
    struct tiering *tiering;
    struct slot_list list;
    uint32_t slot_bytes;
    const uint32_t *host_slots; /* where they go; NULL if they are dropped */
};

static void count_departures(const struct leaving *leaving, struct departures *gone) {
    struct table *table = leaving->tiering->tables->tables[gone->table];
    struct model_rows *of_model = &table->model->rows;
    uint64_t dirty = gone->by_mark[FIRST_MARK] + gone->by_mark[MARK_END - 1];
    uint64_t rows = gone->by_mark[0] + dirty;
    shared_add(&table->cached_rows[leaving->list.tier], -rows);
    if (!table->dead)
        count_evictions(table, leaving->list.tier, rows);
    if (leaving->host_slots) {
        shared_add(&table->cached_rows[TIER_HOST], rows);
    } else if (dirty) {
        for (uint32_t mark = FIRST_MARK; mark < MARK_END; mark++)
            shared_add(&of_model->dirty_counts[mark], -(uint64_t)gone->by_mark[mark]);
        shared_add(&of_model->dirty_bytes, -(dirty * leaving->slot_bytes));
    } else if (gone->flags & (SLOT_EXISTS | SLOT_ABSENT)) {
        __atomic_store_n(&table->spilled, true, __ATOMIC_RELAXED);
    }
    *gone = (struct departures){0};
}

static void count_block(const struct leaving *leaving, struct slot_list list) {
    struct departures tallies[TALLIES] = {0};
    const struct slot *slots = leaving->tiering->tiers[list.tier].slots;
    for (uint32_t i = 0; i < list.count; i++) {
        const struct slot *row = &slots[list.slots[i]];
        struct departures *gone = &tallies[row->table % TALLIES];
        if (gone->table && gone->table != row->table)
            count_departures(leaving, gone);
        gone->table = row->table;
        gone->flags |= row->flags;
        gone->by_mark[row->dirty]++;
    }
    for (uint32_t i = 0; i < TALLIES; i++)
        if (tallies[i].table)
            count_departures(leaving, &tallies[i]);
}

static void enter_host(const struct leaving *leaving, struct slot_list list, uint32_t first) {
    struct cache *tiers = leaving->tiering->tiers;
    const uint32_t *host_slots = leaving->host_slots + first;
    struct tier_move *moves = leaving->tiering->scratch->tier_moves + first;
    struct slot rows[BLOCK_ROWS];
    if (!list.count)
        return;
    for (uint32_t i = 0; i < list.count; i++) {
        rows[i] = tiers[TIER_DEVICE].slots[list.slots[i]];
        if (rows[i].flags & SLOT_ABSENT)
            tiers[TIER_HOST].absences[host_slots[i]] = tiers[TIER_DEVICE].absences[list.slots[i]];
    }
    cache_add_many(&tiers[TIER_HOST], host_slots, rows, list.count);
    for (uint32_t i = 0; i < list.count; i++)
        moves[i] =
            (struct tier_move){cache_place(&tiers[TIER_DEVICE], list.slots[i], leaving->slot_bytes),
                               cache_place(&tiers[TIER_HOST], host_slots[i], leaving->slot_bytes)};
}

static void leave_block(void *context, uint32_t block, uint32_t thread) {
    (void)thread;
    const struct leaving *leaving = context;
    struct slot_list list = block_of(leaving->list, block);
    prefetch_slots(leaving->tiering, list);
    count_block(leaving, list);
    if (leaving->host_slots)
        enter_host(leaving, list, block * BLOCK_ROWS);
    cache_drop_many(&leaving->tiering->tiers[list.tier], leaving->slot_bytes, list.slots,
                    list.count);
}

void slots_drop(struct tiering *tiering, struct slot_list list) {
    if (!list.count)
        return;
    pool_spread(tiering->pool, blocks_of(list.count), (uint64_t)list.count * DROP_WORK, leave_block,
                &(struct leaving){tiering, list, slot_bytes_of(tiering, list), NULL});
    tiering->host_evictions += list.tier == TIER_HOST;
}

void slots_demote(struct tiering *tiering, struct slot_list *list) {
    if (!list->count)
        return;
    struct backend *backend = tiering->backend;
    uint32_t bytes = slot_bytes_of(tiering, *list);
    uint32_t count = list->count;
    const uint32_t *host_slots = cache_take_slots(&tiering->tiers[TIER_HOST], bytes, &count);
    if (!count)
        return;
    pool_spread(tiering->pool, blocks_of(count), (uint64_t)count * DEMOTE_WORK, leave_block,
                &(struct leaving){tiering, slots_take(list, count), bytes, host_slots});
    backend->ops->demote(backend, &(struct move_list){tiering->scratch->tier_moves, count, bytes},
                         1);
    tiering->demoted = backend->ops->fence(backend);
}
