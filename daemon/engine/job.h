/* A job: a request, or work of the engine's own, as a chain of phases on the loop's thread.
 *
 * A phase that fails ends the job. One that returns EMBC_OK without moving on is waiting, and is
 * called again whenever anything in the engine has moved, so its test must be cheap. Nothing else
 * runs during a phase: what one phase does is atomic. */
#ifndef EMBC_JOB_H
#define EMBC_JOB_H

#include "daemon/engine/engine.h"

#include <sys/queue.h>

struct job;
struct model;

typedef embc_status job_phase(struct job *);

enum job_flag {
    JOB_NO_MODEL = 1,     /* serves a connection that has none, too */
    JOB_AFTER_ALL = 2,    /* waits even for those of its connection that have stepped aside */
    JOB_USES_BUFFERS = 4, /* none of its connection's is destroyed while it runs */
    JOB_LONG = 8,         /* its client is told of progress */
    JOB_SALVAGES = 16,    /* serves a damaged model, too */
};

struct job_kind {
    job_phase *start;
    unsigned flags;
    size_t size;               /* of the struct that begins with the job; 0: the job alone */
    void (*end)(struct job *); /* gives back what it holds, after the reply; may be NULL */
};

struct job {
    struct engine *engine;
    const struct job_kind *kind;
    struct connection *connection; /* NULL in the engine's own */
    struct model *model;           /* it holds a reference; may be NULL */
    job_phase *phase;              /* NULL once it has succeeded */
    bool moved;
    bool asleep; /* on another thread, or until the loop has polled */
    bool yielded;
    uint64_t reported_progress;
    TAILQ_ENTRY(job) link;

    job_phase *work;
    uv_work_t thread;
    embc_status status; /* of job_offload()'s work; in `end`, of the job */

    struct request request;
    struct reply reply;
    int descriptor; /* for the reply, or -1 */
    embc_error error;
};

TAILQ_HEAD(job_list, job);

/* NULL when out of memory. It is freed when it ends. */
struct job *job_create(struct engine *, const struct job_kind *);
/* Its first phase runs at the next engine_pump(). */
void job_begin(struct job *, struct model *);

/* A phase returns one of these four to move on. */
embc_status job_next(struct job *, job_phase *);
embc_status job_finish(struct job *);
/* Lets the loop serve others first. */
embc_status job_yield(struct job *, job_phase *);
/* Runs `work` on another thread, where it may block, and keeps the model's store open for it.
 * `then` follows even if it fails, and finds its result in job->status. */
embc_status job_offload(struct job *, job_phase *work, job_phase *then);
/* The `then` that ends a job with that result. */
embc_status job_conclude(struct job *);

/* Fails once nobody can use the job's result: its connection is closed or stale. */
embc_status job_wanted(struct job *);

/* Calls each job's phase until it waits. */
void jobs_advance(struct engine *);
void jobs_wake_yielded(struct engine *);

#endif
