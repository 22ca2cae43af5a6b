/* The CPU kernels touch nothing beyond an array, even where their vectors reach past its end. */
#include "tests/c/backend_trial.h"

#include "protocol/base/util.h"

#include <sys/mman.h>
#include <unistd.h>

static struct trial trial;

/* The outputs, and then the gradients, end where a page begins that may not be touched. */
static void run_at_the_edge(struct backend_rig *rig, char *edge, uint32_t dim) {
    trial = (struct trial){
        .table_count = 1,
        .feature_count = 1,
        .specs = {{dim, .optimizer = EMBC_ADAGRAD}},
        .rules = {{{.lr = 0.1, .eps = 1e-8, .grad_scale = 1}, 1}},
        .features =
            {{.pooling = EMBC_SUM, .weighted = dim % 2, .bags = 4, .longest = 9, .keys = 5}},
    };
    trial_start(&trial, rig);
    size_t bytes = trial_float_count(&trial, 0) * sizeof(float);
    struct buffer buffer = {BUFFER_HOST, bytes, .host = edge - bytes};
    const struct span span = {&buffer, 0};
    const struct backend_ops *ops = rig->backend->ops;
    ops->lookup(rig->backend, &trial.batch, trial.places, trial.outputs, NULL);
    ops->lookup(rig->backend, &trial.batch, trial.places, &span, NULL);
    assert_memory_equal(buffer.host, trial_floats(&trial, trial.outputs[0]), bytes);
    trial.gradients[0] = span;
    trial_step(&trial);
    trial_end(&trial);
}

static void arrays_may_end_at_the_end_of_a_mapping(void **state) {
    (void)state;
    static const char *const names[] = {"avx512", "avx2", "portable"};
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *memory = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_int_equal(mprotect(memory + page, page, PROT_NONE), 0);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct backend_rig rig;
        if (!rig_open(&rig, names[i], 1))
            continue;
        for (uint32_t dim = 1; dim <= 40; dim++)
            run_at_the_edge(&rig, memory + page, dim);
        rig_close(&rig);
    }
    munmap(memory, 2 * page);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(arrays_may_end_at_the_end_of_a_mapping)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
