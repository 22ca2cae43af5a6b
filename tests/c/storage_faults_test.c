/* Storage when operations fail and files are damaged. */
#include "tests/c/store_trial.h"

#include "protocol/base/util.h"
#include "storage/io/recycler.h"
#include "storage/rocksdb/database.h"
#include "tests/faults/faults.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

static const char *cause;

/* One operation fails, so a call that it fails must work when repeated. */
#define RETRIED(call)                                                                              \
    do {                                                                                           \
        if ((call) != EMBC_OK) {                                                                   \
            assert_non_null(strstr(trial->error.message, cause));                                  \
            assert_ok(trial, call);                                                                \
        }                                                                                          \
    } while (0)

static embc_status save(struct store_trial *trial, const char *snapshot) {
    TRY(store_trial_cut(trial, 3));
    return store_trial_commit(trial, snapshot);
}

static embc_status scan(struct store_trial *trial) {
    struct store_view *view;
    TRY(store_trial_cut(trial, 0));
    TRY(store_view_checkpoint(trial->store, &view, &trial->error));
    return store_trial_check_view(trial, view, &trial->checkpoint);
}

static void small_run(struct store_trial *trial) {
    static struct stamps saved;
    uint64_t bytes;
    RETRIED(store_trial_open(trial));
    RETRIED(store_trial_put_some(trial, 12));
    RETRIED(save(trial, NULL));
    RETRIED(store_drop_tables(trial->store, &(uint32_t){100}, 1,
                              &trial->error)); /* for its compactions */
    RETRIED(save(trial, "s"));
    saved = trial->checkpoint;
    RETRIED(store_trial_check_reads(trial));
    RETRIED(scan(trial));
    RETRIED(store_promote_snapshot(trial->store, "s", &trial->error));
    store_close(trial->store);
    trial->store = NULL;
    RETRIED(store_trial_open(trial));
    assert_true(memcmp(&trial->now, &saved, sizeof saved) == 0);
    RETRIED(store_trial_check_reads(trial));
    RETRIED(store_verify(trial->store, &bytes, &trial->error));
}

/* EMBCACHE_FAULT_STRIDE=1 tries every one. */
static uint64_t stride_or(uint64_t usual) {
    const char *stride = getenv("EMBCACHE_FAULT_STRIDE");
    return stride ? strtoull(stride, NULL, 10) : usual;
}

static void fail_each(struct store_trial *trial, enum fault_kind kind, uint64_t stride) {
    cause = kind == FAULT_ALLOC ? "memory" : "Input/output error";
    trial->keys = 4;
    uint64_t nth = 1;
    for (;; nth += stride_or(stride)) {
        trial->random = 0;
        faults_fail(kind, nth, 1);
        small_run(trial);
        store_trial_close(trial);
        disk_remove(trial->folder);
        if (!faults_clear())
            break;
    }
    print_message("the run has fewer than %lu\n", nth);
    assert_true(nth > 10);
}

static void a_failed_allocation_is_a_clean_error(void **state) {
    fail_each(*state, FAULT_ALLOC, 11);
}

static void a_failed_read_is_a_clean_error(void **state) {
    fail_each(*state, FAULT_READ, 13);
}

static void a_failed_write_is_a_clean_error(void **state) {
    fail_each(*state, FAULT_WRITE, 2);
}

static void a_failed_sync_is_a_clean_error(void **state) {
    fail_each(*state, FAULT_SYNC, 3);
}

static void require_named(struct store_trial *trial, embc_status status, const char *path) {
    if (status != EMBC_CORRUPT || !strstr(trial->error.message, path))
        fail_msg("status %d for %s: %s", status, path, trial->error.message);
}

/* Rows are right or refused, and a check of the store always notices. */
static void use_damaged(struct store_trial *trial, const char *path) {
    embc_status status = store_trial_open(trial);
    if (status == EMBC_OK) {
        uint64_t bytes;
        if ((status = store_trial_check_reads(trial)) != EMBC_OK)
            require_named(trial, status, path);
        if ((status = scan(trial)) != EMBC_OK)
            require_named(trial, status, path);
        status = store_verify(trial->store, &bytes, &trial->error);
    }
    require_named(trial, status, path);
    store_close(trial->store);
    trial->store = NULL;
}

static void damage_each_byte(struct store_trial *trial, const char *path) {
    /* Before the hash index's one page are the table's footer, and the end of its properties. */
    enum { TABLE_END = 53 + 4096, UNCHECKED_BYTES = 400 };
    struct bytes file;
    assert_ok(trial, disk_read(path, &file, &trial->error));
    bool run = strstr(path, ".sst") != NULL;
    for (size_t back = 1; back <= file.size;) {
        char *byte = (char *)file.data + file.size - back, bit = (char)(1 << back % 8);
        *byte ^= bit;
        assert_ok(trial, disk_write(path, file, &trial->error));
        use_damaged(trial, path);
        *byte ^= bit;
        bool unchecked = back > TABLE_END && back < TABLE_END + UNCHECKED_BYTES;
        size_t next = back + (!run ? file.size / 7 : stride_or(unchecked ? 1 : 307));
        back = run && back <= TABLE_END ? min_u64(next, TABLE_END + 1) : next;
    }
    assert_ok(trial, disk_write(path, file, &trial->error));
    free(file.data);
}

static void a_flipped_bit_never_gives_a_wrong_row(void **state) {
    struct store_trial *trial = *state;
    trial->keys = 3;
    assert_ok(trial, store_trial_open(trial));
    assert_ok(trial, store_trial_put_some(trial, 30));
    assert_ok(trial, store_drop_tables(trial->store, &(uint32_t){100}, 1, &trial->error));
    assert_ok(trial, store_trial_cut(trial, 0));
    for (uint32_t index = 0; index < trial->keys; index++)
        assert_ok(trial, store_trial_put(trial, 1, index, true));
    trial->checkpoint = trial->now;
    assert_ok(trial, store_trial_commit(trial, "s"));
    store_trial_close(trial);
    struct listing files;
    assert_ok(trial, disk_list(store_trial_path(trial, "").text, &files, &trial->error));
    /* A compacted file, one on top and maybe its anchor, owner, commit and snapshot. */
    assert_in_range(files.count, 5, 6);
    for (int i = 0; i < files.count; i++)
        damage_each_byte(trial, store_trial_path(trial, files.entries[i]->d_name).text);
    listing_free(&files);
    assert_ok(trial, store_trial_open(trial));
    assert_ok(trial, store_trial_check_reads(trial));
}

static void a_file_whose_sync_failed_is_written_again(void **state) {
    struct store_trial *trial = *state;
    struct store_view *view;
    trial->keys = 64;
    assert_ok(trial, store_trial_open(trial));
    for (uint32_t index = 0; index < trial->keys; index++)
        assert_ok(trial, store_trial_put(trial, 2, index, false));
    assert_ok(trial, store_trial_cut(trial, 0));
    assert_ok(trial, store_view_checkpoint(trial->store, &view, &trial->error));
    view_close(view);
    uint64_t written = storage_stats(trial->storage).disk_written_bytes;
    faults_fail(FAULT_SYNC, 1, 1);
    assert_ok(trial, store_trial_cut(trial, 0));
    assert_int_equal(store_trial_commit(trial, NULL), EMBC_IO);
    assert_non_null(strstr(trial->error.message, ".sst"));
    faults_clear();
    assert_ok(trial, store_trial_cut(trial, 0));
    assert_ok(trial, store_trial_commit(trial, NULL));
    assert_true(storage_stats(trial->storage).disk_written_bytes > written);
    assert_ok(trial, store_verify(trial->store, &written, &trial->error));
}

/* Fills its share of the buffer, and returns once it is refused with a cause. */
static struct store *failing_store(struct store_trial *trial, const char *name) {
    static const char bytes[2000];
    struct store *store;
    struct store_opening opening = {.name = name, .create = true};
    assert_ok(trial, store_open(trial->storage, &opening, &store, &trial->error));
    free(opening.catalog.bytes);
    disk_remove(path_of("%s/models/%s", trial->folder, name).text);
    for (uint64_t key = 0; store_health(store, NULL) == EMBC_OK; key++) {
        struct store_write write = {.count = 1, .largest_size = sizeof bytes};
        if (store_reserve(store, &write))
            store_put(store, &write, &(struct stored_row){1, sizeof bytes, key, 1, {bytes}});
        else
            sem_wait(&trial->room);
    }
    return store;
}

static void stores_that_cannot_write_leave_room_for_another(void **state) {
    struct store_trial *trial = *state;
    assert_ok(trial, store_trial_open(trial));
    struct store *failing[] = {failing_store(trial, "a"), failing_store(trial, "b"),
                               failing_store(trial, "c")};
    assert_ok(trial, store_trial_put_some(trial, 1000));
    assert_ok(trial, save(trial, NULL));
    assert_ok(trial, store_trial_check_reads(trial));
    for (size_t i = 0; i < COUNT_OF(failing); i++)
        store_close(failing[i]);
}

static struct path newest_file(struct store_trial *trial, uint64_t least_bytes) {
    struct listing files;
    struct path newest = {0};
    assert_ok(trial, disk_list(store_trial_path(trial, "").text, &files, &trial->error));
    for (int i = 0; i < files.count; i++) {
        struct path path = store_trial_path(trial, files.entries[i]->d_name);
        if (strstr(path.text, ".sst") && disk_usage(path.text) >= least_bytes)
            newest = path;
    }
    listing_free(&files);
    return newest;
}

/* As if the second run had been written over the first, and the drive had lost its rows. */
static void what_a_recycled_file_held_is_never_taken_for_a_row(void **state) {
    struct store_trial *trial = *state;
    enum { ENTRY_BYTES = 808 };
    struct bytes files[2];
    struct path paths[2];
    trial->keys = 8;
    assert_ok(trial, store_trial_open(trial));
    for (int i = 0; i < 2; i++) {
        for (uint32_t index = 0; index < trial->keys; index++)
            assert_ok(trial, store_trial_put(trial, 1, index, false));
        assert_ok(trial, store_trial_cut(trial, 0));
        assert_ok(trial, store_trial_commit(trial, NULL));
        paths[i] = newest_file(trial, trial->keys * ENTRY_BYTES + 4096);
        assert_ok(trial, disk_read(paths[i].text, &files[i], &trial->error));
    }
    memcpy(files[1].data, files[0].data, trial->keys * ENTRY_BYTES);
    assert_ok(trial, disk_write(paths[1].text, files[1], &trial->error));
    free(files[0].data);
    free(files[1].data);
    require_named(trial, store_trial_check_reads(trial), paths[1].text);
}

static struct stored_row small_row(void *bytes, size_t at) {
    return (struct stored_row){.table = 1, .key = at, .size = 8, .bytes = bytes};
}

static void ignore_garbage(void *context) {
    (void)context;
}

/* Erasing does not wait for an import, so one that is slow must not hold the bytes of dead rows. */
static void an_import_is_never_written_over_a_recycled_file(void **state) {
    struct store_trial *trial = *state;
    char bytes[8] = {0};
    struct io *io;
    assert_ok(trial, io_create(trial->folder, &io, &trial->error));
    struct sst_registry *registry = sst_registry_create(io, trial->folder, ignore_garbage, NULL);
    struct recycler *recycler = sst_registry_recycler(registry);
    sst_registry_sweep(registry, &(struct listing){0});
    struct path old = path_of("%s/old.sst", trial->folder);
    assert_ok(trial, disk_write(old.text, (struct bytes){bytes, sizeof bytes}, &trial->error));
    recycler_add(recycler, old.text, sizeof bytes, false);

    struct sst_file *imported;
    assert_ok(trial,
              database_write_file(registry, 1, 1, small_row, bytes, &imported, &trial->error));
    assert_int_equal(recycler_usage(recycler).files, 1);
    struct sst_file *other = sst_file_new(registry, sizeof bytes);
    assert_int_equal(recycler_usage(recycler).files, 0);

    sst_registry_keep_files(registry);
    sst_file_unref(other);
    sst_file_unref(imported);
    sst_registry_destroy(registry);
    io_destroy(io);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_failed_allocation_is_a_clean_error),
        STORE_TEST(a_failed_read_is_a_clean_error),
        STORE_TEST(a_failed_write_is_a_clean_error),
        STORE_TEST(a_failed_sync_is_a_clean_error),
        STORE_TEST(a_file_whose_sync_failed_is_written_again),
        STORE_TEST(stores_that_cannot_write_leave_room_for_another),
        STORE_TEST(a_flipped_bit_never_gives_a_wrong_row),
        STORE_TEST(what_a_recycled_file_held_is_never_taken_for_a_row),
        STORE_TEST(an_import_is_never_written_over_a_recycled_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
