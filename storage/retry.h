/* The state of background work that is tried again after a failure, with exponential backoff. The
 * caller does any locking. */
#ifndef EMBC_STORAGE_RETRY_H
#define EMBC_STORAGE_RETRY_H

#include "protocol/base/error.h"

/* All zeros is work that has not failed. */
struct retry {
    embc_error error;  /* of the last attempt */
    uint64_t count;    /* of all failures ever */
    uint64_t sure_at;  /* `error` is known to be recent once `count` has reached this */
    uint64_t pause_ns; /* doubles with each failure in a row */
    uint64_t retry_ns; /* the time of the next attempt, or 0 for at once */
};

/* Records the outcome of an attempt, and returns whether retry_is_failing() may have changed. The
 * first failure and the recovery are logged under the model's name, unless that is NULL. */
bool retry_note(struct retry *, const char *model, const char *work, const embc_error *);
/* Ends the pause. The last error does not count until a fresh attempt has failed too. */
void retry_at_once(struct retry *);
bool retry_is_failing(const struct retry *);
/* Whether to try now. If not, it lowers `until_ns` to the time of the next attempt. */
bool retry_is_due(const struct retry *, uint64_t *until_ns);

#endif
