#include "daemon/cache/hash.h"
#include "daemon/plan/dedup.h"
#include "protocol/base/util.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

/* Every other key is new until there are `row_count`, and the rest repeat earlier ones. */
static void expect_numbered_by_first_use(uint32_t row_count, uint32_t count) {
    uint64_t *source = calloc(count, sizeof *source);
    uint32_t *wanted = calloc(count, sizeof *wanted);
    for (uint32_t i = 0, seen = 0; i < count; i++) {
        wanted[i] = i % 2 == 0 && seen < row_count ? seen++ : hash_key(i, 1) % seen;
        source[i] = (wanted[i] - UINT64_C(1)) << 31;
    }
    struct dedup job = {
        .count = count,
        .source = source,
        .keys = calloc(count, sizeof *job.keys),
        .rows = calloc(count, sizeof *job.rows),
        .distinct = calloc(count, sizeof *job.distinct),
        .table = calloc(dedup_table_size(count), sizeof *job.table),
        .seed = count,
    };
    assert_int_equal(dedup_keys(&job), row_count);
    assert_memory_equal(job.keys, source, count * sizeof *source);
    assert_memory_equal(job.rows, wanted, count * sizeof *wanted);
    for (uint32_t i = 0; i < count; i++)
        assert_int_equal(job.distinct[wanted[i]], source[i]);
    void *blocks[] = {source, wanted, job.keys, job.rows, job.distinct, job.table};
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        free(blocks[i]);
}

static void short_lists_are_numbered_by_first_use(void **state) {
    (void)state;
    for (uint32_t count = 1; count < 70; count++)
        expect_numbered_by_first_use((count + 1) / 2, count);
}

static void rows_keep_their_numbers_when_16_bits_run_out(void **state) {
    (void)state;
    for (uint32_t rows = UINT16_MAX - 1; rows <= UINT16_MAX + 2; rows++) {
        expect_numbered_by_first_use(rows, 2 * rows - 1);
        expect_numbered_by_first_use(rows, 2 * rows + 1000);
    }
    expect_numbered_by_first_use(150000, 400000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(short_lists_are_numbered_by_first_use),
        cmocka_unit_test(rows_keep_their_numbers_when_16_bits_run_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
