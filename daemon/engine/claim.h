/* A claim: getting all of a plan's rows into the first tier at once.
 *
 * With every row there it is ready at once, and pins nothing. With misses it queues for room. Only
 * the head of that queue pins rows while it still needs more, and all others that hold pins can
 * finish without room, so a plan that fits by itself always gets its turn. */
#ifndef EMBC_CLAIM_H
#define EMBC_CLAIM_H

#include "daemon/engine/fill.h"
#include "daemon/engine/job.h"
#include "daemon/engine/plan.h"

/* A place in the queue for room. */
struct room_turn {
    bool queued;
    TAILQ_ENTRY(room_turn) link;
};

struct claims {
    TAILQ_HEAD(, room_turn) queue;
    uint32_t pinning;  /* claims that hold pins */
    uint64_t releases; /* rises when slots become evictable */
    uint64_t drops;    /* rises when a table dies */
};

/* Joins the queue if need be, and says whether it is at the head. */
bool room_take_turn(struct engine *, struct room_turn *);
void room_end_turn(struct engine *, struct room_turn *);

enum claim_purpose {
    CLAIM_LOOKUP, /* counts as hits and misses, and as a use for the policy */
    CLAIM_READ,
    CLAIM_CHANGE,
};

enum claim_state {
    CLAIM_NEW,
    CLAIM_QUEUED,
    CLAIM_EVICTING,
    CLAIM_EMPTYING, /* its own rows lie so scattered that the others cannot get their pages */
    CLAIM_LOADING,
    CLAIM_HELD,
};

/* Zero it, and set the first three. */
struct claim {
    struct plan *plan;
    enum claim_purpose purpose;
    const char *what; /* "lookup", for messages */

    enum claim_state state;
    struct room_turn turn;
    struct fill_owner filling;
    bool counted;
    bool pinned;
    bool backed_up; /* its victims wait for the outflow */
    bool saving;    /* rows that a cut needs do */
    uint64_t drops;
    bool stuck;        /* behind others' slots, when ... */
    uint64_t releases; /* ... the claims had this count */
    uint64_t barrier;
    uint32_t loaded; /* rows before this one are */
    uint64_t since_ns;
};

/* Call until it is `ready`, and use the rows within that phase, or call again. Then the plan's
 * places hold the rows' present values, expiry included, and with CLAIM_CHANGE no cut needs them.
 */
embc_status claim_advance(struct job *, struct claim *, bool *ready);

/* Also for one that failed, or never began. */
void claim_end(struct engine *, struct claim *);

#endif
