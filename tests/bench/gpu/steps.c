/* Steps through the C library and a daemon, with device buffers. Each output serves as its own
 * gradient, so the trainer has nothing to compute, and a wrong output shows in the rows.
 *
 * A first pass over the steps makes their rows exist, and later passes are timed. */
#include "tests/bench/gpu/gpu.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define LR 1e-6

enum { ROW_BYTES = 3 * DIM * sizeof(float), WITNESSES = 16 };

enum pace {
    PLANNED_AHEAD, /* the clock runs from a lookup to the end of its update */
    TAKING_TURNS,  /* likewise, with a kernel of the trainer's before each of the two */
    FLAT_OUT,      /* the clock never stops, and the next plan is made beside the update */
};

struct training_job {
    const struct bench *bench;
    const struct workload *workload;
    size_t step_keys;
    uint64_t *keys; /* [steps, TABLES, workload->keys] */
    uint32_t passes;
    struct daemon daemon;
    embc_table *tables[TABLES];
    float *values;
    float first_weights[WITNESSES][DIM];
};

static void draw_step(void *context, uint32_t step, uint32_t thread) {
    (void)thread;
    const struct training_job *job = context;
    draw_keys(job->workload, step, job->keys + step * job->step_keys);
}

/* Gives the bytes of all the rows that the steps touch. */
static uint64_t draw_steps(struct training_job *job) {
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
    return touched * ROW_BYTES;
}

static void start_job(struct training_job *job, uint64_t cache_bytes, uint64_t host_bytes) {
    job->daemon = daemon_start(job->bench->program, max_u64(cache_bytes, MIB),
                               host_bytes ? max_u64(host_bytes, MIB) : 0);
    embc_client *client = job->daemon.client;
    embc_table_spec spec = embc_default_spec(DIM, EMBC_ADAM);
    for (int t = 0; t < TABLES; t++)
        MUST(embc_declare_table(client, (char[]){(char)('0' + t), 0}, &spec, &job->tables[t],
                                &error));
    void *shared;
    size_t bytes = job->bench->steps * job->step_keys * sizeof *job->keys;
    MUST(embc_alloc(client, bytes, &shared, &error));
    memcpy(shared, job->keys, bytes);
    free(job->keys);
    job->keys = shared;
    MUST(embc_alloc_device(client, job->step_keys * DIM * sizeof(float), (void **)&job->values,
                           &error));
    MUST(embc_read(job->tables[0], job->keys, min_u64(WITNESSES, job->workload->keys),
                   &(embc_row_buffers){.weight = job->first_weights[0]}, &error));
}

/* Follows the row of one of the first keys through every step, by Adam in doubles. */
static void check_witness(const struct training_job *job, uint32_t index) {
    uint64_t key = job->keys[index];
    double w[DIM], m[DIM] = {0}, v[DIM] = {0};
    for (int i = 0; i < DIM; i++)
        w[i] = job->first_weights[index][i];
    for (uint32_t t = 1; t <= job->passes * job->bench->steps; t++) {
        const uint64_t *keys = job->keys + (t - 1) % job->bench->steps * job->step_keys;
        uint32_t uses = 0;
        for (uint32_t i = 0; i < job->workload->keys; i++)
            uses += keys[i] == key;
        for (int i = 0; uses && i < DIM; i++) {
            double g = uses * w[i];
            m[i] = 0.9 * m[i] + 0.1 * g;
            v[i] = 0.999 * v[i] + 0.001 * g * g;
            w[i] -= LR * m[i] / (1 - pow(0.9, t)) / (sqrt(v[i] / (1 - pow(0.999, t))) + 1e-8);
        }
    }
    float weight[DIM], moment[DIM];
    MUST(embc_read(job->tables[0], &key, 1, &(embc_row_buffers){weight, .states = {moment}},
                   &error));
    for (int i = 0; i < DIM; i++) {
        /* A weight that comes near 0 swings about it, and rounding decides how. */
        if (fabsf(job->first_weights[index][i]) < 0.005 ||
            (fabs(weight[i] - w[i]) <= LR / 2 && fabs(moment[i] / m[i] - 1) <= 1e-3))
            continue;
        fprintf(stderr, "key %" PRIu64 " has weight %g and moment %g, not %g and %g\n", key,
                weight[i], moment[i], w[i], m[i]);
        abort();
    }
}

/* It comes before the job's figures are reported. */
static void end_job(struct training_job *job) {
    for (uint32_t i = 0; i < min_u64(WITNESSES, job->workload->keys); i++)
        check_witness(job, i);
    embc_free(job->daemon.client, job->values);
    embc_free(job->daemon.client, job->keys);
    daemon_end(&job->daemon);
}

static void describe_step(const struct training_job *job, uint32_t step,
                          embc_feature features[TABLES]) {
    size_t keys = job->workload->keys;
    for (size_t t = 0; t < TABLES; t++)
        features[t] =
            (embc_feature){job->tables[t], job->keys + step * job->step_keys + t * keys, keys,
                           .output = job->values + t * keys * DIM, .pooling = EMBC_NONE};
}

static void prefetch(const struct training_job *job, uint32_t step) {
    embc_feature features[TABLES];
    if (step == job->bench->steps)
        return;
    describe_step(job, step, features);
    MUST(embc_prefetch(job->daemon.client, features, TABLES, &error));
}

/* The smallest kernel there is, from this process. */
static void take_a_turn(const struct bench *bench) {
    struct row_layout layout = row_layout_of("t", &(embc_table_spec){.dim = 4});
    bench->backend->ops->initialize(bench->backend,
                                    &(struct init_list){&layout, &(struct row_init){0, 0}, 1}, 1);
    finish(bench);
}

static double time_step(const struct training_job *job, uint32_t step, enum pace pace) {
    embc_client *client = job->daemon.client;
    embc_feature features[TABLES];
    describe_step(job, step, features);
    if (pace != FLAT_OUT) {
        prefetch(job, step + 1);
        MUST(embc_step_count(client, &(uint64_t){0}, &error));
    }
    uint64_t start = monotonic_ns();
    embc_batch *batch;
    embc_pending *pending;
    if (pace == TAKING_TURNS)
        take_a_turn(job->bench);
    MUST(embc_lookup(client, features, TABLES, true, &batch, &error));
    if (pace == TAKING_TURNS)
        take_a_turn(job->bench);
    embc_backward backward = {batch, (const float *const *)embc_batch_outputs(batch)};
    embc_update update = {NULL, embc_default_hyperparameters(EMBC_ADAM, LR)};
    MUST(embc_step_begin(client, &backward, 1, &update, 1, &pending, &error));
    if (pace == FLAT_OUT)
        prefetch(job, step + 1);
    MUST(embc_step_wait(pending, NULL, &error));
    embc_batch_free(batch);
    return seconds_since(start);
}

/* Gives the mean milliseconds of a step in each round. */
static void run_pass(struct training_job *job, enum pace pace, double milliseconds[ROUNDS]) {
    uint32_t each = job->bench->steps / ROUNDS;
    memset(milliseconds, 0, ROUNDS * sizeof *milliseconds);
    prefetch(job, 0);
    for (uint32_t step = 0; step < job->bench->steps; step++)
        milliseconds[step / each] += 1e3 * time_step(job, step, pace) / each;
    job->passes++;
}

/* Gives a step's milliseconds with plans prefetched. */
static void time_job(struct training_job *job, const char *target, double planned[ROUNDS]) {
    const char *name = job->workload->name;
    double flat_out[ROUNDS];
    run_pass(job, FLAT_OUT, flat_out);
    uint64_t rows = daemon_stat(&job->daemon, "hits") + daemon_stat(&job->daemon, "misses");
    run_pass(job, PLANNED_AHEAD, planned);
    run_pass(job, FLAT_OUT, flat_out);
    uint64_t rows_read = daemon_stat(&job->daemon, "rows_read");
    end_job(job);
    for (int round = 0; round < ROUNDS; round++)
        flat_out[round] = 1e3 / flat_out[round];
    report(name, "lookup and update, with plans prefetched", planned, ROUNDS, "ms", target);
    report(name, "steps a second, planning included", flat_out, ROUNDS, "", "");
    report(name, "distinct rows a step", &(double){(double)rows / job->bench->steps}, 1, "", "");
    report(name, "rows read from disk", &(double){(double)rows_read}, 1, "", "<= 0");
}

static uint64_t with_slack(uint64_t bytes) {
    return bytes + bytes / 16 + MIB;
}

void time_cached_steps(const struct bench *bench, const struct workload *workload,
                       double floor_seconds) {
    struct training_job job = {bench, .workload = workload};
    start_job(&job, with_slack(draw_steps(&job)), 0);
    double times[ROUNDS];
    time_job(&job, "<= 2", times);
    for (int round = 0; round < ROUNDS; round++)
        times[round] /= 1e3 * floor_seconds;
    report(workload->name, "that time ÷ a copy of the bytes moved", times, ROUNDS, "×", "<= 1.5");
}

void time_tiered_steps(const struct bench *bench, const struct workload *workload) {
    struct training_job job = {bench, .workload = workload};
    uint64_t bytes = draw_steps(&job);
    start_job(&job, bytes / 5 * 4, with_slack(bytes / 4));
    time_job(&job, "<= 7.5", (double[ROUNDS]){0});
}

void time_turns(const struct bench *bench, const struct workload *workload) {
    struct training_job job = {bench, .workload = workload};
    start_job(&job, with_slack(draw_steps(&job)), 0);
    MUST(bench->backend->ops->resize(bench->backend, MIB, &error));
    double alone[ROUNDS], costs[ROUNDS];
    run_pass(&job, FLAT_OUT, alone);
    run_pass(&job, PLANNED_AHEAD, alone);
    run_pass(&job, TAKING_TURNS, costs);
    end_job(&job);
    take_a_turn(bench);
    uint64_t start = monotonic_ns();
    for (uint32_t i = 0; i < 2 * bench->steps; i++)
        take_a_turn(bench);
    double own = 1e3 * seconds_since(start) / bench->steps;
    for (int round = 0; round < ROUNDS; round++)
        costs[round] -= alone[round] + own;
    int mps;
    must_cuda(cudaDeviceGetAttribute(&mps, cudaDevAttrMpsEnabled, 0));
    report(mps ? "with MPS" : "without MPS", "what taking turns with the trainer adds to a step",
           costs, ROUNDS, "ms", "");
}
