/* The CPU back end's floating-point mode, which each architecture sets in its own way. */
#include "kernels/cpu/pieces.h"

#include <float.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

struct products {
    bool tiny_result_is_zero;
    bool tiny_input_is_zero;
};

static struct products multiply(void) {
    volatile float smallest_normal = FLT_MIN, subnormal = FLT_MIN / 4;
    volatile float halved = smallest_normal / 2, enlarged = subnormal * 1e30F;
    return (struct products){halved == 0, enlarged == 0};
}

static struct item_size one_unit(const void *context, uint32_t item) {
    (void)context;
    return (struct item_size){.units = item == 0, .cost = item == 0};
}

static struct products in_task;

static void multiply_in_task(void *context, struct task_piece piece) {
    (void)context, (void)piece;
    in_task = multiply();
}

static void subnormals_are_flushed_in_the_operations_that_ask_for_it_alone(void **state) {
    (void)state;
    struct pool *pool;
    assert_int_equal(pool_create(1, &pool, NULL), EMBC_OK);
    for (int flush = 0; flush < 2; flush++) {
        struct cpu_operation operation = {
            .item_count = 1, .size = one_unit, .run = multiply_in_task, .flush_subnormals = flush};
        run_in_pieces(pool, &operation);
        assert_int_equal(in_task.tiny_result_is_zero, flush);
        assert_int_equal(in_task.tiny_input_is_zero, flush);
        assert_false(multiply().tiny_result_is_zero || multiply().tiny_input_is_zero);
    }
    pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(subnormals_are_flushed_in_the_operations_that_ask_for_it_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
