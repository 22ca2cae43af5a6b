/* Prints a line for each figure, with tabs between its name, median, unit, target and samples.
 * With the emulator the median is "not measured", and there are no samples. */
#include "tests/bench/gpu/gpu.h"

#include "kernels/rounding.h"

enum { KEYS = 104857, SMALL_ROWS = 1677721, LARGE_ROWS = 26843545, EXIT_NO_GPU = 77 };

static const char usage[] =
    "usage: gpu EMBCACHED PART SHRINK STEPS\n"
    "PART is cached, tiered, kernels, bus, cached-threads, tiered-threads or turns.\n"
    "The targets are for a SHRINK of 1 and 100 STEPS, which need 40 GB on the GPU.\n";

void draw_keys(const struct workload *workload, uint32_t step, uint64_t *keys) {
    double power = 1 - workload->exponent;
    double range = pow(workload->rows, power) - 1;
    for (uint64_t i = 0; i < (uint64_t)TABLES * workload->keys; i++) {
        double uniform = (double)(scramble(scramble(step + 1) + i) >> 11) * 0x1p-53;
        uint64_t rank = (uint64_t)pow(range * uniform + 1, 1 / power) - 1;
        keys[i] = rank * 2654435761 % workload->rows;
    }
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median(const double *samples, size_t count) {
    double sorted[ROUNDS];
    qsort(memcpy(sorted, samples, count * sizeof *samples), count, sizeof *samples, compare);
    return sorted[count / 2];
}

void report(const char *workload, const char *measure, const double *samples, size_t count,
            const char *unit, const char *target) {
#ifdef EMBC_EMULATOR
    (void)samples, (void)count;
    printf("%s: %s\tnot measured\t%s\t%s\t\n", workload, measure, unit, target);
#else
    printf("%s: %s\t%.4g\t%s\t%s\t", workload, measure, median(samples, count), unit, target);
    for (size_t i = 0; i < count; i++)
        printf("%.6g%c", samples[i], i + 1 < count ? ' ' : '\n');
#endif
    fflush(stdout);
}

void finish(const struct bench *bench) {
    bench->backend->ops->wait(bench->backend, bench->backend->ops->fence(bench->backend));
}

void run_smallest_kernel(const struct bench *bench) {
    struct row_layout layout = row_layout_of("t", &(struct table_spec){.dim = 4});
    bench->backend->ops->initialize(bench->backend,
                                    &(struct init_list){&layout, &(struct row_init){0, 0}, 1}, 1);
    finish(bench);
}

static void run_kernels(const struct bench *bench, const struct workload *workload) {
    time_kernels(bench, workload, time_copies(bench));
}

static void run_bus(const struct bench *bench, const struct workload *workload) {
    (void)workload;
    time_bus(bench);
}

static const struct bench_part {
    const char *name;
    void (*run)(const struct bench *, const struct workload *);
    bool tiered;
} parts[] = {
    {"cached", time_steps, false},          {"tiered", time_steps, true},
    {"kernels", run_kernels, false},        {"bus", run_bus, false},
    {"cached-threads", time_stages, false}, {"tiered-threads", time_stages, true},
    {"turns", time_turns, false},
};

int main(int argc, char **argv) {
    const struct bench_part *known = NULL;
    for (size_t i = 0; argc == 5 && i < COUNT_OF(parts); i++)
        if (strcmp(argv[2], parts[i].name) == 0)
            known = &parts[i];
    long shrink = known ? strtol(argv[3], NULL, 10) : 0;
    long steps = known ? strtol(argv[4], NULL, 10) : 0;
    if (shrink < 1 || shrink > 10000 || steps < 1 || steps > 1000) {
        fputs(usage, stderr);
        return 2;
    }
    struct bench bench = {argv[1], shrink, .steps = round_up(steps, ROUNDS)};
    MUST(pool_create(1, &bench.pool, &error));
    embc_error cause;
    if (cuda_backend_create(0, &(struct backend_options){.pool = bench.pool}, &bench.backend,
                            &cause) != EMBC_OK) {
        printf("%s\n", cause.message);
        return EXIT_NO_GPU;
    }
    fprintf(stderr, "on %s\n", bench.backend->name);

    const struct workload workloads[] = {
        {"all on the GPU", SMALL_ROWS / shrink, KEYS / shrink, 1.05, false, "<= 2"},
        {"80% on the GPU", LARGE_ROWS / shrink, KEYS / shrink, 1.05, true, "<= 7.5"},
    };
    known->run(&bench, &workloads[known->tiered]);
    bench.backend->ops->destroy(bench.backend);
    pool_destroy(bench.pool);
    return 0;
}
