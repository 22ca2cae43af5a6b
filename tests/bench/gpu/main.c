/* Prints a line for each figure, with tabs between its name, median, unit, target and samples.
 * With the emulator the median is "not measured", and there are no samples. */
#include "tests/bench/gpu/gpu.h"

#include "kernels/rounding.h"

enum { KEYS = 104857, SMALL_ROWS = 1677721, LARGE_ROWS = 26843545, EXIT_NO_GPU = 77 };

static const char usage[] =
    "usage: gpu EMBCACHED all|turns SHRINK STEPS\n"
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

int main(int argc, char **argv) {
    bool all = argc == 5 && strcmp(argv[2], "all") == 0;
    bool known = all || (argc == 5 && strcmp(argv[2], "turns") == 0);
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

    struct workload cached = {"all on the GPU", SMALL_ROWS / shrink, KEYS / shrink, 1.05};
    struct workload tiered = {"80% on the GPU", LARGE_ROWS / shrink, KEYS / shrink, 1.05};
    if (all) {
        double copy_rate = time_copies(&bench);
        time_cached_steps(&bench, &cached, time_kernels(&bench, &cached, copy_rate) / copy_rate);
        time_tiered_steps(&bench, &tiered);
    }
    time_turns(&bench, &cached);
    bench.backend->ops->destroy(bench.backend);
    pool_destroy(bench.pool);
    return 0;
}
