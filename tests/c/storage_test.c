/* Storage on a disk that works. */
#include "tests/c/store_trial.h"

#include "protocol/base/util.h"

#include <stdlib.h>
#include <string.h>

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
    assert_ok(trial, store_trial_open(trial));
    commit_now(trial, "s");
    for (int round = 0; round < 60; round++) {
        assert_ok(trial, store_trial_put_some(trial, store_trial_random(trial, 2500)));
        assert_ok(trial, store_trial_cut(trial, store_trial_random(trial, 400)));
        switch (store_trial_random(trial, 8)) {
        case 0:
            store_abandon_cut(trial->store);
            check_snapshot(trial, "s", &snapshot);
            break;
        case 1:
            assert_ok(trial, store_view_cut(trial->store, &view, &trial->error));
            assert_ok(trial, store_trial_put_some(trial, 2000));
            assert_ok(trial, store_trial_check_view(trial, view, &trial->cut));
            break;
        case 2:
            assert_ok(trial, store_trial_commit(trial, "s"));
            committed = snapshot = trial->cut;
            break;
        case 3:
            store_abandon_cut(trial->store);
            if (round % 3 == 0) {
                assert_ok(trial, store_promote_snapshot(trial->store, "s", &trial->error));
                committed = snapshot;
            }
            reopen_at(trial, &committed);
            break;
        default:
            assert_ok(trial, store_trial_commit(trial, NULL));
            committed = trial->cut;
            assert_ok(trial, store_trial_check_reads(trial));
        }
    }
    reopen_at(trial, &committed);
    assert_true(store_stats(trial->store).rows_read > 1000);
    uint64_t bytes;
    assert_ok(trial, store_verify(trial->store, &bytes, &trial->error));
    assert_true(bytes > MIB);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        STORE_TEST(random_use_matches_the_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
