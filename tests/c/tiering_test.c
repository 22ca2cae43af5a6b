/* Tiering by itself, over the CPU back end and a real store: no engine, and no event loop. */
#include "daemon/cache/hash.h"
#include "daemon/tiering/tiering.h"
#include "protocol/base/log.h"
#include "protocol/base/util.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <ftw.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A first tier of 1 MiB holds 1,024 rows. */
enum { DIM = 256, ROW_BYTES = DIM * 4, TIER_ROWS = 1024, KEYS = 8192 };

struct tiering_rig {
    struct backend_ops slow_ops; /* first, so that the back end's `ops` lead to the rig */
    uint64_t fences_set;
    uint64_t fences_reached;

    char folder[256];
    sem_t woken;
    struct planner planner;
    struct backend *backend;
    struct storage *storage;
    struct tiering *tiering;
    struct buffer staging;
    struct budget budget;
    struct account account;
    struct table_registry tables;
    struct daemon_statistics totals;
    struct model model;
    struct table *table;
    float expected[KEYS]; /* all weights of a row are the same */
    uint64_t random;
    embc_error error;
};

#define assert_works(rig, call)                                                                    \
    do {                                                                                           \
        if ((call) != EMBC_OK)                                                                     \
            fail_msg("%s: %s", #call, (rig)->error.message);                                       \
    } while (0)

static void wake(void *context) {
    sem_post(&((struct tiering_rig *)context)->woken);
}

/* As on a GPU, a fence is reached only some time later: at the next pump. */
static uint64_t slow_fence(struct backend *backend) {
    struct tiering_rig *rig = (struct tiering_rig *)backend->ops;
    wake(rig);
    return ++rig->fences_set;
}

static bool slow_reached(struct backend *backend, uint64_t fence) {
    return fence <= ((const struct tiering_rig *)backend->ops)->fences_reached;
}

/* Waits until there is something new, as a caller that was told to wait must. */
static void pump(struct tiering_rig *rig) {
    if (!tiering_changed(rig->tiering)) {
        struct timespec deadline = {time(NULL) + 60, 0};
        assert_int_equal(sem_timedwait(&rig->woken, &deadline), 0);
        tiering_wake(rig->tiering);
    }
    rig->fences_reached = rig->fences_set;
    tiering_advance(rig->tiering);
    assert_works(rig, tiering_check(rig->tiering, &rig->error));
}

static void resize(struct tiering_rig *rig, uint64_t cache_bytes, uint64_t host_bytes) {
    struct tier_resize change = {.bytes = {cache_bytes, host_bytes}};
    for (enum outcome outcome;; pump(rig)) {
        assert_works(rig, tiering_resize(rig->tiering, &change, &outcome, &rig->error));
        if (outcome == OUTCOME_DONE)
            break;
    }
    tiering_end_resize(rig->tiering, &change);
}

static int set_up(void **state) {
    struct tiering_rig *rig = *state = calloc(1, sizeof *rig);
    embc_error *error = &rig->error;
    log_configure(LEVEL_ERROR, false);
    const char *parent = getenv("TMPDIR");
    snprintf(rig->folder, sizeof rig->folder, "%s/embc-tiering-XXXXXX", parent ? parent : "/tmp");
    assert_non_null(mkdtemp(rig->folder));
    sem_init(&rig->woken, 0, 0);
    assert_works(rig, pool_create(3, &rig->planner.pool, error));
    assert_works(rig, cpu_backend_create(&(struct backend_options){rig->planner.pool, wake, rig},
                                         &rig->backend, error));
    rig->slow_ops = *rig->backend->ops;
    rig->slow_ops.fence = slow_fence;
    rig->slow_ops.reached = slow_reached;
    rig->backend->ops = &rig->slow_ops;
    assert_works(rig, rig->slow_ops.create_buffer(rig->backend, BUFFER_STAGING, ROW_BYTES,
                                                  &rig->staging, error));
    struct storage_options storage = {.path = rig->folder,
                                      .write_buffer_bytes = MIB,
                                      .index_bytes = MIB,
                                      .wake = wake,
                                      .wake_context = rig};
    assert_works(rig, storage_open(&storage, &rig->storage, error));
    struct tiering_options options = {rig->planner.pool, rig->backend, &rig->tables,
                                      32 * KIB,          wake,         rig};
    assert_works(rig, tiering_create(&options, &rig->tiering, error));
    resize(rig, MIB, 0);

    rig->budget.limit = GIB;
    rig->account.budget = &rig->budget;
    model_init(&rig->model, "m", &rig->tables, &rig->totals);
    struct store_opening opening = {.name = "m", .create = true, .privileged = true};
    assert_works(rig, store_open(rig->storage, &opening, &rig->model.store, error));
    free(opening.catalog.bytes);
    struct table_record record = {
        .info = {.id = 1, .name = "t", .spec = {.dim = DIM, .init = EMBC_ZEROS}}, .store_id = 1};
    assert_works(rig, model_add_table(&rig->model, &record, &rig->table, error));
    return 0;
}

static int remove_file(const char *path, const struct stat *about, int kind, struct FTW *where) {
    (void)about, (void)kind, (void)where;
    return remove(path);
}

static int tear_down(void **state) {
    struct tiering_rig *rig = *state;
    while (tiering_is_busy(rig->tiering))
        pump(rig);
    store_close(rig->model.store);
    storage_close(rig->storage);
    tiering_destroy(rig->tiering);
    model_clear(&rig->model);
    free(rig->tables.tables);
    rig->slow_ops.destroy_buffer(rig->backend, &rig->staging);
    rig->slow_ops.destroy(rig->backend);
    pool_destroy(rig->planner.pool);
    assert_int_equal(rig->budget.used, 0);
    budget_free_idle(&rig->budget);
    nftw(rig->folder, remove_file, 8, FTW_DEPTH | FTW_PHYS);
    free(rig);
    return 0;
}

static uint32_t random_below(struct tiering_rig *rig, uint32_t bound) {
    return (uint32_t)(hash_key(++rig->random, 1) >> 32) % bound;
}

static struct claim claim_of(struct tiering_rig *rig, uint32_t first, uint32_t count,
                             enum claim_purpose purpose) {
    static uint64_t keys[KEYS];
    for (uint32_t i = 0; i < count; i++)
        keys[i] = (first + i) % KEYS;
    struct claim claim = {
        .model = &rig->model, .purpose = purpose, .what = "test", .error = &rig->error};
    struct plan_source source = {rig->table, EMBC_NONE, count, count, .keys = keys};
    assert_works(rig,
                 plan_make(&rig->planner, &rig->account, &source, 1, 0, &claim.plan, &rig->error));
    return claim;
}

static void end(struct tiering_rig *rig, struct claim *claim) {
    struct plan *plan = claim->plan;
    claim_end(rig->tiering, claim);
    tiering_release(rig->tiering, plan);
    plan_free(plan);
}

static bool is_ready(struct tiering_rig *rig, struct claim *claim) {
    enum outcome outcome;
    assert_works(rig, claim_advance(rig->tiering, claim, &outcome));
    return outcome == OUTCOME_DONE;
}

static void begin_checkpoint(struct tiering_rig *rig) {
    while (!tiering_may_checkpoint(rig->tiering, &rig->model))
        pump(rig);
    tiering_begin_checkpoint(&rig->model);
}

/* If the claim is ready, checks its rows, adds 1 to those that it is to change, and ends it. */
static bool use_if_ready(struct tiering_rig *rig, struct claim *claim) {
    if (!is_ready(rig, claim))
        return false;
    const struct plan *plan = claim->plan;
    float *row = (float *)rig->staging.host;
    for (uint32_t i = 0; i < plan->batch.row_count; i++) {
        struct row_move move = {plan->placement.places[i], 0, ROW_BYTES};
        float *expected = &rig->expected[plan->batch.row_keys[i]];
        uint64_t stamp;
        rig->slow_ops.download(rig->backend, &rig->staging, &move, 1);
        assert_true(row[0] == *expected && row[DIM - 1] == *expected);
        assert_int_equal(claim_stamp_of(rig->tiering, claim, i, &stamp), *expected > 0);
        if (claim->purpose == CLAIM_CHANGE) {
            row[0] = row[DIM - 1] = ++*expected;
            rig->slow_ops.upload(rig->backend, &rig->staging, &move, 1);
        }
    }
    if (claim->purpose == CLAIM_CHANGE)
        assert_true(claim_note_step(rig->tiering, claim));
    end(rig, claim);
    return true;
}

static void use(struct tiering_rig *rig, uint32_t first, uint32_t count,
                enum claim_purpose purpose) {
    struct claim claim = claim_of(rig, first, count, purpose);
    while (!use_if_ready(rig, &claim))
        pump(rig);
}

static void use_all(struct tiering_rig *rig, enum claim_purpose purpose) {
    for (uint32_t first = 0; first < KEYS; first += TIER_ROWS / 2)
        use(rig, first, TIER_ROWS / 2, purpose);
}

static uint64_t dirty_count(const struct tiering_rig *rig) {
    return rig->model.rows.dirty_counts[1] + rig->model.rows.dirty_counts[2];
}

static void evicted_rows_come_back_from_the_store(void **state) {
    struct tiering_rig *rig = *state;
    use_all(rig, CLAIM_CHANGE);
    use_all(rig, CLAIM_LOOKUP);
    assert_true(store_stats(rig->model.store).rows_read > KEYS / 2);
    assert_int_equal(rig->table->record.info.rows, KEYS);
}

static void rows_that_fit_in_both_tiers_stay_dirty_and_never_reach_the_store(void **state) {
    struct tiering_rig *rig = *state;
    resize(rig, MIB, 8 * MIB);
    for (int pass = 0; pass < 3; pass++)
        use_all(rig, CLAIM_CHANGE);
    assert_int_equal(dirty_count(rig), KEYS);
    assert_true(rig->totals.rows.hits[TIER_HOST] > KEYS);
    assert_int_equal(storage_stats(rig->storage).buffered_bytes, 0);
}

static void a_claim_of_cached_rows_is_ready_at_once(void **state) {
    struct tiering_rig *rig = *state;
    use(rig, 0, 100, CLAIM_CHANGE);
    struct claim claim = claim_of(rig, 0, 100, CLAIM_LOOKUP);
    assert_true(use_if_ready(rig, &claim));
    assert_int_equal(rig->totals.rows.hits[TIER_DEVICE], 100);
}

static void a_plan_larger_than_the_tier_is_refused_with_the_size_that_it_needs(void **state) {
    struct tiering_rig *rig = *state;
    struct claim claim = claim_of(rig, 0, TIER_ROWS + 1, CLAIM_LOOKUP);
    enum outcome outcome;
    assert_int_equal(claim_advance(rig->tiering, &claim, &outcome), EMBC_CACHE_TOO_SMALL);
    assert_non_null(strstr(rig->error.message, "needs 2 MiB"));
    end(rig, &claim);
    use(rig, 0, TIER_ROWS, CLAIM_CHANGE);
}

static void claims_that_each_fill_the_tier_all_get_their_turn(void **state) {
    struct tiering_rig *rig = *state;
    enum { CLAIMS = 5 };
    resize(rig, MIB, 2 * MIB);
    for (int round = 0; round < 20; round++) {
        struct claim claims[CLAIMS];
        bool ended[CLAIMS] = {0};
        for (int i = 0; i < CLAIMS; i++)
            claims[i] = claim_of(rig, random_below(rig, KEYS), TIER_ROWS >> random_below(rig, 3),
                                 random_below(rig, 3));
        for (int left = CLAIMS;; pump(rig)) {
            for (int i = 0; i < CLAIMS; i++) {
                if (!ended[i] && (ended[i] = use_if_ready(rig, &claims[i])))
                    left--;
            }
            if (!left)
                break;
        }
    }
    use_all(rig, CLAIM_READ);
}

static void a_preload_turns_misses_into_hits(void **state) {
    struct tiering_rig *rig = *state;
    use_all(rig, CLAIM_CHANGE);
    struct claim claim = claim_of(rig, 0, 300, CLAIM_LOOKUP);
    struct claim preload = claim;
    preload.purpose = CLAIM_PRELOAD;
    while (!is_ready(rig, &preload))
        pump(rig);
    claim_end(rig->tiering, &preload);
    use(rig, 1000, 700, CLAIM_READ);
    while (!use_if_ready(rig, &claim))
        pump(rig);
    assert_int_equal(rig->totals.rows.misses[TIER_DEVICE], 0);
    assert_int_equal(rig->totals.rows.hits[TIER_DEVICE], 300);
}

static void a_plan_is_found_once_unless_its_pins_are_revoked(void **state) {
    struct tiering_rig *rig = *state;
    use_all(rig, CLAIM_CHANGE);
    for (uint32_t others = 400; others <= 800; others += 400) {
        struct claim lookup = claim_of(rig, 0, 500, CLAIM_LOOKUP);
        struct claim step = lookup;
        step.purpose = CLAIM_CHANGE;
        while (!is_ready(rig, &lookup))
            pump(rig);
        claim_end(rig->tiering, &lookup);
        use(rig, 1000, others, CLAIM_READ);
        uint64_t version = step.plan->batch.places_version;
        while (!is_ready(rig, &step))
            pump(rig);
        assert_int_equal(step.plan->batch.places_version != version, 500 + others > TIER_ROWS);
        assert_true(use_if_ready(rig, &step));
    }
}

static void no_claim_passes_the_gate_beside_one_that_changes_rows(void **state) {
    struct tiering_rig *rig = *state;
    struct claim reads[] = {claim_of(rig, 0, 9, CLAIM_READ), claim_of(rig, 0, 9, CLAIM_LOOKUP)};
    struct claim change = claim_of(rig, 0, 9, CLAIM_CHANGE);
    struct claim late = claim_of(rig, 0, 9, CLAIM_READ);
    assert_true(is_ready(rig, &reads[0]) && is_ready(rig, &reads[1]));
    for (int i = 0; i < 2; i++) {
        assert_false(is_ready(rig, &change) || is_ready(rig, &late));
        assert_true(use_if_ready(rig, &reads[i]));
    }
    assert_true(is_ready(rig, &change));
    assert_false(is_ready(rig, &late));
    assert_true(use_if_ready(rig, &change) && use_if_ready(rig, &late));
}

static void a_model_that_shares_the_cache_leaves_an_eighth_of_it_clean(void **state) {
    struct tiering_rig *rig = *state;
    for (uint32_t first = 0; first < 2 * TIER_ROWS; first += 64) {
        struct claim claim = claim_of(rig, first, 64, CLAIM_CHANGE);
        claim.shares_cache = true;
        while (!use_if_ready(rig, &claim))
            pump(rig);
        assert_true(dirty_count(rig) <= TIER_ROWS / 8 * 7);
    }
    assert_true(dirty_count(rig) > TIER_ROWS / 2);
    use_all(rig, CLAIM_READ);
}

static void a_checkpoint_has_the_rows_as_they_were_when_it_began(void **state) {
    struct tiering_rig *rig = *state;
    resize(rig, MIB, 2 * MIB);
    use_all(rig, CLAIM_CHANGE);
    begin_checkpoint(rig);
    for (int i = 0; i < 6; i++)
        use(rig, KEYS - 600 * (uint32_t)i, 700, CLAIM_CHANGE);
    struct sweep sweep = {0};
    for (enum outcome step;
         (step = tiering_save_checkpoint(rig->tiering, &rig->model, &sweep)) != OUTCOME_DONE;)
        if (step == OUTCOME_BLOCKED)
            pump(rig);

    struct store_view *view;
    struct stored_row row;
    assert_works(rig, store_view_checkpoint(rig->model.store, &view, &rig->error));
    view_lock(view);
    assert_works(rig, view_seek(view, 1, &rig->error));
    for (uint64_t key = 0; key < KEYS; key++) {
        float first;
        assert_works(rig, view_next(view, &row, &rig->error));
        assert_non_null(row.bytes);
        memcpy(&first, row.bytes, sizeof first);
        assert_true(row.key == key && first == 1);
    }
    view_unlock(view);
    view_close(view);
    use_all(rig, CLAIM_READ);
}

static void an_abandoned_checkpoint_leaves_its_rows_dirty(void **state) {
    struct tiering_rig *rig = *state;
    use(rig, 0, 500, CLAIM_CHANGE);
    begin_checkpoint(rig);
    tiering_abandon_checkpoint(rig->tiering, &rig->model);
    store_abandon_checkpoint(rig->model.store);
    assert_works(rig, tiering_check(rig->tiering, &rig->error));
    assert_int_equal(rig->model.rows.dirty_counts[rig->model.rows.mark], 500);
    use_all(rig, CLAIM_READ);
    use_all(rig, CLAIM_READ);
}

static void shrinking_the_tiers_loses_no_row(void **state) {
    struct tiering_rig *rig = *state;
    resize(rig, 4 * MIB, 4 * MIB);
    use_all(rig, CLAIM_CHANGE);
    resize(rig, MIB, 0);
    assert_true(tiering_usage(rig->tiering, TIER_DEVICE).rows <= TIER_ROWS);
    assert_int_equal(tiering_usage(rig->tiering, TIER_HOST).rows, 0);
    use_all(rig, CLAIM_READ);
}

static void a_dead_table_fails_its_claims_and_leaves_both_tiers(void **state) {
    struct tiering_rig *rig = *state;
    resize(rig, MIB, 2 * MIB);
    use_all(rig, CLAIM_CHANGE);
    struct claim claim = claim_of(rig, 0, 500, CLAIM_LOOKUP);
    enum outcome outcome;
    assert_false(is_ready(rig, &claim));
    tiering_kill_table(rig->tiering, rig->table);
    assert_int_equal(claim_advance(rig->tiering, &claim, &outcome), EMBC_NOT_FOUND);
    end(rig, &claim);
    struct sweep sweep = {0};
    for (enum outcome step;
         (step = tiering_purge(rig->tiering, &rig->model, &sweep)) != OUTCOME_DONE;)
        if (step == OUTCOME_BLOCKED)
            pump(rig);
    assert_int_equal(dirty_count(rig), 0);
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        assert_int_equal(tiering_usage(rig->tiering, tier).rows, 0);
}

static void assert_broken(struct tiering_rig *rig, const char *invariant) {
    assert_int_equal(tiering_check(rig->tiering, &rig->error), EMBC_CORRUPT);
    assert_non_null(strstr(rig->error.message, invariant));
}

static void the_check_fails_on_a_miscount(void **state) {
    struct tiering_rig *rig = *state;
    resize(rig, MIB, 2 * MIB);
    use_all(rig, CLAIM_CHANGE);
    rig->model.rows.dirty_counts[rig->model.rows.mark]--;
    assert_broken(rig, "invariant 2");
    rig->model.rows.dirty_counts[rig->model.rows.mark]++;
    rig->table->loading++;
    assert_broken(rig, "invariant 4");
    rig->table->loading--;
    rig->table->cached_rows[TIER_HOST]++;
    assert_broken(rig, "invariant 6");
    rig->table->cached_rows[TIER_HOST]--;

    struct claim claim = claim_of(rig, 0, 500, CLAIM_READ);
    while (!is_ready(rig, &claim))
        pump(rig);
    claim.plan->ranges[0].end--;
    assert_broken(rig, "invariant 3");
    claim.plan->ranges[0].end++;
    end(rig, &claim);
    assert_works(rig, tiering_check(rig->tiering, &rig->error));
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(evicted_rows_come_back_from_the_store),
        TEST(rows_that_fit_in_both_tiers_stay_dirty_and_never_reach_the_store),
        TEST(a_claim_of_cached_rows_is_ready_at_once),
        TEST(a_plan_larger_than_the_tier_is_refused_with_the_size_that_it_needs),
        TEST(claims_that_each_fill_the_tier_all_get_their_turn),
        TEST(a_preload_turns_misses_into_hits),
        TEST(a_plan_is_found_once_unless_its_pins_are_revoked),
        TEST(no_claim_passes_the_gate_beside_one_that_changes_rows),
        TEST(a_model_that_shares_the_cache_leaves_an_eighth_of_it_clean),
        TEST(a_checkpoint_has_the_rows_as_they_were_when_it_began),
        TEST(an_abandoned_checkpoint_leaves_its_rows_dirty),
        TEST(shrinking_the_tiers_loses_no_row),
        TEST(a_dead_table_fails_its_claims_and_leaves_both_tiers),
        TEST(the_check_fails_on_a_miscount),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
