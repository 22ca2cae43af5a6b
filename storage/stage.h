/* A stage, as stage.c, which writes its files, and stage_switch.c see it. */
#ifndef EMBC_STORAGE_STAGE_H
#define EMBC_STORAGE_STAGE_H

#include "storage/store.h"

enum {
    /* A stage with this many is merged. That bounds the levels that it takes in the database, and
     * the RAM of a cursor over it. */
    MOST_STAGED_RUNS = 12,
    MOST_STAGED_BATCHES = 4,
};

/* The rows that will become one SST file: each a struct stored_row, followed by its bytes. */
struct staged_batch {
    struct store_stage *stage;
    char *memory;
    uint64_t used_bytes, most_bytes;
    size_t rows;
    struct sortable_row first, last; /* of its file; until that is written, the last that was put */
    bool rising;

    bool writing; /* its thread has it, until that is joined */
    pthread_t writer;
    uint64_t claimed_bytes; /* of the disk */
    struct sst_file *file;
    embc_error error;
};

/* Adjacent files whose keys rise from each to the next. */
struct staged_run {
    size_t first_file;
    uint64_t bytes;
    struct sortable_row last;
};

struct store_stage {
    struct store *store;
    uint64_t batch_bytes;
    uint64_t sequence;                                          /* of all its entries */
    struct staged_batch batches[MOST_STAGED_BATCHES], *filling; /* a ring */
    unsigned batch_count;

    struct live_files files; /* oldest first, and none in a MANIFEST */
    struct staged_run runs[MOST_STAGED_RUNS + MOST_STAGED_BATCHES];
    unsigned run_count;

    struct database *alone; /* of just these files, once they have been compared */
    struct database_cursor *cursor;
    struct database *successor; /* the working copy with these files, once it is prepared */
    bool holding;               /* it has set the store's `switching` */
};

/* Lets go of its files, and of the databases that it has opened. */
void stage_drop_files(struct store_stage *);

#endif
