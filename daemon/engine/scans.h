/* The scans that connections hold: each is a view of the store, and a position in it. */
#ifndef EMBC_SCANS_H
#define EMBC_SCANS_H

#include "daemon/engine/job.h"
#include "daemon/model/history.h"

struct scan {
    struct job closer; /* the job that will close it, made now so that closing needs no memory */
    struct served_model *served;
    uint32_t references; /* from its connection, and from the request in hand */
    struct store_view *view;
    struct model_record record;
    struct lineage lineage;
    const struct table_record *table; /* the one that the view is in */
    bool finished;                    /* that table has no more rows */
    bool has_all;                     /* it reads all of that table, not only changes */
    bool failed;
    uint64_t rows_seen;     /* of that table so far, that have not expired */
    uint64_t charged_bytes; /* to its model's account */
};

/* It has one reference and no view yet, and keeps the model's store open. NULL when out of memory.
 */
struct scan *scan_create(struct served_model *);
/* Fails, with a message for the client, if the job's connection does not have it. */
embc_status scan_find(struct job *, uint64_t handle, struct scan **);
/* NULL is allowed. */
void scan_release(struct scan *);

#endif
