/* A job: a request, or work of the engine's own, as a chain of phases on the loop's thread.
 *
 * Nothing else runs during a phase, so what one phase does is atomic. A phase that fails ends its
 * job. One that waits is called again whenever anything in the engine has moved, so it must be
 * quick to find that it still has to. Long work yields when its turn at the pool is over. */
#ifndef EMBC_JOB_H
#define EMBC_JOB_H

#include "daemon/engine/engine.h"
#include "daemon/model/gate.h"
#include "daemon/model/statistics.h"

#include <sys/queue.h>

struct job;
struct served_model;

typedef embc_status job_phase(struct job *);

/* How a connection orders and admits a kind of request. */
enum job_flag {
    JOB_NO_MODEL = 1,      /* it is served on a connection without a model, too */
    JOB_AFTER_ALL = 2,     /* it begins when all earlier ones have ended, not only taken effect */
    JOB_USES_BUFFERS = 4,  /* none of its connection's buffers is destroyed while it runs */
    JOB_FREES_BUFFER = 8,  /* it begins when no request uses buffers */
    JOB_LONG = 16,         /* its client is told of progress */
    JOB_SALVAGES = 32,     /* it is served on a damaged model, too */
    JOB_GIVES_BACK = 64,   /* it only frees something, so it is served on a stale connection too */
    JOB_CHANGES = 1 << 12, /* it changes the model: see holds.h */
    JOB_READS_ROWS = 1 << 13, /* it looks at the tables, or at rows in the cache */
    JOB_HINT = 128,           /* it changes no result, so it may run beside a request ... */
    JOB_BESIDE_HINTS = 256    /* ... that has this flag, whichever came first */
};

struct job_kind {
    const char *name; /* for the log */
    job_phase *start;
    unsigned flags;
    size_t size;               /* of the struct that begins with the job; 0 for the job alone */
    void (*end)(struct job *); /* frees what it holds, after its answer; may be NULL */
};

/* How a job reaches whoever asked for it. */
struct job_hooks {
    embc_status (*check_wanted)(struct job *);
    void (*took_effect)(struct job *);
    void (*made_progress)(struct job *);
    void (*answer)(struct job *); /* before its kind's `end` */
    void (*ended)(struct job *);  /* after that */
};

struct job {
    struct engine *engine;
    const struct job_kind *kind;
    const struct job_hooks *hooks; /* these two are NULL in the engine's own jobs */
    struct connection *connection;
    struct served_model *served; /* it holds a reference; may be NULL */
    job_phase *phase;            /* NULL once it has succeeded */
    bool moved;                  /* the phase in hand has set the next */
    const char *waits_for;       /* NULL unless it is waiting */
    bool asleep;                 /* it is on another thread, or has yielded */
    bool yielded;
    bool is_long;    /* it has turned out to need what JOB_LONG gives */
    bool admitted;   /* it is a request that has begun, and is not held back */
    bool wants_turn; /* it has asked for its model's turn */
    bool pressed;    /* it waits only for a moment, so no hint of its connection may delay it */
    struct gate_pass pass;
    uint64_t began_ns;
    uint64_t stage_ns[STAGE_COUNT]; /* for the log of slow requests */
    uint64_t reported_progress;
    TAILQ_ENTRY(job) link;

    job_phase *work; /* what job_offload() runs */
    uv_work_t thread;
    embc_status status; /* the result of that; in `end`, the job's own */

    struct request request;
    struct reply reply;
    int descriptor; /* to send with the reply, or -1 */
    embc_error error;
};

TAILQ_HEAD(job_list, job);

/* NULL when out of memory. It is freed when it ends. */
struct job *job_create(struct engine *, const struct job_kind *);
/* Its first phase runs at the next engine_pump(). */
void job_begin(struct job *, struct served_model *);

/* A phase that does not fail returns what one of these five gives. */
embc_status job_next(struct job *, job_phase *);
embc_status job_finish(struct job *);
/* Stays in this phase. `what` completes "it waits for", in the log of a daemon that is stuck. */
embc_status job_wait(struct job *, const char *what);
/* Lets the loop serve its sockets first. */
embc_status job_yield(struct job *, job_phase *);
/* Runs `work` on another thread, where it may block, and keeps the model's store open for it.
 * `then` follows even if it fails, and finds its result in job->status. */
embc_status job_offload(struct job *, job_phase *work, job_phase *then);

/* Whether the job has passed its model's gate. If not, it is waiting for that. It leaves the gate
 * when it ends, or with job_leave_gate(). */
bool job_pass_gate(struct job *, bool exclusive);
void job_leave_gate(struct job *);

/* A `then` that ends the job with the result of its work. */
embc_status job_conclude(struct job *);

/* Fails once nobody can use the job's result: its connection is closed or stale. */
embc_status job_wanted(struct job *);
/* Says that it has had its effect, and only waits for the device or the disk to confirm that. The
 * next request of its connection may then begin. */
void job_took_effect(struct job *);

/* For the pump. */
void jobs_advance(struct engine *);
void jobs_wake_yielded(struct engine *);
void jobs_report_progress(struct engine *);

#endif
