/* Random operations on whole rows, held to plain copies in the order called. */
#include "tests/c/backend_trial.h"

#include "kernels/rounding.h"
#include "protocol/base/util.h"

#include <string.h>

/* Slot i of each memory holds a row of table i % KINDS, with a gap after it. */
enum { KINDS = 3, STRIDE = 256, LISTS_OF_A_KIND = 4, LISTS = KINDS * LISTS_OF_A_KIND };
enum moved_memory { FIRST_TIER, RAM_TIER, STAGING, MEMORIES };

struct move_trial {
    struct backend *backend;
    uint32_t slots;
    uint64_t random;
    struct row_layout layouts[KINDS];
    struct buffer staging;
    char *expected[MEMORIES];
    bool *unfenced; /* by slot of the RAM tier: demoted since `demoted` was set */
    uint64_t demoted;
    struct row_move *moves;
    struct tier_move *tiered;
    struct row_init *inits;
};

static uint32_t below(struct move_trial *t, uint32_t bound) {
    return (uint32_t)(scramble(++t->random) % bound);
}

/* Two slots of one kind for each of some rows. No slot comes twice on either side. */
static uint32_t draw_moves(struct move_trial *t, bool all) {
    uint32_t shift = all ? 0 : KINDS * below(t, t->slots / KINDS), share = 1 + below(t, 3);
    uint32_t count = 0;
    for (uint32_t kind = 0; kind < KINDS; kind++)
        for (uint32_t slot = kind; slot < t->slots; slot += KINDS)
            if (all || below(t, share) == 0)
                t->moves[count++] =
                    (struct row_move){(uint64_t)slot * STRIDE, (slot + shift) % t->slots * STRIDE,
                                      t->layouts[kind].slot_bytes};
    return count;
}

static void move_staged(struct move_trial *t, enum moved_memory to, enum moved_memory from,
                        bool all) {
    const struct backend_ops *ops = t->backend->ops;
    uint32_t count = draw_moves(t, all);
    for (const struct row_move *move = t->moves; move < t->moves + count; move++)
        memcpy(t->expected[to] + (to == STAGING ? move->offset : move->place),
               t->expected[from] + (from == STAGING ? move->offset : move->place), move->bytes);
    (from == STAGING      ? ops->upload
     : from == FIRST_TIER ? ops->download
                          : ops->download_host)(t->backend, &t->staging, t->moves, count);
    memset(t->moves, 0xFF, count * sizeof *t->moves);
}

static void set_fence(struct move_trial *t) {
    t->demoted = t->backend->ops->fence(t->backend);
    memset(t->unfenced, 0, t->slots);
}

static void change_tiers(struct move_trial *t, bool promote, bool all) {
    uint32_t count = draw_moves(t, all), used = 0;
    struct move_list lists[LISTS] = {0};
    for (uint32_t i = 0; i < count; i++) {
        struct row_move move = t->moves[i];
        if (promote && t->unfenced[move.offset / STRIDE])
            continue;
        t->unfenced[move.offset / STRIDE] = !promote;
        char *first = t->expected[FIRST_TIER] + move.place;
        char *host = t->expected[RAM_TIER] + move.offset;
        memcpy(promote ? first : host, promote ? host : first, move.bytes);
        uint32_t slot = move.place / STRIDE; /* the last list of each kind stays empty */
        struct move_list *list =
            &lists[slot % KINDS * LISTS_OF_A_KIND + slot * (LISTS_OF_A_KIND - 1) / t->slots];
        if (!list->count++)
            *list = (struct move_list){t->tiered + used, 1, move.bytes};
        t->tiered[used++] = (struct tier_move){move.place, move.offset};
    }
    if (promote)
        t->backend->ops->promote(t->backend, lists, LISTS, t->demoted);
    else
        t->backend->ops->demote(t->backend, lists, LISTS);
    memset(t->tiered, 0xFF, used * sizeof *t->tiered);
}

static void initialize_some(struct move_trial *t) {
    uint32_t count = draw_moves(t, false);
    struct init_list lists[KINDS + 1] = {0};
    for (uint32_t i = 0; i < count; i++) {
        uint32_t kind = t->moves[i].place / STRIDE % KINDS;
        t->inits[i] = (struct row_init){t->moves[i].place, ++t->random};
        row_initialize(&t->layouts[kind], t->random, t->expected[FIRST_TIER] + t->moves[i].place);
        if (!lists[kind + 1].count++)
            lists[kind + 1] = (struct init_list){&t->layouts[kind], t->inits + i, 1};
    }
    t->backend->ops->initialize(t->backend, lists, KINDS + 1);
    memset(t->inits, 0xFF, count * sizeof *t->inits);
}

static void call_one(struct move_trial *t) {
    uint32_t choice = below(t, 9);
    if (choice < 4)
        change_tiers(t, choice % 2, false);
    else if (choice < 6)
        move_staged(t, STAGING, choice % 2 ? FIRST_TIER : RAM_TIER, false);
    else if (choice == 6)
        move_staged(t, FIRST_TIER, STAGING, false);
    else if (choice == 7)
        initialize_some(t);
    else
        set_fence(t);
}

static void expect_staging(struct move_trial *t, struct backend_rig *rig) {
    rig_finish(rig);
    assert_true(memcmp(t->staging.host, t->expected[STAGING], (size_t)t->slots * STRIDE) == 0);
}

void check_random_moves(struct backend_rig *rig, uint32_t slots, uint32_t calls) {
    slots -= slots % KINDS;
    size_t bytes = (size_t)slots * STRIDE;
    const struct backend_ops *ops = rig->backend->ops;
    struct move_trial t = {rig->backend,
                           slots,
                           .unfenced = test_calloc(slots, 1),
                           .moves = test_calloc(slots, sizeof *t.moves),
                           .tiered = test_calloc(slots, sizeof *t.tiered),
                           .inits = test_calloc(slots, sizeof *t.inits)};
    static const uint32_t dims[KINDS] = {4, 20, 48};
    for (int kind = 0; kind < KINDS; kind++) {
        struct table_spec spec = {dims[kind], .init = EMBC_UNIFORM, .init_scale = 1};
        t.layouts[kind] = row_layout_of("t", &spec);
        assert_int_equal(t.layouts[kind].slot_bytes, t.layouts[kind].row_bytes);
    }
    for (int memory = 0; memory < MEMORIES; memory++)
        t.expected[memory] = test_calloc(bytes, 1);
    assert_int_equal(ops->resize(t.backend, bytes, NULL), EMBC_OK);
    assert_int_equal(ops->resize_host(t.backend, bytes, NULL), EMBC_OK);
    assert_int_equal(ops->create_buffer(t.backend, BUFFER_STAGING, bytes, &t.staging, NULL),
                     EMBC_OK);
    for (size_t i = 0; i < bytes / sizeof(uint32_t); i++)
        ((uint32_t *)t.staging.host)[i] = (uint32_t)i;
    memcpy(t.expected[STAGING], t.staging.host, bytes);
    move_staged(&t, FIRST_TIER, STAGING, true);
    change_tiers(&t, false, true);

    for (uint32_t call = 1; call <= calls; call++) {
        call_one(&t);
        if (call % 20 == 0)
            expect_staging(&t, rig);
        /* The RAM tier keeps its rows as it grows, shrinks, and fails to grow. */
        if (call % 23 == 0)
            assert_int_equal(ops->resize_host(t.backend, bytes + call % 2 * 5 * MIB, NULL),
                             EMBC_OK);
    }
    assert_int_equal(ops->resize_host(t.backend, UINT64_C(1) << 60, NULL), EMBC_NO_MEMORY);
    for (enum moved_memory tier = FIRST_TIER; tier <= RAM_TIER; tier++) {
        move_staged(&t, STAGING, tier, true);
        expect_staging(&t, rig);
    }
    assert_int_equal(ops->resize_host(t.backend, 0, NULL), EMBC_OK);
    ops->destroy_buffer(t.backend, &t.staging);
    void *blocks[] = {t.unfenced,    t.moves,       t.tiered,     t.inits,
                      t.expected[0], t.expected[1], t.expected[2]};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        test_free(blocks[i]);
}
