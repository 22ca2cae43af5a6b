/* What the engine does alike in both tiers. A row is in one place at a time: the first tier, the
 * outflow or the RAM tier. The store has an older version of it, or with a clean row the same. */
#ifndef EMBC_TIERS_H
#define EMBC_TIERS_H

#include "daemon/cache/evict.h"
#include "daemon/engine/table.h"
#include "kernels/backend.h"

enum {
    TRANSFERS = 8,        /* in each direction */
    TRANSFER_ROWS = 4096, /* the most in one */
    BIRTH_BATCH = 1024,
};

/* A buffer of transfer_bytes. Destroying one that is still zeroed does nothing. */
embc_status staging_create(struct engine *, struct buffer *, embc_error *);
void staging_destroy(struct engine *, struct buffer *);

struct table *table_of(const struct engine *, const struct slot *);

/* The bytes of a row in the RAM tier. */
char *host_row(const struct engine *, uint32_t slot, const struct table *);

/* Hands a dirty row to the store, which makes it clean. False while there is no room. */
bool save_row(struct engine *, struct slot *, const void *bytes);
/* Makes it clean without saving it, since its table is gone. */
void discard_row(struct engine *, struct slot *);

/* After evicting from the first tier, call outflow_flush(). */
struct evictor evictor_for(struct engine *, enum tier, bool spare_named);

/* Rows of the first tier that are to get their initial values. Start it with a count of 0. */
struct births {
    const struct table *table;
    uint32_t count;
    struct row_init rows[BIRTH_BATCH];
};

void births_add(struct engine *, struct births *, const struct table *, uint32_t slot);
void births_flush(struct engine *, struct births *);

/* Visits the slots of both tiers, the RAM tier first, a short slice at a time. */
struct sweep {
    uint32_t tiers_done;
    uint32_t slot;
};

enum sweep_end { SWEEP_DONE, SWEEP_PAUSED, SWEEP_STOPPED };

/* `visit` sees slots that hold a row, and returns false to stop and see that one again. */
enum sweep_end sweep_slice(struct engine *, struct sweep *,
                           bool (*visit)(void *context, enum tier, uint32_t slot), void *context);

#endif
