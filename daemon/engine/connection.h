/* A connection inside the engine: what it holds, and the order of its requests.
 *
 * They run one at a time. One that has had its effect, and only waits for the device or the disk to
 * confirm it, may step aside for the next. A prefetch changes nothing, so it need not wait. */
#ifndef EMBC_CONNECTION_H
#define EMBC_CONNECTION_H

#include "daemon/engine/handles.h"
#include "daemon/engine/job.h"
#include "daemon/engine/prefetch.h"

struct connection {
    struct engine *engine;
    uint32_t uid;
    connection_reply *reply;
    void *context;
    bool greeted;
    bool closed;         /* it is freed when its last job ends */
    struct model *model; /* it holds a reference; NULL if it has none */
    const char *stale;   /* what happened to the model, once that has ended the connection's use */
    TAILQ_ENTRY(connection) link; /* in the model, unless stale */

    struct job_list queue; /* not begun */
    struct job *current;
    uint32_t running; /* `current`, and those that stepped aside */
    uint32_t buffer_users;

    struct handles buffers;
    uint32_t last_buffer;
    struct handles tickets; /* each a plan */
    struct handles scans;
    struct prefetch_list prefetches; /* oldest first */
    uint32_t prefetch_count;
};

/* Fails if it is closed or stale. */
embc_status connection_check(const struct connection *, embc_error *);

void connection_join(struct connection *, struct model *);
/* Ends its tickets, prefetches and scans. */
void connection_forget(struct connection *);
/* Likewise, and refuses what it asks from now on. `event`: "restored", say. */
void connection_make_stale(struct connection *, const char *event);

void connection_step_aside(struct job *);
void connection_report_progress(struct job *);
void connection_answer(struct job *);
void connection_job_ended(struct job *);

#endif
