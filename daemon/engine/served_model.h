/* A model as the engine serves it: who uses it, and which job may commit, open or close it.
 * It is in memory while it is open or anything refers to it. It stays open, with its rows cached,
 * after its last connection has gone. */
#ifndef EMBC_SERVED_MODEL_H
#define EMBC_SERVED_MODEL_H

#include "daemon/engine/checkpoint.h"
#include "daemon/engine/opening.h"
#include "daemon/engine/recount.h"

struct served_model {
    struct model model;
    struct engine *engine;
    uint32_t references;
    TAILQ_ENTRY(served_model) link;
    TAILQ_HEAD(, connection) connections;
    struct account account;

    /* Unless these are empty, it is a snapshot that one connection reads, in a private fork. Its
     * name is then MODEL@SNAPSHOT, which no request can give. */
    char snapshot[EMBC_MAX_NAME + 1];
    char folder[EMBC_MAX_NAME + 1];
    char source[EMBC_MAX_NAME + 1]; /* the model whose snapshot it is */
    uint64_t abandoned_ns;          /* when that connection closed, or 0 */

    uint32_t store_users; /* calls on other threads, and scans: the store stays open for them */
    uint32_t owner_uid;
    /* Why its newest commit does not open, or EMBC_OK. A damaged model is open with no tables, and
     * can only be restored or dropped. */
    embc_error damage;

    /* Checkpoints, drops, restores, opening and closing take turns. These belong to the job that
     * has the turn. */
    struct job *turn;
    bool changing;   /* it opens or closes the model, so no connection may join */
    job_phase *then; /* where it goes on after the checkpoint, the opening or the closing */
    struct opening opening;
    struct checkpoint checkpoint;
    struct recount_work recount;
    struct sweep purge;
    unsigned held_flags; /* see holds.h */

    uint32_t step_holds;         /* how many of its connections have one */
    uint64_t edited_before_step; /* the step after its last change that was no step, or 0 */

    uint64_t committed_changes; /* model.changes, as of the newest commit */
    uint64_t committed_step_count;
    int64_t committed_unix_ns;
    uint64_t last_commit_ns; /* when a commit was last tried, or else when it was opened */
    bool commit_failed;
    bool has_own_job; /* the engine is committing or closing it, with no request to do so */

    uint64_t progress; /* rises with each slice of long work on the loop's thread */
};

/* NULL if it is not in memory. */
struct served_model *served_find(struct engine *, const char *name);
/* Finds the model or adds it, closed, and takes a reference. NULL when out of memory. */
struct served_model *served_acquire(struct engine *, const char *name);
/* Adds a model without looking for one of that name. */
struct served_model *served_create(struct engine *, const char *name);
/* A snapshot is closed once its last reference has gone. */
void served_release(struct served_model *);
/* For the engine's end, when nothing uses it any more. */
void served_free(struct served_model *);

/* Whether it is open, and no connection or job is using it. */
bool served_is_idle(const struct served_model *);
/* Starts a job that closes it, if it is then still idle and committed. */
void served_start_closing(struct served_model *);

/* Whether the job has its model's turn now. The oldest that waits gets it next, and keeps it until
 * it ends. */
bool served_take_turn(struct job *);
/* Whether it would get the turn if it asked. */
bool served_turn_is_free(const struct job *);
/* What a phase returns when it did not get the turn. */
embc_status served_await_turn(struct job *);
void served_end_turn(struct served_model *);

static inline bool served_is_committed(const struct served_model *served) {
    return served->model.changes == served->committed_changes || served->damage.status != EMBC_OK ||
           served->snapshot[0];
}

/* Makes a table dead, for a job that has the turn. */
void served_kill_table(struct served_model *, struct table *);
/* Drops the dead tables, and their rows in the cache. The phase that calls it is called again until
 * that is done, and `then` follows. */
embc_status served_purge(struct job *, job_phase *then);

/* Fails with the damage, if there is any. */
embc_status served_check_whole(const struct served_model *, embc_error *);

/* Whether any other model has a connection. */
bool served_shares_cache(const struct served_model *);

uint32_t served_connection_count(const struct served_model *);

/* Rises while long work on the model gets on. For NULL or a closed model, any use of the disk
 * counts. */
uint64_t served_progress(const struct engine *, const struct served_model *);

#endif
