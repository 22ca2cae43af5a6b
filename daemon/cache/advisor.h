/* The advisor: what the hit rate would be with another cache size, or another half-life.
 *
 * It replays a sample of the rows that are looked up through miniature caches that hold no data
 * (miniature simulation, after Waldspurger et al., 2017).
 * Those of other sizes give the sizing advice, and those with other half-lives tune the policy. Its
 * memory is a few MiB whatever the size of the cache. */
#ifndef EMBC_ADVISOR_H
#define EMBC_ADVISOR_H

#include "daemon/cache/policy.h"
#include "protocol/base/types.h"

enum { ADVISOR_POINTS = 7 }; /* from an eighth of the size to eight times it */

struct advisor;

/* NULL when out of memory. Make a new one when the cache is resized. */
struct advisor *advisor_create(uint64_t cache_bytes);
/* NULL is allowed. */
void advisor_destroy(struct advisor *);

/* Takes distinct rows of one table in the current lookup, in one call or in several. Row i is used
 * uses[i + 1] - uses[i] times. `table` tells the table from all others, of any model.
 * Several threads may call this at once, but not beside the other calls. */
void advisor_observe(struct advisor *, uint32_t table, uint32_t slot_bytes, const uint64_t *keys,
                     const uint32_t *uses, uint32_t count);

/* Ends the current lookup, and gives `policy` the half-life that has missed least of late. */
void advisor_end_lookup(struct advisor *, struct policy *policy);

/* The recent hit rate of distinct rows, by rising cache size. Returns how many points it wrote:
 * none until a row has been sampled. */
uint32_t advisor_curve(const struct advisor *, embc_advice *points, uint32_t capacity);

#endif
