/* What the CUDA back end must do beyond the suite that all back ends share: keep its streams in
 * order, stay cheap in calls, and give back what it takes. An argument names the one test to run.
 */
#include "tests/c/backend_trial.h"

#include "protocol/base/util.h"
#include "tests/emulator/emulator.h"

#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ROW_BYTES = 512 };

static struct backend_rig rig;
static struct trial trial;
static struct backend *backend;
static const struct backend_ops *ops;

static int open_backend(void **state) {
    (void)state;
    assert_true(rig_open(&rig, "cuda", 2));
    backend = rig.backend;
    ops = backend->ops;
    memset(&trial, 0, sizeof trial);
    return 0;
}

static int close_backend(void **state) {
    (void)state;
    unsetenv("EMBCACHE_EMULATE_GPU_BYTES");
    unsetenv("EMBCACHE_EMULATE_GPU_REGISTERS");
    unsetenv("EMBCACHE_EMULATE_GPU_PINS");
    rig_close(&rig);
#ifdef EMBC_EMULATOR
    struct emulator_counters left = emulator_count();
    assert_int_equal(left.device_bytes + left.regions + left.streams_and_events, 0);
#endif
    return 0;
}

static void add_table(struct table_spec spec, embc_pooling pooling, uint32_t bags, uint32_t longest,
                      uint32_t keys) {
    trial.specs[trial.table_count] = spec;
    trial.rules[trial.table_count] = (struct step_rule){
        {.lr = 0.1, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .grad_scale = 1}, 1};
    trial.features[trial.feature_count++] =
        (struct trial_feature){trial.table_count++, pooling, false, bags, longest, keys};
}

static void check_trial(void) {
    trial_start(&trial, &rig);
    check_lookup(&trial);
    check_step(&trial);
    trial_end(&trial);
}

static struct buffer new_buffer(enum buffer_kind kind, size_t bytes) {
    struct buffer buffer;
    assert_int_equal(ops->create_buffer(backend, kind, bytes, &buffer, NULL), EMBC_OK);
    return buffer;
}

/* A staging buffer in which no two words are the same. */
static struct buffer numbered_rows(uint32_t rows) {
    struct buffer staging = new_buffer(BUFFER_STAGING, (size_t)rows * ROW_BYTES);
    for (size_t i = 0; i < staging.bytes / sizeof(uint32_t); i++)
        ((uint32_t *)staging.host)[i] = (uint32_t)i;
    return staging;
}

/* Moves `count` rows between slots from `slot` on and every `stride`th row from `row` on. */
static void move(__typeof__(ops->upload) operation, const struct buffer *staging, uint32_t slot,
                 uint32_t row, uint32_t count, uint32_t stride) {
    struct row_move *moves = test_malloc(count * sizeof *moves);
    for (uint32_t i = 0; i < count; i++)
        moves[i] = (struct row_move){(uint64_t)(slot + i) * ROW_BYTES,
                                     (row + i * stride) * ROW_BYTES, ROW_BYTES};
    operation(backend, staging, moves, count);
    test_free(moves);
}

static void expect_row(const struct buffer *staging, uint32_t row, uint32_t original) {
    const uint32_t words = ROW_BYTES / sizeof(uint32_t);
    const uint32_t *found = (const uint32_t *)staging->host + (size_t)row * words;
    for (uint32_t i = 0; i < words; i++)
        if (found[i] != original * words + i)
            fail_msg("row %u is not what row %u was", row, original);
}

static void kernels_wait_for_their_plan_and_stay_in_bounds(void **state) {
    (void)state;
    add_table((struct table_spec){20, .optimizer = EMBC_ADAM}, EMBC_SUM, 9, 5, 20);
    check_trial();
}

static void rows_go_up_down_and_up_again_without_a_fence(void **state) {
    (void)state;
    enum { ROWS = 100 };
    assert_int_equal(ops->resize(backend, 2 * ROWS * ROW_BYTES, NULL), EMBC_OK);
    /* Neighbours cross the bus by a copy, and scattered rows by a kernel. */
    for (uint32_t stride = 1; stride <= 2; stride++) {
        struct buffer staging = numbered_rows(6 * ROWS);
        move(ops->upload, &staging, 0, 0, ROWS, stride);
        move(ops->download, &staging, 0, 2 * ROWS, ROWS, stride);
        move(ops->upload, &staging, ROWS, 2 * ROWS, ROWS, stride);
        move(ops->download, &staging, ROWS, 4 * ROWS, ROWS, stride);
        rig_finish(&rig);
        for (uint32_t row = 0; row < 6 * ROWS; row++) {
            bool moved = row % (2 * ROWS) < ROWS * stride && row % stride == 0;
            expect_row(&staging, row, moved ? row % (2 * ROWS) : row);
        }
        ops->destroy_buffer(backend, &staging);
    }
}

static void a_victim_leaves_its_slot_before_the_next_row_comes(void **state) {
    (void)state;
    enum { ROUNDS = 150 }; /* more than there can be fences in flight */
    assert_int_equal(ops->resize(backend, ROW_BYTES, NULL), EMBC_OK);
    struct buffer in = numbered_rows(ROUNDS), out = new_buffer(BUFFER_STAGING, in.bytes);
    uint64_t last = 0;
    for (uint32_t row = 0; row < ROUNDS; row++) {
        move(ops->upload, &in, 0, row, 1, 1);
        move(ops->download, &out, 0, row, 1, 1);
        if (row % 2) {
            uint64_t fence = ops->fence(backend);
            assert_true(fence > last);
            last = fence;
        }
    }
    ops->wait(backend, last);
    for (uint32_t row = 0; row < ROUNDS; row++)
        expect_row(&out, row, row);
    ops->destroy_buffer(backend, &in);
    ops->destroy_buffer(backend, &out);
}

/* Moves `count` rows between slots from `slot` on and the RAM tier, where they lie backwards. */
static void change_tier(bool promote, uint32_t slot, uint32_t host_slot, uint32_t count,
                        uint64_t demoted) {
    struct tier_move *rows = test_malloc(count * sizeof *rows);
    for (uint32_t i = 0; i < count; i++)
        rows[i] = (struct tier_move){(uint64_t)(slot + i) * ROW_BYTES,
                                     (uint64_t)(host_slot + count - 1 - i) * ROW_BYTES};
    struct move_list list = {rows, count, ROW_BYTES};
    if (promote)
        ops->promote(backend, &list, 1, demoted);
    else
        ops->demote(backend, &list, 1);
    test_free(rows);
}

static void resize_tiers(uint64_t rows, uint64_t host_rows) {
    assert_int_equal(ops->resize(backend, rows * ROW_BYTES, NULL), EMBC_OK);
    assert_int_equal(ops->resize_host(backend, host_rows * ROW_BYTES, NULL), EMBC_OK);
}

/* Under the emulator, no work starts between hold(true) and hold(false), and a wait never ends. */
static void hold(bool held) {
#ifdef EMBC_EMULATOR
    alarm(held ? 120 : 0);
    emulator_hold(held);
#endif
    (void)held;
}

static void rows_swap_tiers_again_and_again_without_a_wait(void **state) {
    (void)state;
    enum { ROWS = 70, SWAPS = 99 }; /* more fences than there are events for */
    resize_tiers(ROWS, (SWAPS + 1) * ROWS);
    struct buffer in = numbered_rows(2 * ROWS), out = new_buffer(BUFFER_STAGING, in.bytes);
    hold(true);
    move(ops->upload, &in, 0, ROWS, ROWS, 1);
    change_tier(false, 0, 0, ROWS, 0);
    move(ops->upload, &in, 0, 0, ROWS, 1);
    for (uint32_t swap = 0; swap < SWAPS; swap++) {
        uint64_t demoted = ops->fence(backend);
        change_tier(false, 0, (swap + 1) * ROWS, ROWS, 0);
        change_tier(true, 0, swap * ROWS, ROWS, demoted);
    }
    move(ops->download, &out, 0, ROWS, ROWS, 1);
    move(ops->download_host, &out, SWAPS * ROWS, 0, ROWS, 1);
    hold(false);
    rig_finish(&rig);
    for (uint32_t row = 0; row < 2 * ROWS; row++)
        expect_row(&out, row, row < ROWS ? ROWS - 1 - row : row);
    ops->destroy_buffer(backend, &in);
    ops->destroy_buffer(backend, &out);
}

static void a_transfer_may_be_larger_than_the_scratch_memory(void **state) {
    (void)state;
    uint32_t rows = (backend->transfer_bytes / 2 + 4 * MIB) / ROW_BYTES;
    resize_tiers(rows, 0);
    struct buffer in = numbered_rows(rows), out = new_buffer(BUFFER_STAGING, in.bytes);
    hold(true);
    move(ops->upload, &in, 0, 0, rows, 1);
    move(ops->download, &out, 0, 0, rows, 1);
    hold(false);
    rig_finish(&rig);
    for (uint32_t row = 0; row < rows; row += 61)
        expect_row(&out, row, row);
    ops->destroy_buffer(backend, &in);
    ops->destroy_buffer(backend, &out);
}

static void more_rows_and_lists_than_one_launch_takes_are_initialised(void **state) {
    (void)state;
    enum { ROWS = 300000, LISTS = 1500 };
    struct table_spec spec = {4, .init = EMBC_UNIFORM, .init_scale = 1};
    struct row_layout layout = row_layout_of("t", &spec);
    assert_int_equal(ops->resize(backend, ROWS * layout.slot_bytes, NULL), EMBC_OK);
    static struct row_init inits[ROWS];
    static struct row_move moves[ROWS];
    static struct init_list lists[LISTS];
    for (uint32_t i = 0; i < ROWS; i++) {
        inits[i] = (struct row_init){(uint64_t)i * layout.slot_bytes, i};
        moves[i] = (struct row_move){inits[i].place, i * layout.slot_bytes, 16};
    }
    for (uint32_t i = 0; i < LISTS; i++)
        lists[i] = (struct init_list){&layout, inits + i, i < LISTS - 1 ? 1 : ROWS - i};
    ops->initialize(backend, lists, LISTS);
    struct buffer found = new_buffer(BUFFER_STAGING, ROWS * layout.slot_bytes);
    ops->download(backend, &found, moves, ROWS);
    rig_finish(&rig);
    static char expected[ROWS * 16];
    for (uint32_t i = 0; i < ROWS; i++)
        row_initialize(&layout, inits[i].key, expected + inits[i].place);
    assert_memory_equal(found.host, expected, sizeof expected);
    ops->destroy_buffer(backend, &found);
}

static void a_row_used_100000_times_and_very_long_bags_match_the_reference(void **state) {
    (void)state;
    add_table((struct table_spec){8, .optimizer = EMBC_ADAGRAD}, EMBC_NONE, 100000, 1, 1);
    add_table((struct table_spec){3, .optimizer = EMBC_SGD}, EMBC_MEAN, 4, 30000, 5);
    /* Long sums in several of the ranges that the pool searches. */
    add_table((struct table_spec){1, .optimizer = EMBC_SGD}, EMBC_SUM, 9000, 66, 20000);
    /* On either side of where a sum gets its second level. */
    for (uint32_t uses = 64 * 64; uses <= 64 * 64 + 1; uses++)
        add_table((struct table_spec){4, .optimizer = EMBC_SGD}, EMBC_NONE, uses, 1, 1);
    check_trial();
}

static void describe_plain_batch(uint32_t misalignment) {
    memset(&trial, 0, sizeof trial);
    trial.misalignment = misalignment;
    static const uint32_t dims[] = {4, 20, 64, 128};
    for (uint32_t t = 0; t < TRIAL_TABLES; t++) {
        add_table((struct table_spec){dims[t % 4], .optimizer = t / 4}, t % 3, t % 5 ? 9 : 150, 3,
                  t % 5 ? 12 : 2);
        trial.features[t].weighted = t % 7 == 0;
        trial.rules[t].hyperparameters.max_norm = t % 3 == 1;
    }
    trial_start(&trial, &rig);
}

static void plain_kernels_match_the_reference_and_the_bits_of_the_general_ones(void **state) {
    (void)state;
    describe_plain_batch(0);
    check_lookup(&trial);
    check_step(&trial);
    static struct trial plain;
    plain = trial;

    /* A measure() uses up the aligned copy of the gradients, so update() reads them as they lie. */
    describe_plain_batch(1);
    double norms[TRIAL_TABLES];
    check_lookup(&trial);
    ops->inspect(backend, &trial.batch, trial.gradients, trial.largest, NULL);
    ops->measure(backend, &trial.batch, trial.gradients, trial.rules, norms, NULL);
    ops->update(backend, &trial.batch, trial.places, trial.gradients, trial.rules, NULL);
    trial_download(&trial);
    assert_memory_equal(trial.staging.host, plain.staging.host, plain.staging.bytes);
    for (uint32_t f = 0; f < trial.feature_count; f++)
        assert_memory_equal(trial_floats(&trial, trial.outputs[f]),
                            trial_floats(&plain, plain.outputs[f]),
                            trial_float_count(&trial, f) * sizeof(float));
    trial_end(&plain);
    trial_end(&trial);
}

static void copy_now(void *to, const void *from, size_t bytes) {
    assert_int_equal(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, NULL), cudaSuccess);
    assert_int_equal(cudaStreamSynchronize(NULL), cudaSuccess);
}

static void device_buffers_start_zeroed_and_give_the_bits_of_host_buffers(void **state) {
    (void)state;
    add_table((struct table_spec){128, .optimizer = EMBC_ADAM}, EMBC_SUM, 90, 6, 40);
    add_table((struct table_spec){7, EMBC_ROWWISE_ADAGRAD, .dtype = EMBC_BF16}, EMBC_NONE, 200, 1,
              3);
    trial_start(&trial, &rig);
    size_t bytes = trial.shared.bytes, row_bytes = trial.staging.bytes;
    struct buffer device = new_buffer(BUFFER_DEVICE, bytes);
    rig_finish(&rig);
    char *values = test_malloc(bytes), *rows = test_malloc(row_bytes);
    copy_now(values, (void *)device.device, bytes);
    for (size_t i = 0; i < bytes; i++)
        assert_int_equal(values[i], 0);

    copy_now((void *)device.device, trial.shared.host, bytes);
    struct span outputs[2], gradients[2];
    for (int f = 0; f < 2; f++) {
        outputs[f] = (struct span){&device, trial.outputs[f].offset};
        gradients[f] = (struct span){&device, trial.gradients[f].offset};
    }
    float largest[2];
    memcpy(rows, trial.staging.host, row_bytes);
    ops->lookup(backend, &trial.batch, trial.places, outputs, NULL);
    ops->inspect(backend, &trial.batch, gradients, largest, NULL);
    ops->update(backend, &trial.batch, trial.places, gradients, trial.rules, NULL);
    trial_download(&trial);
    copy_now(values, (void *)device.device, bytes);
    for (size_t i = 0; i < row_bytes; i++) {
        char updated = trial.staging.host[i];
        trial.staging.host[i] = rows[i];
        rows[i] = updated;
    }

    trial_upload(&trial);
    check_lookup(&trial);
    check_step(&trial);
    assert_memory_equal(values, trial.shared.host, bytes);
    assert_memory_equal(rows, trial.staging.host, row_bytes);
    assert_memory_equal(largest, trial.largest, sizeof largest);
    test_free(values);
    test_free(rows);
    ops->destroy_buffer(backend, &device);
    trial_end(&trial);
}

static void count_wake(void *context) {
    ++*(atomic_int *)context;
}

static void a_fence_wakes_its_caller(void **state) {
    (void)state;
    atomic_int wakes = 0;
    struct backend *own;
    assert_int_equal(
        cuda_backend_create(0, &(struct backend_options){rig.pool, count_wake, &wakes}, &own, NULL),
        EMBC_OK);
    struct row_layout layout = row_layout_of("t", &(struct table_spec){.dim = 4});
    assert_int_equal(ops->resize(own, MIB, NULL), EMBC_OK);
    ops->initialize(own, &(struct init_list){&layout, &(struct row_init){0, 0}, 1}, 1);
    uint64_t fence = ops->fence(own);
    for (uint64_t start = monotonic_ns(); !wakes && monotonic_ns() - start < 60e9;)
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
    assert_true(wakes && ops->reached(own, fence));
    ops->destroy(own);
}

#ifdef EMBC_EMULATOR
/* All that the engine does for a batch that has misses, new rows and victims. */
static void run_whole_step(void) {
    ops->detach(backend, &trial.batch);
    assert_int_equal(ops->attach(backend, &trial.batch, NULL), EMBC_OK);
    ops->upload(backend, &trial.staging, trial.moves, 2 * trial.batch.row_count);
    struct row_init inits[TRIAL_TABLES];
    struct init_list lists[TRIAL_TABLES];
    for (uint32_t t = 0; t < trial.table_count; t++) {
        inits[t] = (struct row_init){trial.places[trial.batch.tables[t].first_row], 1};
        lists[t] = (struct init_list){&trial.layouts[t], &inits[t], 1};
    }
    ops->initialize(backend, lists, trial.table_count);
    ops->lookup(backend, &trial.batch, trial.places, trial.outputs, NULL);
    rig_finish(&rig);
    trial_step(&trial);
}

static uint64_t launches_of_a_warm_step(uint32_t tables) {
    memset(&trial, 0, sizeof trial);
    for (uint32_t t = 0; t < tables; t++)
        add_table((struct table_spec){t % 2 ? 7 * t : 64, t % 6, .dtype = t % 3}, EMBC_NONE, 70, 1,
                  1);
    trial_start(&trial, &rig);
    for (int warm_up = 0; warm_up < 3; warm_up++)
        run_whole_step();
    struct emulator_counters before = emulator_count();
    run_whole_step();
    struct emulator_counters after = emulator_count();
    assert_int_equal(after.allocations, before.allocations);
    assert_int_equal(after.device_syncs, before.device_syncs);
    assert_int_equal(after.pageable_copies, before.pageable_copies);
    trial_end(&trial);
    return after.launches - before.launches;
}

static void a_step_has_a_fixed_number_of_launches_and_no_allocation_or_sync(void **state) {
    (void)state;
    /* Two more launches take scattered rows across the bus, in place of many copies. */
    uint64_t few = launches_of_a_warm_step(2);
    assert_in_range(launches_of_a_warm_step(TRIAL_TABLES), few, few + 2);
}

static void fill_the_gpu(void) {
    char bytes[24];
    snprintf(bytes, sizeof bytes, "%ju", (uintmax_t)emulator_count().device_bytes);
    setenv("EMBCACHE_EMULATE_GPU_BYTES", bytes, 1);
}

static void a_full_gpu_refuses_new_memory_and_still_steps(void **state) {
    (void)state;
    add_table((struct table_spec){64, .optimizer = EMBC_ADAM}, EMBC_SUM, 30, 4, 20);
    trial_start(&trial, &rig);
    fill_the_gpu();
    embc_error error;
    struct buffer buffer;
    struct batch another = trial.batch;
    assert_int_equal(ops->attach(backend, &another, &error), EMBC_NO_MEMORY);
    assert_non_null(strstr(error.message, "too little for a plan"));
    assert_int_equal(ops->create_buffer(backend, BUFFER_DEVICE, 1, &buffer, &error),
                     EMBC_NO_MEMORY);
    assert_non_null(strstr(error.message, "too little for a device buffer"));
    assert_int_equal(ops->resize(backend, GIB, &error), EMBC_NO_MEMORY);
    assert_non_null(strstr(error.message, "too little for a cache.size of 1 GiB"));
    check_lookup(&trial);
    check_step(&trial);
    trial_end(&trial);
}

static void a_ram_tier_that_cannot_be_pinned_keeps_its_size_and_its_rows(void **state) {
    (void)state;
    resize_tiers(1, 1);
    struct buffer staging = numbered_rows(2);
    move(ops->upload, &staging, 0, 1, 1, 1);
    change_tier(false, 0, 0, 1, 0);
    setenv("EMBCACHE_EMULATE_GPU_REGISTERS", "1000000", 1);
    embc_error error;
    assert_int_equal(ops->resize_host(backend, 8 * MIB, &error), EMBC_NO_MEMORY);
    assert_non_null(strstr(error.message, "cannot pin a cache.host_size of 8 MiB"));
    move(ops->download_host, &staging, 0, 0, 1, 1);
    rig_finish(&rig);
    expect_row(&staging, 0, 1);
    ops->destroy_buffer(backend, &staging);
}

static void a_burst_of_plans_buffers_and_frees_does_not_wait_for_the_gpu(void **state) {
    (void)state;
    enum { PLANS = 100 }; /* more than the first pinned memory holds */
    add_table((struct table_spec){4, .optimizer = EMBC_SGD}, EMBC_NONE, 30000, 1, 50);
    trial_start(&trial, &rig);
    uint64_t allocations = emulator_count().allocations;
    hold(true);
    for (int i = 0; i < PLANS; i++) {
        ops->detach(backend, &trial.batch);
        assert_int_equal(ops->attach(backend, &trial.batch, NULL), EMBC_OK);
        ops->fence(backend);
    }
    assert_true(emulator_count().allocations > allocations + PLANS);
    for (enum buffer_kind kind = BUFFER_STAGING; kind <= BUFFER_DEVICE; kind++) {
        struct buffer buffer = new_buffer(kind, MIB);
        assert_int_equal(ops->pin_buffer(backend, &buffer, NULL), EMBC_OK);
        ops->destroy_buffer(backend, &buffer);
    }
    hold(false);
    check_lookup(&trial);
    check_step(&trial);
    trial_end(&trial);
}

static void where_no_more_can_be_pinned_plans_wait_for_room(void **state) {
    (void)state;
    add_table((struct table_spec){4, .optimizer = EMBC_SGD}, EMBC_NONE, 30000, 1, 50);
    trial_start(&trial, &rig);
    setenv("EMBCACHE_EMULATE_GPU_PINS", "0", 1);
    for (int i = 0; i < 100; i++) {
        struct batch another = trial.batch;
        assert_int_equal(ops->attach(backend, &another, NULL), EMBC_OK);
        ops->detach(backend, &another);
    }
    check_lookup(&trial);
    trial_end(&trial);
}

static void a_host_buffer_is_pinned_on_demand_or_else_mirrored(void **state) {
    (void)state;
    uint64_t regions = emulator_count().regions;
    struct buffer keys = new_buffer(BUFFER_HOST, MIB);
    assert_int_equal(emulator_count().regions, regions);

    setenv("EMBCACHE_EMULATE_GPU_REGISTERS", "16384", 1);
    add_table((struct table_spec){64, .optimizer = EMBC_ADAM}, EMBC_SUM, 90, 4, 5);
    add_table((struct table_spec){3, .optimizer = EMBC_SGD}, EMBC_NONE, 9, 1, 5);
    trial_start(&trial, &rig);
    assert_true(trial.shared.bytes > 16384);
    check_lookup(&trial);
    check_step(&trial);
    trial_end(&trial);

    setenv("EMBCACHE_EMULATE_GPU_PINS", "0", 1);
    embc_error error;
    assert_int_equal(ops->pin_buffer(backend, &keys, &error), EMBC_NO_MEMORY);
    assert_non_null(strstr(error.message, "cannot pin a buffer of 1 MiB"));
    ops->destroy_buffer(backend, &keys);
}
#endif

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_backend, close_backend)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(kernels_wait_for_their_plan_and_stay_in_bounds),
        TEST(rows_go_up_down_and_up_again_without_a_fence),
        TEST(a_victim_leaves_its_slot_before_the_next_row_comes),
        TEST(a_transfer_may_be_larger_than_the_scratch_memory),
        TEST(rows_swap_tiers_again_and_again_without_a_wait),
        TEST(more_rows_and_lists_than_one_launch_takes_are_initialised),
        TEST(a_row_used_100000_times_and_very_long_bags_match_the_reference),
        TEST(plain_kernels_match_the_reference_and_the_bits_of_the_general_ones),
        TEST(device_buffers_start_zeroed_and_give_the_bits_of_host_buffers),
        TEST(a_fence_wakes_its_caller),
#ifdef EMBC_EMULATOR
        TEST(a_step_has_a_fixed_number_of_launches_and_no_allocation_or_sync),
        TEST(a_full_gpu_refuses_new_memory_and_still_steps),
        TEST(a_burst_of_plans_buffers_and_frees_does_not_wait_for_the_gpu),
        TEST(where_no_more_can_be_pinned_plans_wait_for_room),
        TEST(a_host_buffer_is_pinned_on_demand_or_else_mirrored),
        TEST(a_ram_tier_that_cannot_be_pinned_keeps_its_size_and_its_rows),
#endif
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}
