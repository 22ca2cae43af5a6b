/* For the back end suite: a batch with random rows and gradients on any back end, and the plain
 * reference, in doubles, that its results are held to. A failure fails the running cmocka test. */
#ifndef EMBC_BACKEND_TRIAL_H
#define EMBC_BACKEND_TRIAL_H

#include "kernels/backend.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { TRIAL_TABLES = 24, TRIAL_FEATURES = 48 };

struct backend_rig {
    struct pool *pool;
    struct backend *backend;
};

/* `name` is "cuda" or a value of EMBCACHE_ISA. False where the machine lacks it. */
bool rig_open(struct backend_rig *rig, const char *name, uint32_t threads);
void rig_close(struct backend_rig *rig);
/* Waits for all operations so far. */
void rig_finish(struct backend_rig *rig);

struct trial_feature {
    uint32_t table;
    embc_pooling pooling;
    bool weighted;
    uint32_t bags;
    uint32_t longest; /* a bag has from 0 to this many keys */
    uint32_t keys;    /* how many there are to draw from; the first are the most popular */
};

/* The caller fills the first group, and every table needs a feature. */
struct trial {
    uint32_t table_count;
    uint32_t feature_count;
    struct table_spec specs[TRIAL_TABLES];
    struct step_rule rules[TRIAL_TABLES];
    struct trial_feature features[TRIAL_FEATURES];
    uint64_t first_place;
    uint32_t misalignment; /* floats by which the outputs and gradients miss a 64-byte boundary */

    struct backend_rig *rig;
    uint64_t random;
    struct row_layout layouts[TRIAL_TABLES];
    struct batch batch;
    uint64_t *places;
    struct row_move *moves; /* two for each row: its slot, and a guard slot after it */
    struct buffer staging;
    struct buffer shared;
    struct span outputs[TRIAL_FEATURES];
    struct span gradients[TRIAL_FEATURES];
    float largest[TRIAL_TABLES]; /* what the last step inspected */
};

struct row_values {
    float arrays[1 + MAX_STATES][EMBC_MAX_DIM]; /* weights, then states */
};

/* Draws keys, rows and gradients, the same ones for the same description, and uploads the rows. */
void trial_start(struct trial *trial, struct backend_rig *rig);
void trial_end(struct trial *trial);

/* The staging buffer has a copy of the rows, which these read, write, send and refresh. */
void trial_row(const struct trial *trial, uint32_t row, struct row_values *values);
void trial_set_row(struct trial *trial, uint32_t row, const struct row_values *values);
void trial_upload(struct trial *trial);
void trial_download(struct trial *trial);

uint32_t trial_table_of(const struct trial *trial, uint32_t row);
float *trial_floats(const struct trial *trial, struct span span);
size_t trial_float_count(const struct trial *trial, uint32_t feature);

/* Inspects, updates and downloads. */
void trial_step(struct trial *trial);

/* Each runs the operations and compares all that they wrote, and the bytes around it. */
void check_lookup(struct trial *trial);
void check_step(struct trial *trial);

/* Makes that many random calls of every operation on whole rows, with few fences between them, on
 * tiers of `slots` rows each. It compares the outcome with that of plain copies in order. */
void check_random_moves(struct backend_rig *rig, uint32_t slots, uint32_t calls);

#endif
