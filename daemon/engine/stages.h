/* The stages that connections hold: each is an import that has not been switched in yet. */
#ifndef EMBC_STAGES_H
#define EMBC_STAGES_H

#include "daemon/engine/job.h"
#include "daemon/model/staged_tables.h"

struct import_stage {
    struct job closer; /* the job that will close it, made now so that closing needs no memory */
    struct served_model *served;
    uint32_t references; /* from its connection, and from the request in hand */
    struct store_stage *rows;
    struct staged_tables tables;
    bool failed;
    uint64_t charged_bytes; /* to its model's account */
};

/* It has one reference, and keeps the model's store open. Release it even after a failure. */
embc_status import_stage_create(struct served_model *, struct import_stage **, embc_error *);
embc_status import_stage_charge(struct import_stage *, uint64_t bytes, embc_error *);
/* Gives a new reference to the one that the job's connection has under this number. */
embc_status import_stage_find(struct job *, uint64_t handle, struct import_stage **);
/* NULL is allowed. */
void import_stage_release(struct import_stage *);

#endif
