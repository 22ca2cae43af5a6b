/* Finding the coldest rows of a class. It is CLOCK with a sampled threshold. A random sample of
 * ranks (ranking.h) gives a threshold that about a sixteenth of the rows are under. A hand then
 * sweeps over the slots, on all threads, and lists those. */
#ifndef EMBC_VICTIMS_H
#define EMBC_VICTIMS_H

#include "daemon/cache/cache.h"

/* Rows of one size that may be evicted. The caller sets the first three. */
struct victims {
    uint32_t *slots;
    uint32_t capacity;
    uint64_t most_bytes; /* they take no more than this, unless there is only one */

    uint32_t count;
    uint32_t slot_bytes;
};

/* Starts an empty list for the class, and returns how many it may have. */
uint32_t victims_begin(struct victims *, const struct row_class *);

/* Lists as many cold rows as the class lacks free slots, or fewer. None if no row may go. */
void victims_of_class(struct cache *, struct row_class *, struct victims *);
/* Lists rows that may go, from the class's spans that reach `first_page` or beyond. */
void victims_from_page(struct cache *, struct row_class *, uint32_t first_page, struct victims *);

/* The rank at which a class that has slots would evict, if its free slots had `free_rank`. */
int32_t victims_threshold(struct cache *, const struct row_class *, int32_t free_rank);

uint32_t victims_random_below(struct cache *, uint32_t bound);

#endif
