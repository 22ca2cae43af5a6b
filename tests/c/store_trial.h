/* A real store in a temporary folder, beside a plain model of what it must hold. A row's bytes are
 * a function of its table, key and stamp, and each put has a new stamp. */
#ifndef EMBC_TESTS_STORE_TRIAL_H
#define EMBC_TESTS_STORE_TRIAL_H

#include "storage/io/disk.h"
#include "storage/storage.h"

#include <semaphore.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { TRIAL_TABLES = 3, TRIAL_KEYS = 2048 };

/* It is added to the stamp of an absence, which is a count if that is odd, and else a deletion. */
#define TRIAL_ABSENT (UINT64_C(1) << 63)

/* The stamp of each entry, or 0 where there is none. It is also a commit's catalog. */
struct stamps {
    uint64_t of[TRIAL_TABLES][TRIAL_KEYS];
};

struct store_trial {
    char folder[256];
    struct storage *storage;
    struct store *store;
    uint32_t keys; /* of each table that are in use */
    uint64_t random, last_stamp;
    uint64_t sequence; /* of the rows that are put now; each checkpoint raises it */
    struct stamps now, checkpoint;
    sem_t room;
    embc_error error;
};

#define assert_ok(trial, call)                                                                     \
    do {                                                                                           \
        if ((call) != EMBC_OK)                                                                     \
            fail_msg("%s: %s", #call, (trial)->error.message);                                     \
    } while (0)

/* For cmocka: a trial with nothing opened yet. */
int store_trial_begin(void **state);
int store_trial_end(void **state);
#define STORE_TEST(name) cmocka_unit_test_setup_teardown(name, store_trial_begin, store_trial_end)

uint32_t store_trial_random(struct store_trial *, uint32_t bound);
struct path store_trial_path(const struct store_trial *, const char *file);

/* Opens what is closed, and sets `now` from the commit's catalog. */
embc_status store_trial_open(struct store_trial *);
void store_trial_close(struct store_trial *);

/* Tables count from 0 here. These wait for room, unless storage says that it is failing. */
embc_status store_trial_put(struct store_trial *, uint32_t table, uint32_t index,
                            bool for_checkpoint);
/* A quarter of these are absences. */
embc_status store_trial_put_some(struct store_trial *, uint32_t count);

/* Begins a checkpoint, and mixes `count` rows for it with later ones. `checkpoint` is then what it
 * holds. */
embc_status store_trial_cut(struct store_trial *, uint32_t count);
/* Commits the open checkpoint. */
embc_status store_trial_commit(struct store_trial *, const char *snapshot);

/* These return an error of storage's, and fail the test on a wrong row. The second closes the view.
 */
embc_status store_trial_check_reads(struct store_trial *);
embc_status store_trial_check_view(struct store_trial *, struct store_view *,
                                   const struct stamps *);
/* The view's changes must be just those since `earlier`, whose checkpoint had that number. */
embc_status store_trial_check_changes(struct store_trial *, struct store_view *,
                                      const struct stamps *, const struct stamps *earlier,
                                      uint64_t sequence);

#endif
