/* Trains a click-through model through embcached, on the first four fifths of a click log, and
 * scores it on the rest. Against an installed library:
 *
 *     cc -O2 main.c machine.c clicks.c $(pkg-config --cflags --libs embcache) -lm -o demo
 *     ./demo [CRITEO_FILE]
 *
 * It finds the daemon by EMBCACHE_SOCKET or at the default socket, and drops its model at the end.
 */
#include "machine.h"

#include <err.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { PROGRESS_LINES = 10 };

struct score {
    float logit;
    bool clicked;
};

static struct machine machine;
static embc_error error;
static volatile sig_atomic_t interrupted;

static void on_interrupt(int signal_number) {
    interrupted = signal_number;
}

static void check(embc_status status) {
    if (status == EMBC_OK && !interrupted)
        return;
    if (machine.client != NULL)
        (void)embc_drop_model(machine.client, NULL);
    errx(EXIT_FAILURE, "%s", interrupted ? "interrupted" : error.message);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static double log_loss(struct score score) {
    double margin = score.clicked ? score.logit : -score.logit;
    return fmax(-margin, 0) + log1p(exp(-fabs(margin)));
}

static int by_logit(const void *a, const void *b) {
    float first = ((const struct score *)a)->logit;
    float second = ((const struct score *)b)->logit;
    return (first > second) - (first < second);
}

/* The chance that a click scores above a row without one. NaN unless there are both. */
static double auc(struct score *scores, size_t count) {
    qsort(scores, count, sizeof *scores, by_logit);
    double others_below = 0;
    double wins = 0;
    for (size_t start = 0, end = 0; start < count; start = end) {
        double tied[2] = {0, 0};
        do
            tied[scores[end++].clicked]++;
        while (end < count && scores[end].logit == scores[start].logit);
        wins += tied[true] * (others_below + tied[false] / 2);
        others_below += tied[false];
    }
    return wins / (others_below * ((double)count - others_below));
}

static void load(struct examples *examples, struct click_log *log, size_t rows_left) {
    examples->count = rows_left < BATCH_SIZE ? rows_left : BATCH_SIZE;
    for (size_t i = 0; i < examples->count; i++)
        examples->clicked[i] = click_log_next(log, examples->keys[i]);
    if (examples->count > 0)
        check(machine_prefetch(&machine, examples, &error));
}

/* Goes over the next `rows`, loading one batch ahead. Trains unless there are `scores` to fill.
 * Returns the mean log loss. */
static double pass(struct click_log *log, size_t rows, struct score *scores) {
    static struct examples batches[2];
    double loss = 0;
    load(&batches[0], log, rows);
    for (size_t step = 0, done = 0; done < rows; step++) {
        const struct examples *examples = &batches[step % 2];
        size_t end = done + examples->count;
        load(&batches[(step + 1) % 2], log, rows - end);
        float logits[BATCH_SIZE];
        check(machine_run(&machine, examples, scores == NULL, logits, &error));
        for (size_t i = 0; i < examples->count; i++) {
            struct score score = {logits[i], examples->clicked[i]};
            loss += log_loss(score);
            if (scores != NULL)
                scores[done + i] = score;
        }
        if (scores == NULL && end * PROGRESS_LINES / rows > done * PROGRESS_LINES / rows)
            printf("  %3zu%%  step %-6zu log loss so far %.4f\n", end * 100 / rows, step + 1,
                   loss / (double)end);
        done = end;
    }
    return loss / (double)rows;
}

static uint64_t counter(const char *name) {
    embc_stat *stats;
    size_t count;
    check(embc_stats(machine.client, &stats, &count, &error));
    uint64_t value = 0;
    for (size_t i = 0; i < count; i++)
        if (strcmp(stats[i].name, name) == 0)
            value = stats[i].count;
    free(stats);
    return value;
}

static void print_result(const char *what, double value) {
    if (isnan(value))
        printf("%-24s none: the held-out rows all have the same label\n", what);
    else
        printf("%-24s %.4f\n", what, value);
}

static void train_and_report(struct click_log *log) {
    size_t held_out = log->rows / 5;
    size_t training = log->rows - held_out;
    struct score *scores = calloc(held_out, sizeof *scores);
    if (scores == NULL)
        err(EXIT_FAILURE, "no memory for %zu scores", held_out);
    printf("Training a factorisation machine on %zu rows of %s, holding out %zu\n", training,
           log->path != NULL ? log->path : "a generated click log", held_out);
    double start = now();
    pass(log, training, NULL);
    double seconds = now() - start;
    double loss = pass(log, held_out, scores);
    printf("\n");
    print_result("held-out AUC", auc(scores, held_out));
    print_result("held-out log loss", loss);
    free(scores);

    uint64_t steps;
    check(embc_step_count(machine.client, &steps, &error));
    double hits = (double)counter("hits");
    printf("%-24s %.0f\n", "steps a second", (double)steps / seconds);
    double rows_asked = hits + (double)counter("misses");
    printf("%-24s %.1f%% (%.1f%% with the rows that were prefetched)\n", "hit rate",
           100 * fmax(hits - (double)counter("prefetched_rows"), 0) / rows_asked,
           100 * hits / rows_asked);
    printf("%-24s %" PRIu64 "\n", "rows written to disk", counter("rows_written"));
    printf("%-24s %" PRIu64 "\n", "rows read from disk", counter("rows_read"));
    printf("%-24s %s\n", "back end", embc_daemon(machine.client)->device);
    uint64_t rows;
    uint64_t checksum;
    check(machine_checksum(&machine, &rows, &checksum, &error));
    printf("%-24s %016" PRIx64 " (%" PRIu64 " rows)\n", "checksum", checksum, rows);
}

int main(int argc, char **argv) {
    if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
        (void)fprintf(stderr, "usage: %s [CRITEO_FILE]\n", argv[0]);
        return 2;
    }
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    struct click_log log = click_log_open(argv[1]);
    if (log.rows < 5)
        errx(EXIT_FAILURE, "%s has %zu rows, and 5 are needed to hold one out", log.path, log.rows);

    char model[64];
    (void)snprintf(model, sizeof model, "demo-%lld-%d", (long long)time(NULL), (int)getpid());
    (void)signal(SIGINT, on_interrupt);
    check(embc_connect(NULL, model, NULL, &machine.client, &error));
    check(machine_declare(&machine, &error));
    train_and_report(&log);
    check(embc_drop_model(machine.client, &error));
    embc_close(machine.client);
    click_log_close(&log);
    return 0;
}
