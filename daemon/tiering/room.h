/* Making room: who may, and where the victims go.
 *
 * Those who need room take turns, in the order of their arrival. One whose store is full is
 * stalled: it keeps its place, and so do the later ones of its model, but other models pass them.
 */
#ifndef EMBC_ROOM_H
#define EMBC_ROOM_H

#include "daemon/tiering/tiering.h"

/* Joins the queue if need be, and says whether it has the turn. That ends its stall. */
bool room_take_turn(struct tiering *, struct room_turn *, struct model *);
void room_stall(struct tiering *, struct room_turn *);
/* Leaves the queue, if it is there. */
void room_end_turn(struct tiering *, struct room_turn *);
/* Whether this model would get the turn at once. */
bool room_is_free(const struct tiering *, const struct model *);

/* These two are for whoever has the turn. If they `revoke`, OBSTACLE_PINS means firm ones. The
 * model is the caller's own, or NULL. */

/* Frees the slots that the first tier was last told of, with evict_want(). */
enum obstacle room_make(struct tiering *, struct model *, bool revoke);
/* Evicts all rows from a tier's pages from `first_page` on. It revokes. */
enum obstacle room_empty(struct tiering *, struct model *, enum tier, uint32_t first_page);

#endif
