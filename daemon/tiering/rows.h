/* What the parts of tiering do to single rows: saving, evicting and initialising them, and visiting
 * all. */
#ifndef EMBC_TIERING_ROWS_H
#define EMBC_TIERING_ROWS_H

#include "daemon/cache/evict.h"
#include "daemon/tiering/tiering.h"

enum {
    TRANSFERS = 8, /* staging buffers in each direction */
    INIT_BATCH = 1024,
};

/* The mark of the rows that the model's open checkpoint needs. Without one, no row has it. */
static inline uint8_t checkpoint_mark(const struct model *model) {
    return MARK_END - model->dirty.mark;
}

static inline bool is_for_checkpoint(const struct model *model, const struct slot *row) {
    return row->dirty == checkpoint_mark(model);
}

static inline bool checkpoint_has_rows(const struct model *model) {
    return model->dirty.counts[checkpoint_mark(model)] > 0;
}

/* Queues a copy of a row of the first tier for the store, which makes the row clean. False while
 * the queue is full. */
bool copy_for_checkpoint(struct tiering *, uint32_t slot);

/* A buffer of transfer_bytes. Destroying one that is still zeroed does nothing. */
embc_status staging_create(struct tiering *, struct buffer *, embc_error *);
void staging_destroy(struct tiering *, struct buffer *);

/* The bytes of a row in the RAM tier. */
char *host_row(const struct tiering *, uint32_t slot, const struct table *);

/* Hands a dirty row to the store, which makes it clean. False while there is no room. */
bool save_row(struct tiering *, struct slot *, const void *bytes);
/* Makes it clean without saving it. */
void discard_row(struct tiering *, struct slot *);

/* Evicts from a tier for the request that its cache was last told of. */
enum room make_room_in(struct tiering *, enum tier, bool keep_reserved);
/* Evicts all rows from a tier's pages from `first_page` on. */
enum room empty_pages_of(struct tiering *, enum tier, uint32_t first_page);

/* Rows of the first tier that are to get their initial values. Start it with a count of 0. */
struct row_inits {
    const struct table *table;
    uint32_t count;
    struct row_init rows[INIT_BATCH];
};

void row_inits_add(struct tiering *, struct row_inits *, const struct table *, uint32_t slot);
void row_inits_flush(struct tiering *, struct row_inits *);

/* Visits the slots that hold a row, in the RAM tier first, for half a millisecond at most. If
 * `visit` returns false, the sweep is blocked and will visit that slot again. */
enum sweep_end sweep_slice(struct tiering *, struct sweep *,
                           bool (*visit)(void *context, enum tier, uint32_t slot), void *context);

#endif
