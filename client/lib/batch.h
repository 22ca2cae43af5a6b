/* A batch, as lookups make it and steps use it. */
#ifndef EMBC_CLIENT_BATCH_H
#define EMBC_CLIENT_BATCH_H

#include "client/lib/client.h"

struct batch_feature {
    const embc_table *table;
    size_t output_bytes;
    const void *staged; /* where the daemon writes an output that the caller wants elsewhere */
};

struct embc_batch {
    embc_client *client;
    struct call *call; /* until its lookup has been waited for with success */
    bool train;
    bool released;
    uint64_t ticket;
    /* Its owner, and each step in flight, which sets `stepped` if it succeeds. */
    atomic_uint references;
    _Atomic uint64_t stepped; /* the step count that this left the model at */
    void *block;              /* of the outputs that it provides */
    size_t feature_count;
    struct batch_feature *features;
    float **outputs;
};

/* Frees the struct with its last reference. */
void batch_unreference(embc_batch *batch);

#endif
