/* Opening and closing a model's store. Both are for a job that has the model's turn, and no
 * connection joins the model from then until that job ends. */
#ifndef EMBC_OPENING_H
#define EMBC_OPENING_H

#include "daemon/engine/job.h"
#include "daemon/model/history.h"

/* What the thread that opens or closes the store works on. */
struct opening {
    struct store_opening asked;
    struct store *store;
    struct model_record record;
    struct history_record history;
    embc_error damage;
};

/* Whether this user may open any model. */
bool is_privileged(uint32_t uid);

/* Opens it at its newest commit, on behalf of `uid`. On failure it is closed, but
 * a damaged commit is no failure: see served->damage. */
embc_status served_open(struct job *, uint32_t uid, bool create, job_phase *then);

/* Forgets all that is not committed. Its connections must hold no scan. It cannot fail. */
embc_status served_close(struct job *, job_phase *then);

#endif
