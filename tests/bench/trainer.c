/* A trainer on the public library that does nothing between its lookup and its step. Gradients are
 * in memory from embc_alloc(), and keys are too after trainer_share(). */
#include "client/embcache.h"
#include "tests/bench/native.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct trainer {
    embc_client *client;
    embc_update update;
    size_t tables;
    size_t floats; /* in one table's output */
    embc_feature *features;
    const float **gradients;
    float *gradient_block;
    int64_t *offsets; /* [tables, batch + 1] */
    size_t step_keys;
    void *shared_keys;
};

/* The model has the tables "0", "1" and so on. bags: [tables], each one's length, or 0 for no
 * pooling. gradients: [tables, batch, dim], or NULL for zeros. */
EXPORTED struct trainer *trainer_open(const char *socket_path, const char *model, size_t tables,
                                      size_t batch, const int64_t *bags, const float *gradients,
                                      double lr, double eps) {
    struct trainer *t = allocated(calloc(1, sizeof *t));
    MUST(embc_connect(socket_path, model, NULL, &t->client, &error));
    t->tables = tables;
    t->features = allocated(calloc(tables, sizeof *t->features));
    t->gradients = allocated(calloc(tables, sizeof *t->gradients));
    t->offsets = allocated(calloc(tables * (batch + 1), sizeof *t->offsets));
    for (size_t i = 0; i < tables; i++) {
        char name[24];
        snprintf(name, sizeof name, "%zu", i);
        embc_table *table;
        MUST(embc_open_table(t->client, name, &table, &error));
        int64_t *offsets = t->offsets + i * (batch + 1);
        for (size_t bag = 0; bag <= batch; bag++)
            offsets[bag] = (int64_t)bag * bags[i];
        t->features[i] = bags[i] ? (embc_feature){table, .key_count = batch * bags[i],
                                                  .offsets = offsets, .bag_count = batch}
                                 : (embc_feature){table, .key_count = batch, .pooling = EMBC_NONE};
        t->step_keys += t->features[i].key_count;
    }
    const embc_table_spec *spec = embc_table_get_spec(t->features[0].table);
    t->update.hyperparameters = embc_default_hyperparameters(spec->optimizer, lr);
    t->update.hyperparameters.eps = eps;
    t->floats = batch * spec->dim;
    size_t bytes = tables * t->floats * sizeof(float);
    MUST(embc_alloc(t->client, bytes, (void **)&t->gradient_block, &error));
    if (gradients)
        memcpy(t->gradient_block, gradients, bytes);
    for (size_t i = 0; i < tables; i++)
        t->gradients[i] = t->gradient_block + i * t->floats;
    return t;
}

EXPORTED void trainer_close(struct trainer *t) {
    embc_free(t->client, t->gradient_block);
    if (t->shared_keys)
        embc_free(t->client, t->shared_keys);
    embc_close(t->client);
    free(t->features);
    free(t->gradients);
    free(t->offsets);
    free(t);
}

/* Memory for keys that the daemon reads in place. Call it once at most. */
EXPORTED void *trainer_share(struct trainer *t, size_t bytes) {
    MUST(embc_alloc(t->client, bytes, &t->shared_keys, &error));
    return t->shared_keys;
}

static void set_keys(struct trainer *t, const uint64_t *keys) {
    for (size_t i = 0; i < t->tables; keys += t->features[i++].key_count)
        t->features[i].keys = keys;
}

/* keys: for each step, each table's. `outputs`, unless NULL, gets the last lookup's. */
EXPORTED void trainer_run(struct trainer *t, const uint64_t *keys, size_t steps, size_t depth,
                          float *outputs) {
    for (size_t step = 0, announced = 1; step < steps; step++) {
        for (; depth && announced <= step + depth && announced < steps; announced++) {
            set_keys(t, keys + announced * t->step_keys);
            MUST(embc_prefetch(t->client, t->features, t->tables, &error));
        }
        set_keys(t, keys + step * t->step_keys);
        embc_batch *batch;
        MUST(embc_lookup(t->client, t->features, t->tables, true, &batch, &error));
        for (size_t i = 0; outputs && i < t->tables; i++)
            memcpy(outputs + i * t->floats, embc_batch_outputs(batch)[i],
                   t->floats * sizeof(float));
        MUST(embc_step(t->client, &(embc_backward){batch, t->gradients}, 1, &t->update, 1, &error));
        embc_batch_free(batch);
    }
}

/* Looks up each key by itself, in the first table. */
EXPORTED void time_single_lookups(struct trainer *t, const uint64_t *keys, size_t count,
                                  double *seconds) {
    for (size_t i = 0; i < count; i++) {
        embc_feature one = {t->features[0].table, &keys[i], 1, .pooling = EMBC_NONE};
        embc_batch *batch;
        uint64_t start = monotonic_ns();
        MUST(embc_lookup(t->client, &one, 1, false, &batch, &error));
        embc_batch_free(batch);
        seconds[i] = seconds_since(start);
    }
}

/* Sends a small message to another process over a Unix socket, and blocks for its echo. */
EXPORTED void time_bare_round_trips(size_t count, double *seconds) {
    int ends[2];
    char message[64] = "";
    pid_t child = socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 ? fork() : -1;
    if (child < 0)
        abort();
    close(ends[child == 0 ? 0 : 1]);
    if (child == 0) {
        while (read(ends[1], message, sizeof message) > 0 &&
               write(ends[1], message, sizeof message) > 0) {
        }
        _exit(0);
    }
    for (size_t i = 0; i < count; i++) {
        uint64_t start = monotonic_ns();
        if (write(ends[0], message, sizeof message) <= 0 ||
            read(ends[0], message, sizeof message) <= 0)
            abort();
        seconds[i] = seconds_since(start);
    }
    close(ends[0]);
    waitpid(child, NULL, 0);
}
