#include "daemon/cache/evict.h"
#include "daemon/cache/pages.h"
#include "protocol/base/util.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdlib.h>

struct rig {
    struct pool *pool;
    struct ranking ranking;
    struct cache cache;
    uint64_t evicted;
    uint64_t outlet; /* victims that it will still take */
    uint64_t random;
    uint32_t victims[4096];
};

struct dropping {
    struct cache *cache;
    const struct victims *victims;
};

static void drop_one(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct dropping *all = context;
    cache_drop_many(all->cache, all->victims->slot_bytes, &all->victims->slots[index], 1);
}

/* Drops victims, on several threads, until there is room. ROOM_VICTIMS if the outlet closes first.
 */
static enum room make_room(struct rig *rig, uint32_t first_page) {
    for (;;) {
        struct victims victims = {rig->victims, COUNT_OF(rig->victims), .most_bytes = UINT64_MAX};
        enum room room = first_page == NO_PAGE
                             ? evict_for_request(&rig->cache, &victims)
                             : evict_pages_from(&rig->cache, first_page, &victims);
        if (room != ROOM_VICTIMS)
            return room;
        uint32_t count = (uint32_t)min_u64(victims.count, rig->outlet);
        for (uint32_t i = 0; i < count; i++)
            assert_false(rig->cache.slots[rig->victims[i]].flags & SLOT_LOADING);
        pool_spread(rig->pool, count, 8 * (uint64_t)count, drop_one,
                    &(struct dropping){&rig->cache, &victims});
        rig->outlet -= count;
        rig->evicted += count;
        if (count < victims.count)
            return ROOM_VICTIMS;
    }
}

static void resize(struct rig *rig, uint64_t bytes) {
    struct cache *cache = &rig->cache;
    uint32_t page_bytes = page_bytes_after_resize(cache, bytes);
    uint32_t page_count = (uint32_t)(bytes / page_bytes);
    assert_true(pages_reserve(cache, page_count));
    assert_int_equal(make_room(rig, page_bytes == cache->page_bytes ? page_count : 0), ROOM_MADE);
    pages_resize(cache, page_bytes, page_count);
}

static int set_up(void **state) {
    struct rig *rig = *state = calloc(1, sizeof *rig);
    policy_init(&rig->ranking.policy);
    rig->outlet = UINT64_MAX;
    assert_int_equal(pool_create(3, &rig->pool, NULL), EMBC_OK);
    assert_int_equal(cache_init(&rig->cache, rig->pool, &rig->ranking, NULL), EMBC_OK);
    resize(rig, MIB);
    return 0;
}

static int tear_down(void **state) {
    struct rig *rig = *state;
    cache_check(&rig->cache);
    cache_free(&rig->cache);
    pool_destroy(rig->pool);
    free(rig);
    return 0;
}

static uint64_t random_below(struct rig *rig, uint64_t bound) {
    return (hash_key(++rig->random, 1) >> 32) % bound;
}

static enum room want(struct rig *rig, uint32_t slot_bytes, uint64_t rows) {
    evict_begin(&rig->cache);
    evict_want(&rig->cache, slot_bytes, rows, rows);
    return make_room(rig, NO_PAGE);
}

struct adding {
    struct cache *cache;
    const uint32_t *slots;
    struct slot first;
};

static void add_one(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    const struct adding *all = context;
    struct slot row = all->first;
    row.key += index;
    cache_add_many(all->cache, &all->slots[index], &row, 1);
}

/* A table's number is its slot size here. */
static void add_rows(struct rig *rig, uint32_t slot_bytes, uint64_t first, uint64_t count,
                     struct slot like) {
    assert_int_equal(want(rig, slot_bytes, count), ROOM_MADE);
    like.table = slot_bytes;
    like.heat = policy_fresh(&rig->ranking.policy);
    like.key = first;
    uint32_t taken = (uint32_t)count;
    struct adding all = {&rig->cache, cache_take_slots(&rig->cache, slot_bytes, &taken), like};
    assert_int_equal(taken, count);
    pool_spread(rig->pool, taken, 8 * count, add_one, &all);
}

static uint64_t count_cached(const struct rig *rig, uint32_t table, uint64_t first,
                             uint64_t count) {
    uint64_t cached = 0;
    for (uint64_t key = first; key < first + count; key++)
        cached += cache_find(&rig->cache, table, key) != NO_SLOT;
    return cached;
}

static void assert_no_bytes_shared(const struct cache *cache) {
    uint64_t units = (uint64_t)cache->page_count * cache->page_bytes / MIN_SLOT_BYTES;
    bool *taken = calloc(units, sizeof *taken);
    for (uint32_t slot = 0; slot < cache_slot_end(cache); slot++) {
        uint32_t bytes = cache->slots[slot].table;
        uint64_t place = cache_place(cache, slot, bytes);
        assert_true(!bytes || place % (bytes % 64 ? MIN_SLOT_BYTES : 64) == 0);
        for (uint64_t at = place; at < place + bytes; at += MIN_SLOT_BYTES) {
            assert_true(at / MIN_SLOT_BYTES < units && !taken[at / MIN_SLOT_BYTES]);
            taken[at / MIN_SLOT_BYTES] = true;
        }
    }
    free(taken);
}

static void rows_of_any_sizes_never_overlap_through_evictions_and_resizes(void **state) {
    struct rig *rig = *state;
    static const uint32_t sizes[] = {16, 48, 64, 272, 768, 4112, 20480, MAX_SLOT_BYTES};
    static const uint64_t budgets[] = {MIB, 3 * MIB, 2 * MIB + 12345, MIB, 8 * MIB};
    for (uint64_t round = 0, next_key = 0; round < 300; round++) {
        if (round % 40 == 39)
            resize(rig, budgets[random_below(rig, COUNT_OF(budgets))]);
        uint32_t bytes = sizes[random_below(rig, COUNT_OF(sizes))];
        uint64_t count = 1 + random_below(rig, min_u64(4000, 700 * KIB / bytes));
        policy_advance(&rig->ranking.policy, count * bytes, MIB);
        add_rows(rig, bytes, next_key, count, (struct slot){0});
        assert_int_equal(count_cached(rig, bytes, next_key, count), count);
        next_key += count;
        if (round % 20 == 0) {
            cache_check(&rig->cache);
            assert_no_bytes_shared(&rig->cache);
        }
    }
    assert_true(rig->evicted > 10000);
}

static void finding_many_agrees_with_finding_each(void **state) {
    struct rig *rig = *state;
    enum { COUNT = 30000 };
    static uint64_t keys[COUNT];
    static uint32_t slots[COUNT];
    for (uint64_t first = 0; first < COUNT; first += 3000)
        add_rows(rig, 64, first, 3000, (struct slot){0});
    for (uint32_t i = 0; i < COUNT; i++)
        keys[i] = i;
    cache_find_many(&rig->cache, 64, keys, COUNT, slots);
    for (uint32_t i = 0; i < COUNT; i++)
        assert_int_equal(slots[i], cache_find(&rig->cache, 64, i));
    assert_int_equal(count_cached(rig, 64, 0, COUNT), MIB / 64);
    assert_int_equal(count_cached(rig, 16, 0, COUNT), 0);
}

static void pinned_loading_and_unsaveable_rows_stay(void **state) {
    struct rig *rig = *state;
    add_rows(rig, 256, 0, 1024, (struct slot){.pins = 1});
    add_rows(rig, 256, 1024, 1024, (struct slot){.flags = SLOT_LOADING});
    add_rows(rig, 256, 2048, 1024, (struct slot){.dirty = 1});
    add_rows(rig, 256, 3072, 1024, (struct slot){0});

    const struct table_rule rules[257] = {[256] = {NO_CEILING, true}};
    rig->cache.rules = rules;
    assert_int_equal(want(rig, 256, 1025), ROOM_NONE);
    assert_int_equal(count_cached(rig, 256, 0, 4096), 3072);
    rig->cache.rules = NULL;
    assert_int_equal(want(rig, 256, 1025), ROOM_MADE);
    assert_int_equal(want(rig, 256, 2049), ROOM_NONE);
    assert_int_equal(count_cached(rig, 256, 0, 2048), 2048);
}

static void rows_that_no_forecast_has_go_first_and_then_the_farthest(void **state) {
    struct rig *rig = *state;
    rig->ranking.use_ranks[1] = -9 * POLICY_HALF_LIFE;
    rig->ranking.use_ranks[2] = -10 * POLICY_HALF_LIFE;
    add_rows(rig, 256, 0, 1024, (struct slot){.next_use = 1});
    add_rows(rig, 256, 1024, 1536, (struct slot){.next_use = 2});
    add_rows(rig, 256, 2560, 1536, (struct slot){.next_use = 3});
    const struct table_rule rules[257] = {[256] = {rig->ranking.use_ranks[2], false}};
    rig->cache.rules = rules;
    for (uint64_t wanted = 100; wanted <= 2000; wanted += 100) {
        assert_int_equal(want(rig, 256, wanted), ROOM_MADE);
        assert_true(wanted > 1000 || count_cached(rig, 256, 0, 2560) == 2560);
    }
    assert_int_equal(count_cached(rig, 256, 0, 1024), 1024);
}

static void a_few_free_slots_do_not_cost_a_hot_class_its_pages(void **state) {
    struct rig *rig = *state;
    add_rows(rig, 256, 0, 50, (struct slot){0});
    for (uint64_t key = 0; key < 50; key++) {
        struct slot *row = &rig->cache.slots[cache_find(&rig->cache, 256, key)];
        row->heat = policy_touch(&rig->ranking.policy, row->heat, 20);
    }
    for (uint64_t first = 0; first < 4000; first += 20)
        add_rows(rig, 1024, first, 20, (struct slot){0});
    add_rows(rig, 512, 0, 500, (struct slot){0});
    assert_int_equal(count_cached(rig, 256, 0, 50), 50);
}

static void eviction_carries_on_once_victims_have_somewhere_to_go(void **state) {
    struct rig *rig = *state;
    add_rows(rig, 256, 0, 4096, (struct slot){0});
    for (int call = 0; call < 9; call++) {
        rig->outlet = 100;
        assert_int_equal(want(rig, 256, 1000), ROOM_VICTIMS);
    }
    rig->outlet = UINT64_MAX;
    assert_int_equal(want(rig, 256, 1000), ROOM_MADE);
    assert_int_equal(rig->evicted, 1000);
}

static void a_lost_row_is_not_found_and_is_the_first_to_go(void **state) {
    struct rig *rig = *state;
    add_rows(rig, 256, 0, 4096, (struct slot){0});
    for (uint64_t key = 0; key < 1000; key++)
        cache_lose(&rig->cache, cache_find(&rig->cache, 256, key));
    assert_int_equal(count_cached(rig, 256, 0, 1000), 0);
    assert_int_equal(want(rig, 256, 100), ROOM_MADE);
    assert_int_equal(count_cached(rig, 256, 1000, 3096), 3096);
}

static void what_is_said_to_fit_does(void **state) {
    struct rig *rig = *state;
    struct cache *cache = &rig->cache;
    for (int round = 0; round < 100; round++) {
        resize(rig, MIB);
        uint32_t sizes[3];
        uint64_t counts[3];
        for (int resized = 0; resized < 2; resized++) {
            evict_begin(cache);
            for (int i = 0; i < 3; i++) {
                if (!resized) {
                    sizes[i] = MIN_SLOT_BYTES * (1 + random_below(rig, 30U << (3 * i)));
                    counts[i] = 1 + random_below(rig, 2 * MIB / sizes[i]);
                }
                evict_want(cache, sizes[i], counts[i], counts[i]);
            }
            if (!resized && !evict_fits(cache))
                resize(rig, evict_size_needed(cache));
        }
        assert_true(evict_fits(cache));
        assert_int_equal(make_room(rig, 0), ROOM_MADE);
        assert_int_equal(make_room(rig, NO_PAGE), ROOM_MADE);
    }
}

int main(void) {
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(rows_of_any_sizes_never_overlap_through_evictions_and_resizes),
        TEST(finding_many_agrees_with_finding_each),
        TEST(pinned_loading_and_unsaveable_rows_stay),
        TEST(rows_that_no_forecast_has_go_first_and_then_the_farthest),
        TEST(a_few_free_slots_do_not_cost_a_hot_class_its_pages),
        TEST(eviction_carries_on_once_victims_have_somewhere_to_go),
        TEST(a_lost_row_is_not_found_and_is_the_first_to_go),
        TEST(what_is_said_to_fit_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
