/* Holding a model's requests back before they begin: while an import is switched in, and at a step
 * count that a connection wants to see. Unlike the gate, a hold may last while the disk works. */
#ifndef EMBC_HOLDS_H
#define EMBC_HOLDS_H

#include "daemon/engine/job.h"

/* Whether the request must not begin yet. */
bool is_held_back(const struct job *);

/* Call it when a request begins. */
void holds_note_request(const struct job *);

/* For the job that has the turn. Holds back the requests that have one of these job flags, and says
 * whether those that had begun have ended. If not, the job is waiting for that. */
bool hold_requests(struct job *, unsigned flags);
void release_requests(struct served_model *);

/* Once the model's step count is `step` or more, it does not change until the connection's next
 * checkpoint has begun, or for two seconds. Step 0 ends that. */
void hold_at_step(struct connection *, uint64_t step);

/* Whether the model may have changed since it reached its step count, as by a deletion. Shards that
 * are all at one step then need not belong together. */
bool is_past_its_step(const struct served_model *);

#endif
