/* The staging buffers through which READ and WRITE move rows to and from the back end. */
#ifndef EMBC_ROW_STAGING_H
#define EMBC_ROW_STAGING_H

#include "kernels/backend.h"

enum { ROW_STAGINGS = 2 };

struct row_staging {
    struct buffer buffer;
    struct row_move *moves; /* [TRANSFER_ROWS] */
    bool taken;             /* whoever took it clears this */
};

struct row_stagings {
    uint32_t bytes; /* of each buffer */
    struct row_staging items[ROW_STAGINGS];
};

/* They must start as zeros. Free them also after a failure. */
embc_status row_stagings_init(struct row_stagings *, struct backend *, uint32_t bytes,
                              embc_error *);
void row_stagings_free(struct row_stagings *, struct backend *);
uint64_t row_stagings_bound(uint32_t bytes);

/* NULL while all are taken. */
struct row_staging *row_staging_take(struct row_stagings *);

#endif
