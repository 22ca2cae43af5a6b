#include "tests/c/store_trial.h"

#include "protocol/base/log.h"
#include "protocol/base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_ROW = 2001 };
static const uint32_t row_bytes[TRIAL_TABLES] = {2, 768, LARGEST_ROW};

static uint64_t mixed(uint64_t value) {
    value = (value ^ value >> 31) * 0x9e3779b97f4a7c15;
    return value ^ value >> 29;
}

/* They rise with the index, from 0 to the largest key. */
static uint64_t key_of(uint32_t index) {
    return index == TRIAL_KEYS - 1 ? UINT64_MAX : index * (UINT64_MAX / TRIAL_KEYS);
}

static void fill(char *bytes, uint32_t table, uint32_t index, uint64_t stamp) {
    uint64_t word = mixed(stamp << 24 | table << 16 | index);
    for (uint32_t at = 0; at < row_bytes[table]; at += 8, word += 0x9e3779b97f4a7c15)
        memcpy(bytes + at, &word, min_u64(8, row_bytes[table] - at));
}

static struct absence absence_of(uint64_t stamp) {
    return stamp % 2 ? (struct absence){.count = stamp % 1000}
                     : (struct absence){.deletion = stamp};
}

static void check_absence(uint64_t expected, uint64_t stamp, struct absence absence) {
    assert_int_equal(stamp | TRIAL_ABSENT, expected);
    assert_int_equal(absence.count, absence_of(stamp).count);
    assert_int_equal(absence.deletion, absence_of(stamp).deletion);
}

static void check_row(uint32_t table, uint32_t index, uint64_t expected, uint64_t stamp,
                      const void *bytes) {
    char right[LARGEST_ROW];
    assert_int_equal(stamp, expected);
    fill(right, table, index, stamp);
    assert_true(memcmp(bytes, right, row_bytes[table]) == 0);
}

int store_trial_begin(void **state) {
    struct store_trial *trial = *state = calloc(1, sizeof *trial);
    log_configure(LEVEL_ERROR - 1, false);
    const char *parent = getenv("TMPDIR");
    snprintf(trial->folder, sizeof trial->folder, "%s/embc-store-XXXXXX", parent ? parent : "/tmp");
    trial->keys = TRIAL_KEYS;
    sem_init(&trial->room, 0, 0);
    return mkdtemp(trial->folder) ? 0 : -1;
}

int store_trial_end(void **state) {
    struct store_trial *trial = *state;
    store_trial_close(trial);
    disk_remove(trial->folder);
    sem_destroy(&trial->room);
    free(trial);
    return 0;
}

uint32_t store_trial_random(struct store_trial *trial, uint32_t bound) {
    return (uint32_t)(mixed(mixed(++trial->random)) % bound);
}

struct path store_trial_path(const struct store_trial *trial, const char *file) {
    return path_of("%s/models/m/%s", trial->folder, file);
}

static void wake(void *room) {
    sem_post(room);
}

embc_status store_trial_open(struct store_trial *trial) {
    struct storage_options options = {trial->folder, 256 * KIB, 64 * KIB, wake, &trial->room, NULL};
    if (!trial->storage)
        TRY(storage_open(&options, &trial->storage, &trial->error));
    struct store_opening opening = {.name = "m", .create = true};
    TRY(store_open(trial->storage, &opening, &trial->store, &trial->error));
    store_set_sequence(trial->store, ++trial->sequence);
    memset(&trial->now, 0, sizeof trial->now);
    if (opening.catalog.size) {
        assert_int_equal(opening.catalog.size, sizeof trial->now);
        memcpy(&trial->now, opening.catalog.bytes, sizeof trial->now);
    }
    free(opening.catalog.bytes);
    return EMBC_OK;
}

void store_trial_close(struct store_trial *trial) {
    store_close(trial->store);
    storage_close(trial->storage);
    trial->store = NULL;
    trial->storage = NULL;
}

static embc_status put(struct store_trial *trial, uint32_t table, uint32_t index,
                       bool for_checkpoint, bool absent) {
    char bytes[LARGEST_ROW];
    uint64_t stamp = ++trial->last_stamp;
    fill(bytes, table, index, stamp);
    struct stored_row row = {table + 1, row_bytes[table], key_of(index), stamp, {bytes}};
    const struct store_write one = {1, row.size, .for_checkpoint = for_checkpoint};
    if (absent) {
        row.size = 0;
        row.absence = absence_of(stamp);
    }
    struct store_write write;
    for (write = one; !store_reserve(trial->store, &write); write = one) {
        TRY(store_health(trial->store, &trial->error));
        sem_wait(&trial->room);
    }
    store_put(trial->store, &write, &row);
    trial->now.of[table][index] = absent ? stamp | TRIAL_ABSENT : stamp;
    return EMBC_OK;
}

embc_status store_trial_put(struct store_trial *trial, uint32_t table, uint32_t index,
                            bool for_checkpoint) {
    return put(trial, table, index, for_checkpoint, false);
}

embc_status store_trial_put_some(struct store_trial *trial, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        uint32_t table = store_trial_random(trial, TRIAL_TABLES);
        uint32_t index = store_trial_random(trial, trial->keys);
        TRY(put(trial, table, index, false, store_trial_random(trial, 4) == 0));
    }
    return EMBC_OK;
}

static embc_status put_around_cut(struct store_trial *trial, uint32_t count) {
    uint64_t began = trial->last_stamp;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t table = store_trial_random(trial, TRIAL_TABLES);
        uint32_t index = store_trial_random(trial, trial->keys);
        if ((trial->now.of[table][index] & ~TRIAL_ABSENT) <= began) {
            TRY(store_trial_put(trial, table, index, true));
            trial->checkpoint.of[table][index] = trial->last_stamp;
        }
        if (store_trial_random(trial, 2))
            TRY(store_trial_put(trial, table, index, false));
        TRY(store_trial_put_some(trial, store_trial_random(trial, 2)));
    }
    return EMBC_OK;
}

embc_status store_trial_cut(struct store_trial *trial, uint32_t count) {
    store_begin_checkpoint(trial->store);
    store_set_sequence(trial->store, ++trial->sequence);
    trial->checkpoint = trial->now;
    embc_status status = put_around_cut(trial, count);
    if (status != EMBC_OK)
        store_abandon_checkpoint(trial->store);
    return status;
}

embc_status store_trial_commit(struct store_trial *trial, const char *snapshot) {
    struct catalog catalog = {&trial->checkpoint, sizeof trial->checkpoint, trial->last_stamp,
                              .format = 1};
    return store_commit(trial->store, &catalog, snapshot, true, &trial->error);
}

struct awaited_read {
    struct store_read read;
    sem_t done;
};

static void read_done(struct store_read *read) {
    sem_post(&CONTAINER_OF(read, struct awaited_read, read)->done);
}

embc_status store_trial_check_reads(struct store_trial *trial) {
    static struct row_read rows[TRIAL_TABLES * TRIAL_KEYS];
    static char bytes[TRIAL_TABLES * TRIAL_KEYS][LARGEST_ROW];
    uint32_t count = TRIAL_TABLES * trial->keys;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t table = i % TRIAL_TABLES, index = trial->keys - 1 - i / TRIAL_TABLES;
        rows[i] = (struct row_read){table + 1, row_bytes[table], key_of(index),
                                    bytes[i],  .found = true,    .absent = true};
    }
    struct awaited_read awaited = {.read = {.rows = rows, .count = count, .done = read_done}};
    sem_init(&awaited.done, 0, 0);
    store_read(trial->store, &awaited.read);
    sem_wait(&awaited.done);
    sem_destroy(&awaited.done);
    if (awaited.read.error.status != EMBC_OK)
        return (trial->error = awaited.read.error).status;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t table = i % TRIAL_TABLES, index = trial->keys - 1 - i / TRIAL_TABLES;
        uint64_t expected = trial->now.of[table][index];
        assert_int_equal(rows[i].absent, expected >= TRIAL_ABSENT);
        assert_int_equal(rows[i].found, expected && expected < TRIAL_ABSENT);
        if (rows[i].absent)
            check_absence(expected, rows[i].stamp, rows[i].absence);
        if (rows[i].found)
            check_row(table, index, expected, rows[i].stamp, bytes[i]);
    }
    return EMBC_OK;
}

static embc_status check_rest(struct store_trial *trial, struct store_view *view, uint32_t table,
                              const uint64_t *stamps, const uint64_t *earlier) {
    struct stored_row row;
    for (uint32_t index = 0; index < trial->keys; index++) {
        if (stamps[index] == (earlier ? earlier[index] : 0))
            continue;
        TRY(view_next(view, &row, &trial->error));
        assert_int_equal(row.table, table + 1);
        assert_int_equal(row.key, key_of(index));
        assert_int_equal(row.size, stamps[index] & TRIAL_ABSENT ? 0 : row_bytes[table]);
        if (row.size)
            check_row(table, index, stamps[index], row.stamp, row.bytes);
        else
            check_absence(stamps[index], row.stamp, row.absence);
    }
    TRY(view_next(view, &row, &trial->error));
    assert_int_equal(row.table, 0);
    return EMBC_OK;
}

embc_status store_trial_check_changes(struct store_trial *trial, struct store_view *view,
                                      const struct stamps *stamps, const struct stamps *earlier,
                                      uint64_t sequence) {
    embc_status status = EMBC_OK;
    view_lock(view);
    for (uint32_t table = 0; table < TRIAL_TABLES && status == EMBC_OK; table++) {
        status = view_seek_changes(view, table + 1, row_bytes[table], sequence, &trial->error);
        if (status == EMBC_OK)
            status = check_rest(trial, view, table, stamps->of[table],
                                earlier ? earlier->of[table] : NULL);
    }
    view_unlock(view);
    return status;
}

embc_status store_trial_check_view(struct store_trial *trial, struct store_view *view,
                                   const struct stamps *stamps) {
    embc_status status = EMBC_OK;
    for (uint32_t table = TRIAL_TABLES; table-- > 0 && status == EMBC_OK;) {
        view_lock(view);
        status = view_seek(view, table + 1, &trial->error);
        if (status == EMBC_OK)
            status = check_rest(trial, view, table, stamps->of[table], NULL);
        view_unlock(view);
    }
    if (status == EMBC_OK)
        status = store_trial_check_changes(trial, view, stamps, NULL, 0);
    view_close(view);
    return status;
}
