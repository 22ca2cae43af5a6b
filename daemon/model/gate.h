/* A model's gate: a readers-writer lock for work that takes several turns on one thread.
 * It keeps a lookup from seeing half a step, and a checkpoint from beginning inside one. It is
 * passed in the order of arrival. Whoever has passed it never waits for the disk. */
#ifndef EMBC_GATE_H
#define EMBC_GATE_H

#include <stdbool.h>
#include <sys/queue.h>

TAILQ_HEAD(gate, gate_pass);

/* It starts as zeros. */
struct gate_pass {
    struct gate *gate; /* NULL unless it is waiting, or has passed */
    bool exclusive;
    TAILQ_ENTRY(gate_pass) link;
};

/* Joins the queue if need be, and says whether it has passed. */
bool gate_enter(struct gate *, struct gate_pass *, bool exclusive);
/* Leaves the gate or its queue, if it is there, and says whether others still are. */
bool gate_leave(struct gate_pass *);

#endif
