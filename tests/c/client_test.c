/* libembcache against a real daemon: what only C can do, and what the sanitizers should see. */
#include "client/embcache.h"
#include "protocol/base/util.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <ftw.h>
#include <libgen.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DIM = 64, PATIENCE_S = 120 };

static char *folder, *socket_path;
static pid_t daemon_pid;
static embc_error error;
static embc_client *client; /* to a model of the test's own */
static embc_table *table;   /* its weights count down as it is trained */
static char model[32];

#define OK(call)                                                                                   \
    do {                                                                                           \
        if (call)                                                                                  \
            fail_msg("%s: %s", #call, error.message);                                              \
    } while (0)

static char *joined(const char *first, const char *second) {
    char *text;
    if (asprintf(&text, "%s%s", first, second) < 0)
        abort();
    return text;
}

static void become_daemon(void) {
    char self[PATH_MAX] = "";
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) || readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        _exit(1);
    execl(joined(dirname(self), "/../embcached"), "embcached", "--set",
          joined("server.socket=", socket_path), "--set",
          joined(joined("storage.path=", folder), "/store"), "--set", "cache.device=cpu", "--set",
          "cache.size=4MiB", "--set", "server.request_memory=16MiB", "--set", "log.level=warning",
          NULL);
    _exit(1);
}

static int start_daemon(void) {
    folder = joined(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "/embc-XXXXXX");
    if (!mkdtemp(folder))
        return -1;
    socket_path = joined(folder, "/socket");
    if ((daemon_pid = fork()) == 0)
        become_daemon();
    while (embc_connect(socket_path, "", NULL, &client, &error)) {
        if (waitpid(daemon_pid, NULL, WNOHANG))
            return -1;
        usleep(10000);
    }
    embc_close(client);
    return 0;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static int stop_daemon(void) {
    int status = -1;
    kill(daemon_pid, SIGTERM);
    waitpid(daemon_pid, &status, 0);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(folder);
    free(socket_path);
    return status ? -1 : 0;
}

static void connect_with(embc_options options) {
    embc_table_spec spec = embc_default_spec(DIM, EMBC_SGD);
    spec.init = EMBC_ZEROS;
    options.create = true;
    options.timeout = options.timeout ? options.timeout : PATIENCE_S;
    embc_close(client);
    OK(embc_connect(socket_path, model, &options, &client, &error));
    OK(embc_declare_table(client, "counts", &spec, &table, &error));
}

static int open_model(void **state) {
    (void)state;
    static int models;
    snprintf(model, sizeof model, "model-%d", models++);
    client = NULL;
    connect_with((embc_options){0});
    return 0;
}

static int close_model(void **state) {
    (void)state;
    kill(daemon_pid, SIGCONT);
    embc_close(client);
    return 0;
}

static void hang_daemon(void) {
    kill(daemon_pid, SIGSTOP);
    assert_int_equal(waitpid(daemon_pid, NULL, WUNTRACED), daemon_pid);
}

static embc_feature unpooled(const uint64_t *keys, size_t count) {
    return (embc_feature){.table = table, .keys = keys, .key_count = count, .pooling = EMBC_NONE};
}

static embc_batch *look_up(uint64_t key) {
    embc_feature feature = unpooled(&key, 1);
    embc_batch *batch;
    OK(embc_lookup(client, &feature, 1, true, &batch, &error));
    return batch;
}

/* Of a batch of one key. The gradient is gone once this returns. */
static embc_status begin_step(embc_batch *batch, float value, embc_pending **pending) {
    float gradient[DIM];
    for (size_t i = 0; i < DIM; i++)
        gradient[i] = value;
    embc_backward backward = {batch, (const float *[]){gradient}};
    embc_update update = {NULL, embc_default_hyperparameters(EMBC_SGD, 1)};
    return embc_step_begin(client, &backward, 1, &update, 1, pending, NULL);
}

static embc_status step(embc_batch *batch, float value) {
    embc_pending *pending;
    embc_status status = begin_step(batch, value, &pending);
    return status ? status : embc_step_wait(pending, NULL, NULL);
}

static int count_of(uint64_t key) {
    float weight[DIM];
    OK(embc_read(table, &key, 1, &(embc_row_buffers){.weight = weight}, &error));
    return (int)-weight[DIM - 1];
}

static uint64_t stat_of(const char *name) {
    embc_stat *stats;
    size_t count;
    uint64_t value = UINT64_MAX;
    OK(embc_stats(client, &stats, &count, &error));
    for (size_t i = 0; i < count; i++)
        if (strcmp(stats[i].name, name) == 0)
            value = stats[i].count;
    free(stats);
    return value;
}

static void requests_in_flight_keep_their_order_however_they_are_waited_for(void **state) {
    (void)state;
    enum { ROUNDS = 1500 }; /* more than the daemon queues, and than the socket holds */
    static embc_batch *tickets[ROUNDS], *seen[ROUNDS];
    static embc_pending *steps[ROUNDS];
    embc_feature feature = unpooled(&(uint64_t){7}, 1);
    for (size_t i = 0; i < ROUNDS; i++)
        OK(embc_lookup_begin(client, &feature, 1, true, &tickets[i], &error));
    for (size_t i = 0; i < ROUNDS; i++) {
        assert_int_equal(begin_step(tickets[i], 1, &steps[i]), EMBC_OK);
        embc_batch_free(tickets[i]);
        OK(embc_lookup_begin(client, &feature, 1, false, &seen[i], &error));
    }
    for (size_t i = ROUNDS; i-- > 0;) {
        uint64_t step_count;
        OK(embc_lookup_wait(seen[i], &error));
        OK(embc_step_wait(steps[i], &step_count, &error));
        assert_int_equal(-embc_batch_outputs(seen[i])[0][0], i + 1);
        assert_int_equal(step_count, i + 1);
        embc_batch_free(seen[i]);
    }
    assert_int_equal(stat_of("tickets"), 0);
}

static void a_refused_step_in_flight_keeps_its_ticket_and_lets_later_ones_pass(void **state) {
    (void)state;
    embc_batch *first = look_up(1), *second = look_up(1);
    embc_pending *refused, *accepted;
    assert_int_equal(begin_step(first, NAN, &refused), EMBC_OK);
    assert_int_equal(begin_step(second, 2, &accepted), EMBC_OK);
    assert_int_equal(embc_step_wait(refused, NULL, NULL), EMBC_NOT_FINITE);
    OK(embc_step_wait(accepted, NULL, &error));
    assert_int_equal(step(first, 1), EMBC_OK);
    assert_int_equal(step(first, 1), EMBC_NOT_FOUND);
    assert_int_equal(embc_batch_step_count(first), 2);
    assert_int_equal(count_of(1), 3);
    embc_batch_free(first);
    embc_batch_free(second);
}

static void lookups_given_up_in_flight_leave_no_ticket_and_spoil_no_memory(void **state) {
    (void)state;
    embc_feature feature = unpooled(&(uint64_t){1}, 1);
    embc_batch *batch = look_up(2);
    unsigned char *mine[20];
    embc_batch_free(batch);
    hang_daemon();
    for (size_t i = 0; i < COUNT_OF(mine); i++) {
        OK(embc_lookup_begin(client, &feature, 1, true, &batch, &error));
        embc_batch_free(batch);
        OK(embc_alloc(client, DIM * sizeof(float), (void **)&mine[i], &error));
        mine[i][0] = 0xff;
    }
    kill(daemon_pid, SIGCONT);
    OK(embc_step_count(client, &(uint64_t){0}, &error)); /* hears their answers */
    assert_int_equal(stat_of("tickets"), 0);
    for (size_t i = 0; i < COUNT_OF(mine); i++) {
        assert_int_equal(mine[i][0], 0xff);
        embc_free(client, mine[i]);
    }
}

static void memory_beyond_the_daemons_budget_still_serves_and_never_overlaps(void **state) {
    (void)state;
    uint64_t *blocks[40] = {0};
    size_t counts[COUNT_OF(blocks)];
    unsigned seed = 1;
    for (size_t round = 0; round < 400; round++) {
        size_t i = (size_t)rand_r(&seed) % COUNT_OF(blocks);
        if (blocks[i]) {
            assert_true(blocks[i][0] == i && blocks[i][counts[i] - 1] == i);
            embc_feature feature = unpooled(blocks[i], 1);
            embc_batch *batch;
            OK(embc_lookup(client, &feature, 1, true, &batch, &error));
            assert_int_equal(-embc_batch_outputs(batch)[0][0], count_of(i));
            assert_int_equal(step(batch, 1), EMBC_OK);
            embc_batch_free(batch);
        }
        embc_free(client, blocks[i]);
        counts[i] = round == 50 ? 3 * MIB : 1 + ((size_t)rand_r(&seed) % (MIB / 4) >> round % 12);
        OK(embc_alloc(client, counts[i] * sizeof(uint64_t), (void **)&blocks[i], &error));
        assert_int_equal((uintptr_t)blocks[i] % 64, 0);
        blocks[i][0] = blocks[i][counts[i] - 1] = i;
    }
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        embc_free(client, blocks[i]);
}

static void misuse_is_refused_and_the_connection_goes_on(void **state) {
    (void)state;
    uint64_t *keys;
    embc_batch *batch;
    OK(embc_alloc(client, 64, (void **)&keys, &error));
    const embc_feature bad[] = {
        unpooled(keys, 9),
        unpooled(NULL, 1),
        {.keys = keys, .key_count = 1, .pooling = EMBC_NONE},
        {.table = table, .keys = keys, .key_count = 1, .offsets = (int64_t[]){0}, .pooling = 9},
    };
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_int_equal(embc_lookup(client, &bad[i], 1, true, &batch, &error), EMBC_INVALID);
        assert_null(batch);
    }
    embc_free(client, keys);
    assert_int_equal(embc_alloc(client, SIZE_MAX, (void **)&keys, NULL), EMBC_NO_MEMORY);
    assert_int_equal(embc_alloc_device(client, 1, (void **)&keys, NULL), EMBC_DEVICE);
    assert_int_equal(embc_commit(NULL, NULL, NULL), EMBC_INVALID);
    assert_int_equal(embc_snapshot(client, NULL, false, NULL, NULL), EMBC_INVALID);
    assert_int_equal(embc_import(client, folder, NULL, NULL, NULL), EMBC_NOT_FOUND);
    batch = look_up(1);
    embc_backward backward = {batch, (const float *const *)embc_batch_outputs(batch)};
    assert_int_equal(embc_step(client, &backward, 1, NULL, 0, &error), EMBC_INVALID);
    assert_non_null(strstr(error.message, "\"counts\" has a gradient but no hyperparameters"));
    assert_int_equal(step(batch, 1), EMBC_OK);
    embc_batch_free(batch);
}

static void batches_scans_and_memory_outlast_their_connection(void **state) {
    (void)state;
    embc_batch *batch = look_up(5), *unanswered;
    embc_feature feature = unpooled(&(uint64_t){5}, 1);
    embc_scan *scan;
    embc_rows rows;
    char *memory;
    assert_int_equal(step(batch, 3), EMBC_OK);
    embc_batch_free(batch);
    batch = look_up(5);
    OK(embc_alloc(client, 1, (void **)&memory, &error));
    OK(embc_scan_open(client, NULL, &scan, &error));
    OK(embc_scan_table(scan, "counts", 0, true, &error));
    OK(embc_scan_next(scan, &rows, &error));
    OK(embc_lookup_begin(client, &feature, 1, true, &unanswered, &error));
    embc_close(client);
    *memory = 1;
    assert_true(embc_batch_outputs(batch)[0][0] == -3);
    assert_true(rows.count == 1 && rows.keys[0] == 5 && rows.weight[0] == -3);
    assert_int_equal(embc_lookup_wait(unanswered, NULL), EMBC_DISCONNECTED);
    embc_batch_free(unanswered);
    embc_batch_free(batch);
    embc_free(client, memory);
    embc_scan_close(scan);
    client = NULL;
}

static void a_timeout_fails_every_call_in_flight_and_all_later_ones(void **state) {
    (void)state;
    connect_with((embc_options){.timeout = 3});
    embc_batch *batch = look_up(1);
    embc_pending *pending;
    hang_daemon();
    assert_int_equal(begin_step(batch, 1, &pending), EMBC_OK);
    assert_int_equal(embc_commit(client, NULL, NULL), EMBC_TIMEOUT);
    assert_int_equal(embc_step_wait(pending, NULL, NULL), EMBC_TIMEOUT);
    assert_false(embc_alive(client));
    assert_int_equal(embc_commit(client, NULL, &error), EMBC_DISCONNECTED);
    assert_non_null(strstr(error.message, "no sign for 3 seconds"));
    embc_batch_free(batch);
}

static bool count_down(void *context) {
    int *left = context;
    return *left > 0 && --*left == 0;
}

static void the_hook_interrupts_a_wait_without_end(void **state) {
    (void)state;
    static int left;
    connect_with((embc_options){.timeout = INFINITY, .interrupted = count_down, .context = &left});
    hang_daemon();
    left = 3;
    assert_int_equal(embc_commit(client, NULL, NULL), EMBC_INTERRUPTED);
    assert_int_equal(left, 0);
    assert_false(embc_alive(client));
}

enum { THREADS = 4, STEPS = 150 };

/* Gives NULL if all went well, as cmocka's assertions are for its own thread. */
static void *train_own_key(void *key) {
    embc_feature feature = unpooled(key, 1);
    for (int i = 0; i < STEPS; i++) {
        embc_batch *batch;
        if (embc_prefetch(client, &feature, 1, NULL) ||
            embc_lookup(client, &feature, 1, true, &batch, NULL))
            return key;
        bool right = embc_batch_outputs(batch)[0][0] == (float)-i && !step(batch, 1);
        embc_batch_free(batch);
        if (!right)
            return key;
    }
    return NULL;
}

static void threads_share_a_connection(void **state) {
    (void)state;
    pthread_t threads[THREADS];
    uint64_t keys[THREADS] = {0, 1, 2, 3};
    void *failures[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, train_own_key, &keys[i]), 0);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], &failures[i]);
    for (size_t i = 0; i < THREADS; i++)
        assert_true(!failures[i] && count_of(i) == STEPS);
}

static void a_child_cannot_use_or_disturb_its_parents_connection(void **state) {
    (void)state;
    embc_batch *batch = look_up(1);
    pid_t child = fork();
    if (child == 0) {
        bool refused = step(batch, 1) == EMBC_DISCONNECTED && !embc_alive(client);
        embc_batch_free(batch);
        embc_close(client);
        _exit(!refused || embc_connect(socket_path, model, NULL, &client, NULL));
    }
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    assert_int_equal(step(batch, 1), EMBC_OK);
    assert_int_equal(count_of(1), 1);
    embc_batch_free(batch);
}

static bool keep_odd_keys(const embc_choice *choice, void *context) {
    (void)context;
    for (size_t i = 0; i < choice->count; i++)
        choice->keep[i] = choice->keys[i] % 2;
    return false;
}

static void chosen_rows_come_through_an_export_of_many_chunks(void **state) {
    enum { ROWS = 10000 };
    static uint64_t keys[ROWS];
    static float weight[ROWS][DIM];
    for (size_t i = 0; i < ROWS; i++) {
        keys[i] = i;
        weight[i][DIM - 1] = -(float)i;
    }
    OK(embc_write(table, &(embc_rows){.count = ROWS, .keys = keys, .weight = *weight}, &error));
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/export", folder);
    embc_transfer out, in;
    OK(embc_export(client, path, &(embc_export_options){.shard_bytes = 2 * MIB}, &out, &error));
    close_model(state);
    open_model(state);
    OK(embc_import(client, path, &(embc_import_options){.choose = keep_odd_keys}, &in, &error));
    assert_true(out.whole && out.rows == ROWS && in.rows == ROWS / 2 && in.bytes == out.bytes);
    OK(embc_read(table, keys, ROWS, &(embc_row_buffers){.weight = *weight}, &error));
    for (size_t i = 0; i < ROWS; i++)
        assert_int_equal(-weight[i][DIM - 1], i % 2 ? i : 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_model, close_model)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(requests_in_flight_keep_their_order_however_they_are_waited_for),
        TEST(a_refused_step_in_flight_keeps_its_ticket_and_lets_later_ones_pass),
        TEST(lookups_given_up_in_flight_leave_no_ticket_and_spoil_no_memory),
        TEST(memory_beyond_the_daemons_budget_still_serves_and_never_overlaps),
        TEST(misuse_is_refused_and_the_connection_goes_on),
        TEST(batches_scans_and_memory_outlast_their_connection),
        TEST(a_timeout_fails_every_call_in_flight_and_all_later_ones),
        TEST(the_hook_interrupts_a_wait_without_end),
        TEST(threads_share_a_connection),
        TEST(a_child_cannot_use_or_disturb_its_parents_connection),
        TEST(chosen_rows_come_through_an_export_of_many_chunks),
    };
    if (start_daemon())
        return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    return stop_daemon() || failures;
}
