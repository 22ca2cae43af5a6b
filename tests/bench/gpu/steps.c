/* Steps through the C library and a daemon, with outputs and gradients in device buffers of their
 * own. The clock never stops, and each step prefetches one batch, so it includes one plan.
 *
 * A first pass over the steps makes their rows exist, and later passes are timed. Each gradient is
 * one fixed row. In a last step the outputs are the gradients, so a wrong one shows in the rows. */
#include "tests/bench/gpu/gpu.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define LR 1e-6

enum { WITNESSES = 16, DEPTH = 2 };

struct training_job {
    const struct bench *bench;
    const struct workload *workload;
    size_t step_keys;
    uint64_t *keys;        /* [steps, TABLES, workload->keys] */
    uint64_t *shared_keys; /* the same, in the daemon's memory */
    uint64_t row_bytes;    /* of all the rows that the steps touch */
    uint32_t steps_made;
    struct daemon daemon;
    embc_table *tables[TABLES];
    float *outputs;
    float *gradients;
    float gradient[DIM];
    float first_weights[WITNESSES][DIM];
};

static void draw_step(void *context, uint32_t step, uint32_t thread) {
    (void)thread;
    const struct training_job *job = context;
    draw_keys(job->workload, step, job->keys + step * job->step_keys);
}

static void draw_steps(struct training_job *job) {
    const struct workload *w = job->workload;
    job->step_keys = (size_t)TABLES * w->keys;
    job->keys = allocated(calloc(job->bench->steps, job->step_keys * sizeof *job->keys));
    struct pool *pool;
    MUST(pool_create(0, &pool, &error));
    pool_run(pool, job->bench->steps, draw_step, job);
    pool_destroy(pool);
    bool *seen = allocated(calloc(TABLES, w->rows));
    uint64_t touched = 0;
    for (size_t i = 0; i < job->bench->steps * job->step_keys; i++) {
        bool *row = &seen[i / w->keys % TABLES * w->rows + job->keys[i]];
        touched += !*row;
        *row = true;
    }
    free(seen);
    job->row_bytes = touched * ROW_BYTES;
}

static void describe_step(const struct training_job *job, uint32_t step, float *outputs,
                          embc_feature features[TABLES]) {
    size_t count = job->workload->keys;
    const uint64_t *keys = job->shared_keys + step % job->bench->steps * job->step_keys;
    for (size_t t = 0; t < TABLES; t++)
        features[t] = (embc_feature){job->tables[t], keys + t * count, count,
                                     .output = outputs + t * count * DIM, .pooling = EMBC_NONE};
}

static void prefetch(const struct training_job *job, uint32_t step) {
    embc_feature features[TABLES];
    describe_step(job, step, job->outputs, features);
    MUST(embc_prefetch(job->daemon.client, features, TABLES, &error));
}

/* A lookup of one key over and over fills the buffer, so this needs no kernel of its own. */
static void fill_gradients(struct training_job *job) {
    uint64_t *keys = allocated(calloc(job->step_keys, sizeof *keys));
    embc_feature feature = {job->tables[1], keys, job->step_keys, .output = job->gradients,
                            .pooling = EMBC_NONE};
    embc_batch *batch;
    MUST(embc_lookup(job->daemon.client, &feature, 1, false, &batch, &error));
    MUST(embc_read(job->tables[1], keys, 1, &(embc_row_buffers){.weight = job->gradient}, &error));
    embc_batch_free(batch);
    free(keys);
}

static uint64_t with_slack(uint64_t bytes) {
    return bytes + bytes / 16 + MIB;
}

static void start_job(struct training_job *job, uint32_t threads) {
    struct daemon_settings settings = {with_slack(job->row_bytes), 0, threads};
    if (job->workload->tiered)
        settings = (struct daemon_settings){max_u64(job->row_bytes / 5 * 4, MIB),
                                            with_slack(job->row_bytes / 4), threads};
    job->daemon = daemon_start(job->bench->program, settings);
    job->steps_made = 0;
    embc_client *client = job->daemon.client;
    embc_table_spec spec = embc_default_spec(DIM, EMBC_ADAM);
    for (int t = 0; t < TABLES; t++)
        MUST(embc_declare_table(client, (char[]){(char)('0' + t), 0}, &spec, &job->tables[t],
                                &error));
    size_t bytes = job->bench->steps * job->step_keys * sizeof *job->keys;
    MUST(embc_alloc(client, bytes, (void **)&job->shared_keys, &error));
    memcpy(job->shared_keys, job->keys, bytes);
    bytes = job->step_keys * DIM * sizeof(float);
    MUST(embc_alloc_device(client, bytes, (void **)&job->outputs, &error));
    MUST(embc_alloc_device(client, bytes, (void **)&job->gradients, &error));
    MUST(embc_read(job->tables[0], job->keys, min_u64(WITNESSES, job->workload->keys),
                   &(embc_row_buffers){.weight = job->first_weights[0]}, &error));
    fill_gradients(job);
    for (uint32_t step = 0; step < DEPTH; step++)
        prefetch(job, step);
}

/* With `taking_turns`, a kernel of the trainer's runs before the lookup and before the step. */
static void make_step(struct training_job *job, const float *gradients, bool taking_turns) {
    embc_client *client = job->daemon.client;
    embc_feature features[TABLES];
    describe_step(job, job->steps_made, job->outputs, features);
    const float *of_features[TABLES];
    for (size_t t = 0; t < TABLES; t++)
        of_features[t] = gradients + t * job->workload->keys * DIM;
    embc_backward backward = {.gradients = of_features};
    if (taking_turns)
        run_smallest_kernel(job->bench);
    MUST(embc_lookup(client, features, TABLES, true, &backward.batch, &error));
    if (taking_turns)
        run_smallest_kernel(job->bench);
    embc_update update = {NULL, embc_default_hyperparameters(EMBC_ADAM, LR)};
    embc_pending *pending;
    MUST(embc_step_begin(client, &backward, 1, &update, 1, &pending, &error));
    prefetch(job, job->steps_made++ + DEPTH);
    MUST(embc_step_wait(pending, NULL, &error));
    embc_batch_free(backward.batch);
}

/* Gives the mean milliseconds of a step in each round. */
static void run_pass(struct training_job *job, bool taking_turns, double milliseconds[ROUNDS]) {
    uint32_t each = job->bench->steps / ROUNDS;
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t start = monotonic_ns();
        for (uint32_t step = 0; step < each; step++)
            make_step(job, job->gradients, taking_turns);
        milliseconds[round] = 1e3 * seconds_since(start) / each;
    }
}

/* Follows the row of one of the first keys through every step, by Adam in doubles. */
static void check_witness(const struct training_job *job, uint32_t index) {
    uint64_t key = job->keys[index];
    double w[DIM], m[DIM] = {0}, v[DIM] = {0}, magnitude[DIM] = {0};
    for (int i = 0; i < DIM; i++)
        w[i] = job->first_weights[index][i];
    for (uint32_t t = 1; t <= job->steps_made; t++) {
        const uint64_t *keys = job->keys + (t - 1) % job->bench->steps * job->step_keys;
        uint32_t uses = 0;
        for (uint32_t i = 0; i < job->workload->keys; i++)
            uses += keys[i] == key;
        for (int i = 0; uses && i < DIM; i++) {
            double g = uses * (t < job->steps_made ? job->gradient[i] : w[i]);
            magnitude[i] = 0.9 * fabs(m[i]) + 0.1 * uses * 0.01; /* as no weight is much larger */
            m[i] = 0.9 * m[i] + 0.1 * g;
            v[i] = 0.999 * v[i] + 0.001 * g * g;
            w[i] -= LR * m[i] / (1 - pow(0.9, t)) / (sqrt(v[i] / (1 - pow(0.999, t))) + 1e-8);
        }
    }
    float weight[DIM], moment[DIM];
    MUST(embc_read(job->tables[0], &key, 1, &(embc_row_buffers){weight, .states = {moment}},
                   &error));
    for (int i = 0; i < DIM; i++) {
        if (fabs(weight[i] - w[i]) <= LR / 2 && fabs(moment[i] - m[i]) <= 1e-3 * magnitude[i])
            continue;
        fprintf(stderr, "key %" PRIu64 " has weight %g and moment %g, not %g and %g\n", key,
                weight[i], moment[i], w[i], m[i]);
        abort();
    }
}

/* It comes before the job's figures are reported. */
static void end_job(struct training_job *job) {
    make_step(job, job->outputs, false);
    for (uint32_t i = 0; i < min_u64(WITNESSES, job->workload->keys); i++)
        check_witness(job, i);
    embc_free(job->daemon.client, job->outputs);
    embc_free(job->daemon.client, job->gradients);
    embc_free(job->daemon.client, job->shared_keys);
    daemon_end(&job->daemon);
}

/* Times a second pass, and gives what each of the daemon's stats rose by in one step of it. */
static void time_job(struct training_job *job, uint32_t threads, double milliseconds[ROUNDS],
                     const char *const *stats, size_t stat_count, double *rises) {
    start_job(job, threads);
    run_pass(job, false, milliseconds);
    for (size_t i = 0; i < stat_count; i++)
        rises[i] = daemon_stat(&job->daemon, stats[i]);
    run_pass(job, false, milliseconds);
    for (size_t i = 0; i < stat_count; i++)
        rises[i] = (daemon_stat(&job->daemon, stats[i]) - rises[i]) / job->bench->steps;
    end_job(job);
}

void time_steps(const struct bench *bench, const struct workload *workload) {
    static const char *const stats[] = {"hits", "misses", "host_hits", "rows_read"};
    struct training_job job = {bench, .workload = workload};
    draw_steps(&job);
    double times[ROUNDS], rises[COUNT_OF(stats)];
    time_job(&job, 0, times, stats, COUNT_OF(stats), rises);
    free(job.keys);
    const char *name = workload->name;
    report(name, "a step from C, planning included", times, ROUNDS, "ms", workload->target);
    report(name, "distinct rows a step", &(double){rises[0] + rises[1]}, 1, "", "");
    report(name, "rows from the RAM tier a step", &rises[2], 1, "", "");
    report(name, "rows from the disk a step", &rises[3], 1, "", "<= 0");
}

void time_stages(const struct bench *bench, const struct workload *workload) {
    static const char *const stats[] = {"plan_seconds", "find_seconds",   "room_seconds",
                                        "fill_seconds", "lookup_seconds", "update_seconds"};
    struct training_job job = {bench, .workload = workload};
    draw_steps(&job);
    for (uint32_t threads = 16; threads; threads /= 4) {
        double times[ROUNDS], rises[COUNT_OF(stats)];
        time_job(&job, threads, times, stats, COUNT_OF(stats), rises);
        char name[64], measure[64];
        snprintf(name, sizeof name, "%s, server.threads = %u", workload->name, threads);
        report(name, "a step", times, ROUNDS, "ms", "");
        for (size_t i = 0; i < COUNT_OF(stats); i++) {
            snprintf(measure, sizeof measure, "the stage \"%.*s\"", (int)strcspn(stats[i], "_"),
                     stats[i]);
            report(name, measure, &(double){1e3 * rises[i]}, 1, "ms", "");
        }
    }
    free(job.keys);
}

void time_turns(const struct bench *bench, const struct workload *workload) {
    struct training_job job = {bench, .workload = workload};
    draw_steps(&job);
    start_job(&job, 0);
    MUST(bench->backend->ops->resize(bench->backend, MIB, &error));
    double alone[ROUNDS], costs[ROUNDS];
    run_pass(&job, false, alone);
    run_pass(&job, false, alone);
    run_pass(&job, true, costs);
    end_job(&job);
    free(job.keys);
    run_smallest_kernel(bench);
    uint64_t start = monotonic_ns();
    for (uint32_t i = 0; i < 2 * bench->steps; i++)
        run_smallest_kernel(bench);
    double own = 1e3 * seconds_since(start) / bench->steps;
    for (int round = 0; round < ROUNDS; round++)
        costs[round] -= alone[round] + own;
    int mps;
    must_cuda(cudaDeviceGetAttribute(&mps, cudaDevAttrMpsEnabled, 0));
    report(mps ? "with MPS" : "without MPS", "what taking turns with the trainer adds to a step",
           costs, ROUNDS, "ms", "");
}
