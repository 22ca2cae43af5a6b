#include "daemon/engine/row_staging.h"

#include "daemon/tiering/tiering.h"
#include "protocol/base/memory.h"

#include <stdlib.h>

embc_status row_stagings_init(struct row_stagings *all, struct backend *backend, uint32_t bytes,
                              embc_error *error) {
    all->bytes = bytes;
    for (struct row_staging *staging = all->items; staging < all->items + ROW_STAGINGS; staging++) {
        staging->moves = memory_new(TRANSFER_ROWS, sizeof *staging->moves);
        if (!staging->moves)
            return FAIL_NO_MEMORY(error, "staging");
        struct buffer made;
        TRY(backend->ops->create_buffer(backend, BUFFER_STAGING, bytes, &made, error));
        staging->buffer = made;
    }
    return EMBC_OK;
}

void row_stagings_free(struct row_stagings *all, struct backend *backend) {
    for (struct row_staging *staging = all->items; staging < all->items + ROW_STAGINGS; staging++) {
        if (staging->buffer.bytes)
            backend->ops->destroy_buffer(backend, &staging->buffer);
        free(staging->moves);
    }
}

uint64_t row_stagings_bound(uint32_t bytes) {
    return ROW_STAGINGS * (bytes + TRANSFER_ROWS * sizeof(struct row_move));
}

struct row_staging *row_staging_take(struct row_stagings *all) {
    for (struct row_staging *staging = all->items; staging < all->items + ROW_STAGINGS; staging++) {
        if (!staging->taken) {
            staging->taken = true;
            return staging;
        }
    }
    return NULL;
}
