/* Opening and closing a model's store. Both are for a job that has the model's turn, and no
 * connection joins the model from then until that job ends. */
#ifndef EMBC_OPENING_H
#define EMBC_OPENING_H

#include "daemon/engine/catalog.h"
#include "daemon/engine/job.h"

/* What another thread works on meanwhile. */
struct opening {
    struct store_opening asked;
    struct store *store;
    struct model_record record;
    embc_error damage;
};

/* Whether this user may open any model. */
bool is_privileged(uint32_t uid);

/* Opens it at its newest commit, for the job's connection. On failure it is closed, but
 * a damaged commit is no failure: see model->damage. */
embc_status model_open(struct job *, bool create, job_phase *then);

/* Forgets all that is not committed. Its connections must hold no scan. It cannot fail. */
embc_status model_close(struct job *, job_phase *then);

#endif
