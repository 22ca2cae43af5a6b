/* Storage on a disk that works. */
#include "tests/c/store_trial.h"

#include "protocol/base/util.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static void commit_now(struct store_trial *trial, const char *snapshot) {
    assert_ok(trial, store_trial_cut(trial, 0));
    assert_ok(trial, store_trial_commit(trial, snapshot));
}

static void reopen_at(struct store_trial *trial, const struct stamps *expected) {
    store_trial_close(trial);
    assert_ok(trial, store_trial_open(trial));
    assert_true(memcmp(&trial->now, expected, sizeof *expected) == 0);
    assert_ok(trial, store_trial_check_reads(trial));
}

static void check_snapshot(struct store_trial *trial, const char *name, const struct stamps *held) {
    struct store_view *view;
    struct catalog catalog;
    assert_ok(trial, store_view_snapshot(trial->store, name, &catalog, &view, &trial->error));
    assert_true(memcmp(catalog.bytes, held, sizeof *held) == 0);
    free(catalog.bytes);
    assert_ok(trial, store_trial_check_view(trial, view, held));
}

static void random_use_matches_the_model(void **state) {
    struct store_trial *trial = *state;
    static struct stamps committed, snapshot;
    struct store_view *view;
    trial->keys = 1024;
    assert_ok(trial, store_trial_open(trial));
    commit_now(trial, "s");
    for (int round = 0; round < 18; round++) {
        assert_ok(trial, store_trial_put_some(trial, store_trial_random(trial, 1200)));
        assert_ok(trial, store_trial_cut(trial, store_trial_random(trial, 400)));
        switch (round % 6) {
        case 0:
            store_abandon_checkpoint(trial->store);
            check_snapshot(trial, "s", &snapshot);
            break;
        case 1:
            assert_ok(trial, store_view_checkpoint(trial->store, &view, &trial->error));
            assert_ok(trial, store_trial_put_some(trial, 1000));
            assert_ok(trial, store_trial_check_view(trial, view, &trial->checkpoint));
            break;
        case 2:
            assert_ok(trial, store_trial_commit(trial, "s"));
            committed = snapshot = trial->checkpoint;
            break;
        case 3:
            store_abandon_checkpoint(trial->store);
            if (round % 12 == 9) {
                assert_ok(trial, store_promote_snapshot(trial->store, "s", &trial->error));
                committed = snapshot;
            }
            reopen_at(trial, &committed);
            break;
        default:
            assert_ok(trial, store_trial_commit(trial, NULL));
            committed = trial->checkpoint;
            assert_ok(trial, store_trial_check_reads(trial));
        }
    }
    reopen_at(trial, &committed);
    assert_true(store_stats(trial->store).rows_read > 1000);
    uint64_t bytes;
    assert_ok(trial, store_verify(trial->store, &bytes, &trial->error));
    assert_true(bytes > MIB);
}

static void put_all(struct store_trial *trial, uint32_t table) {
    for (uint32_t index = 0; index < trial->keys; index++)
        assert_ok(trial, store_trial_put(trial, table, index, false));
}

/* Dropping a table of a small model compacts all of its files. */
static void merge_all(struct store_trial *trial) {
    assert_ok(trial, store_drop_tables(trial->store, &(uint32_t){100}, 1, &trial->error));
}

static void expiry_frees_rows_but_not_those_of_an_earlier_cut(void **state) {
    struct store_trial *trial = *state;
    assert_ok(trial, store_trial_open(trial));
    put_all(trial, 1);
    assert_ok(trial, store_trial_cut(trial, 0));
    store_expire(trial->store, 2, (struct expiry){.rows.stamp = trial->now.of[1][1000]});
    put_all(trial, 2); /* enough for compactions */
    assert_ok(trial, store_trial_commit(trial, "before"));
    merge_all(trial);
    check_snapshot(trial, "before", &trial->checkpoint);
    memset(trial->now.of[1], 0, 1000 * sizeof(uint64_t));
    assert_ok(trial, store_trial_check_reads(trial));
}

static void an_expired_row_does_not_uncover_an_older_version(void **state) {
    struct store_trial *trial = *state;
    assert_ok(trial, store_trial_open(trial));
    trial->last_stamp = 1000000;
    put_all(trial, 1);
    merge_all(trial);
    trial->last_stamp = 0; /* as an import may do */
    assert_ok(trial, store_trial_put(trial, 1, 7, false));
    store_expire(trial->store, 2, (struct expiry){.rows.stamp = 2});
    merge_all(trial);
    trial->now.of[1][7] = 0;
    assert_ok(trial, store_trial_check_reads(trial));
}

static void compact(struct store_trial *trial) {
    uint64_t pass = store_start_compaction(trial->store);
    for (bool ended = false; !ended;)
        assert_ok(trial, store_await_compaction(trial->store, pass, &ended, &trial->error));
}

static void compaction_drops_absences_only_once_they_are_dead(void **state) {
    struct store_trial *trial = *state;
    assert_ok(trial, store_trial_open(trial));
    assert_ok(trial, store_trial_put_some(trial, 6000));
    uint64_t stamp = trial->last_stamp;
    struct expiry expiry = {.waiting.stamp = stamp - 1000, .deletions = stamp - 2000};
    for (uint32_t table = 0; table < TRIAL_TABLES; table++)
        assert_true(store_expire(trial->store, table + 1, expiry));
    commit_now(trial, NULL);
    compact(trial);
    uint32_t dead = 0;
    for (uint32_t table = 0; table < TRIAL_TABLES; table++) {
        for (uint64_t *at = trial->now.of[table]; at < trial->now.of[table] + TRIAL_KEYS; at++) {
            uint64_t was = *at & ~TRIAL_ABSENT;
            if (*at & TRIAL_ABSENT && was <= stamp - (was % 2 ? 1001 : 2000)) {
                *at = 0;
                dead++;
            }
        }
    }
    assert_true(dead > 100);
    assert_ok(trial, store_trial_check_reads(trial));
}

static void await_usage_below(struct store_trial *trial, uint64_t bytes) {
    for (int waits = 0; disk_usage(trial->folder) >= bytes; waits++) {
        assert_true(waits < 12000);
        usleep(5000);
    }
}

static void dropping_gives_the_space_back(void **state) {
    struct store_trial *trial = *state;
    assert_ok(trial, store_trial_open(trial));
    put_all(trial, 0);
    put_all(trial, 2);
    commit_now(trial, "s");
    assert_ok(trial, store_drop_tables(trial->store, &(uint32_t){3}, 1, &trial->error));
    memset(trial->now.of[2], 0, sizeof trial->now.of[2]);
    commit_now(trial, NULL);
    assert_true(disk_usage(trial->folder) > 4000000);
    assert_ok(trial, store_delete_snapshot(trial->store, "s", &trial->error));
    await_usage_below(trial, 200000);
    reopen_at(trial, &trial->checkpoint);
    store_close(trial->store);
    trial->store = NULL;
    assert_ok(trial, storage_drop_model(trial->storage, "m", &trial->error));
    assert_true(disk_usage(trial->folder) < 100);
}

static void a_view_outlives_its_snapshot(void **state) {
    struct store_trial *trial = *state;
    assert_ok(trial, store_trial_open(trial));
    put_all(trial, 1);
    commit_now(trial, "s");
    static struct stamps held;
    held = trial->checkpoint;
    struct store_view *view;
    struct catalog catalog;
    assert_ok(trial, store_view_snapshot(trial->store, "s", &catalog, &view, &trial->error));
    free(catalog.bytes);
    assert_ok(trial, store_delete_snapshot(trial->store, "s", &trial->error));
    put_all(trial, 1);
    merge_all(trial);
    commit_now(trial, NULL);
    assert_ok(trial, store_trial_check_view(trial, view, &held));
    assert_int_equal(store_delete_snapshot(trial->store, "s", &trial->error), EMBC_NOT_FOUND);
}

static size_t count_in(const char *folder) {
    struct listing listing;
    assert_int_equal(disk_list(folder, &listing, NULL), EMBC_OK);
    size_t count = (size_t)listing.count;
    listing_free(&listing);
    return count;
}

/* Storage allows itself a quarter of the limit that it starts under. */
static void reads_take_turns_with_a_few_descriptors(void **state) {
    struct store_trial *trial = *state;
    struct rlimit usual;
    getrlimit(RLIMIT_NOFILE, &usual);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){count_in("/proc/self/fd") + 4, usual.rlim_max});
    embc_status status = store_trial_open(trial);
    setrlimit(RLIMIT_NOFILE, &usual);
    assert_ok(trial, status);
    assert_ok(trial, store_trial_put_some(trial, 6000));
    merge_all(trial);
    assert_ok(trial, store_trial_put_some(trial, 1500));
    commit_now(trial, NULL);
    assert_true(count_in(store_trial_path(trial, "").text) > 20);
    assert_ok(trial, store_trial_check_reads(trial));
}

/* Each file overlaps nothing, so RocksDB would put it in the bottommost level for good. */
static void files_of_rising_keys_are_merged(void **state) {
    struct store_trial *trial = *state;
    assert_ok(trial, store_trial_open(trial));
    for (uint32_t index = 0; index < 80; index++) {
        assert_ok(trial, store_trial_put(trial, 0, index, false));
        commit_now(trial, NULL);
    }
    await_usage_below(trial, 80 * 4096); /* each file takes more than that */
    reopen_at(trial, &trial->checkpoint);
}

static void a_model_opens_only_for_its_owner(void **state) {
    struct store_trial *trial = *state;
    assert_ok(trial, store_trial_open(trial));
    struct store *store;
    struct store_opening opening = {.name = "hers", .uid = 7};
    assert_int_equal(store_open(trial->storage, &opening, &store, NULL), EMBC_NOT_FOUND);
    const struct {
        uint32_t uid;
        bool privileged;
        embc_status status;
    } tries[] = {{7, false, EMBC_OK}, {8, false, EMBC_DENIED}, {8, true, EMBC_OK}};
    for (size_t i = 0; i < COUNT_OF(tries); i++) {
        opening = (struct store_opening){
            .name = "hers", .create = true, .uid = tries[i].uid, .privileged = tries[i].privileged};
        store = NULL;
        assert_int_equal(store_open(trial->storage, &opening, &store, NULL), tries[i].status);
        assert_int_equal(opening.owner_uid, 7);
        free(opening.catalog.bytes);
        store_close(store);
    }
}

static void changes_are_exact_after_any_checkpoint_and_compaction(void **state) {
    enum { ROUNDS = 12 };
    struct store_trial *trial = *state;
    static struct stamps held[ROUNDS];
    uint64_t sequences[ROUNDS];
    assert_ok(trial, store_trial_open(trial));
    for (int round = 0; round < ROUNDS; round++) {
        static const uint32_t sizes[] = {4000, 1, 60, 2};
        struct store_view *view;
        assert_ok(trial, store_trial_put_some(trial, sizes[round % 4]));
        sequences[round] = trial->sequence;
        assert_ok(trial, store_trial_cut(trial, round % 4 == 2 ? 30 : 0));
        held[round] = trial->checkpoint;
        assert_ok(trial, store_trial_commit(trial, "s"));
        if (round == 6)
            reopen_at(trial, &held[round]);
        if (round % 4 == 3) {
            compact(trial);
        }
        assert_ok(trial, store_trial_cut(trial, 0));
        assert_ok(trial, store_view_checkpoint(trial->store, &view, &trial->error));
        for (int parent = 0; parent <= round; parent++)
            assert_ok(trial, store_trial_check_changes(trial, view, &trial->checkpoint,
                                                       &held[parent], sequences[parent]));
        view_close(view);
    }
}

static void a_second_daemon_is_refused(void **state) {
    struct store_trial *trial = *state;
    assert_ok(trial, store_trial_open(trial));
    struct storage *second;
    struct storage_options options = {.path = trial->folder, .write_buffer_bytes = MIB};
    assert_int_equal(storage_open(&options, &second, &trial->error), EMBC_CONFLICT);
    assert_non_null(strstr(trial->error.message, "in use by another daemon"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        STORE_TEST(random_use_matches_the_model),
        STORE_TEST(expiry_frees_rows_but_not_those_of_an_earlier_cut),
        STORE_TEST(an_expired_row_does_not_uncover_an_older_version),
        STORE_TEST(compaction_drops_absences_only_once_they_are_dead),
        STORE_TEST(dropping_gives_the_space_back),
        STORE_TEST(changes_are_exact_after_any_checkpoint_and_compaction),
        STORE_TEST(a_view_outlives_its_snapshot),
        STORE_TEST(reads_take_turns_with_a_few_descriptors),
        STORE_TEST(files_of_rising_keys_are_merged),
        STORE_TEST(a_model_opens_only_for_its_owner),
        STORE_TEST(a_second_daemon_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
