/* A factorisation machine whose parameters all live in the daemon:
 *
 *     logit = bias + sum of weight[key] + sum over pairs of keys of <factors[a], factors[b]> */
#ifndef MACHINE_H
#define MACHINE_H

#include "clicks.h"

#include <embcache.h>

enum { BATCH_SIZE = 128 };
enum { BIAS, WEIGHTS, FACTORS, TABLES };

struct examples {
    size_t count;
    uint64_t keys[BATCH_SIZE][FIELDS];
    bool clicked[BATCH_SIZE];
};

struct machine {
    embc_client *client;
    embc_table *tables[TABLES];
};

embc_status machine_declare(struct machine *machine, embc_error *error);

/* Lets the daemon fetch these examples' rows while others are being worked on. */
embc_status machine_prefetch(const struct machine *machine, const struct examples *examples,
                             embc_error *error);

/* Gives each example's logit and then, with `train`, takes one Adagrad step. */
embc_status machine_run(const struct machine *machine, const struct examples *examples, bool train,
                        float logits[BATCH_SIZE], embc_error *error);

/* Counts the rows, and hashes their keys, weights and optimizer state. */
embc_status machine_checksum(const struct machine *machine, uint64_t *rows, uint64_t *checksum,
                             embc_error *error);

#endif
