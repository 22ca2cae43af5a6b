/* Which of a table's entries have expired. It is part of the interface in storage/storage.h. */
#ifndef EMBC_STORAGE_SST_EXPIRY_H
#define EMBC_STORAGE_SST_EXPIRY_H

#include "storage/sst/row.h"

/* The count of a key that waits, or 0 for any other entry and for one that has expired. */
static inline uint32_t entry_waiting_count(const struct expiry *expiry,
                                           const struct stored_row *entry) {
    bool waits = !entry->size && !age_is_below(entry->key, entry->stamp, expiry->waiting);
    return waits ? (uint32_t)entry->absence.count : 0;
}

/* Whether the entry does nothing any more but hide older ones. */
static inline bool entry_is_dead(const struct expiry *expiry, const struct stored_row *entry) {
    if (entry->size)
        return age_is_below(entry->key, entry->stamp, expiry->rows);
    return !entry_waiting_count(expiry, entry) && entry->absence.deletion <= expiry->deletions;
}

#endif
