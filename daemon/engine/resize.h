/* Setting the sizes of the tiers: at the start, and by engine_reconfigure() while requests go on.
 */
#ifndef EMBC_RESIZE_H
#define EMBC_RESIZE_H

#include "daemon/engine/engine.h"

/* For tiers that hold nothing yet. */
embc_status resize_at_start(struct engine *, const struct engine_options *, embc_error *);

#endif
