/* Reports the progress of an export or an import to the caller, who may interrupt it. */
#ifndef EMBC_PROGRESS_H
#define EMBC_PROGRESS_H

#include "client/embcache.h"

struct watch {
    embc_client *client; /* NULL while files are checked without one */
    bool (*callback)(const embc_progress *progress, void *context);
    void *context;
    embc_progress progress;
};

/* Counts rows, and asks both the callback and the connection's interrupt hook. */
embc_status watch_advance(struct watch *, uint64_t rows, embc_error *error);

/* A callback said to stop. That ends the connection, as any interrupt does. */
embc_status watch_stop(struct watch *, embc_error *error);

#endif
