/* Lookahead: telling eviction when each row is needed next, from prefetches that are too far ahead
 * to be preloaded. ranking.h says what eviction makes of it.
 *
 * Such a prefetch gets a forecast, which has a number. Each of its rows that is cached, and waits
 * for no earlier forecast, is marked with that number. A row that an earlier forecast has is linked
 * to this one instead, and gets the mark when that earlier one is found. It is all a hint, so links
 * may be lost or wrong, and memory that cannot be had is done without. */
#ifndef EMBC_LOOKAHEAD_H
#define EMBC_LOOKAHEAD_H

#include "daemon/tiering/tiering.h"

/* It starts as zeros. */
struct forecast {
    uint16_t number; /* 0 unless it is among its lookahead's forecasts */
    uint32_t first_position;
    uint64_t row_bytes;
    uint32_t progress;
    TAILQ_ENTRY(forecast) link;
};

/* One connection's forecasts. Their rows are numbered in one sequence of positions, which wraps.
 * It starts as zeros, and holds memory only while it has forecasts. */
struct lookahead {
    const struct model *model;
    struct account *account;
    TAILQ_HEAD(forecast_list, forecast) forecasts; /* oldest first */
    LIST_ENTRY(lookahead) link;
    uint32_t end_position;

    struct block links; /* by position, a ring: the next forecast that has the same row, or 0 */
    uint32_t link_count;
    struct block map; /* from a row's hash to its newest position */
    uint32_t bucket_count;
    bool crowded; /* the map has lost too many positions, and is to grow */
};

/* Gives the plan a forecast, if there is memory for one. Call forecast_link() until it is true,
 * before the lookahead gets another. */
void forecast_begin(struct tiering *, struct lookahead *, struct forecast *, const struct model *,
                    const struct plan *);
bool forecast_link(struct tiering *, struct lookahead *, struct forecast *, const struct plan *);

/* Ends a forecast, unless it has no number. If its rows are about to be found, pass its plan, which
 * must have a placement, and else NULL. */
void forecast_end(struct tiering *, struct lookahead *, struct forecast *, struct plan *);

#endif
