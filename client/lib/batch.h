/* A batch, as lookups make it and steps use it. */
#ifndef EMBC_CLIENT_BATCH_H
#define EMBC_CLIENT_BATCH_H

#include "client/lib/client.h"

struct batch_output {
    const embc_table *table;
    size_t output_bytes;
    const void *staged; /* where the daemon writes an output that the caller wants elsewhere */
};

struct embc_batch {
    embc_client *client;
    struct call *call; /* its lookup; NULL once a wait for that has succeeded */
    bool train;
    bool released;
    uint64_t ticket;
    /* One for its owner, and one for each step in flight, which sets `stepped` if it succeeds. */
    atomic_uint references;
    _Atomic uint64_t stepped; /* the model's step count after the step that used it */
    void *block;              /* shared memory for the outputs that the caller gave no array for */
    size_t feature_count;
    struct batch_output *features;
    float **outputs;
};

/* Frees the struct with its last reference. */
void batch_unreference(embc_batch *batch);

#endif
