#include "storage/holders.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

void holders_put(struct holders *holders, struct holder *holder,
                 const struct commit_manifest *manifest) {
    pthread_mutex_lock(&holders->lock);
    if (!holder->serial)
        LIST_INSERT_HEAD(&holders->all, holder, link);
    holder->serial = ++holders->last_serial;
    holder->origin = manifest->origin ? manifest->origin : holder->serial;
    holder->bytes = live_files_bytes(&manifest->files);
    holder->live_bytes = manifest->live_bytes;
    holder->debt_bytes = manifest->debt_bytes;
    holder->watermark_version = manifest->watermarks.count ? manifest->watermarks.version : 0;
    pthread_mutex_unlock(&holders->lock);
}

void holders_remove(struct holders *holders, struct holder *holder) {
    pthread_mutex_lock(&holders->lock);
    if (holder->serial)
        LIST_REMOVE(holder, link);
    holder->serial = 0;
    pthread_mutex_unlock(&holders->lock);
}

void holders_set_debt(struct holders *holders, uint64_t serial, uint64_t debt_bytes) {
    pthread_mutex_lock(&holders->lock);
    struct holder *holder;
    LIST_FOREACH(holder, &holders->all, link) {
        if (holder->serial == serial)
            holder->debt_bytes = debt_bytes;
    }
    pthread_mutex_unlock(&holders->lock);
}

struct holder *holders_list(struct holders *holders, size_t *count) {
    pthread_mutex_lock(&holders->lock);
    const struct holder *holder;
    size_t most = 0;
    LIST_FOREACH(holder, &holders->all, link) {
        most++;
    }
    struct holder *list = memory_new(most, sizeof *list);
    *count = 0;
    LIST_FOREACH(holder, &holders->all, link) {
        if (list)
            list[(*count)++] = *holder;
    }
    pthread_mutex_unlock(&holders->lock);
    return list;
}

struct holder_totals holders_totals(struct holders *holders) {
    pthread_mutex_lock(&holders->lock);
    struct holder_totals totals = {.last_serial = holders->last_serial};
    const struct holder *holder;
    LIST_FOREACH(holder, &holders->all, link) {
        totals.debt_bytes += holder->debt_bytes;
        totals.mostly_expired |= may_be_mostly_expired(holder);
    }
    pthread_mutex_unlock(&holders->lock);
    return totals;
}

/* A file of level 0 spans all key ranges, so each of its holders needs a copy of its own, cut into
 * ranges, before any range can be compacted. After that it takes the room for one range. */
uint64_t debt_of(const struct level_sizes *levels, uint64_t on_top_bytes, uint64_t live_bytes) {
    uint64_t level0 = levels->bytes[0] + on_top_bytes;
    uint64_t bytes = level0 + level_bytes(levels, 1, LEVEL_COUNT);
    bool is_lean = live_bytes != LIVE_BYTES_UNKNOWN && bytes <= live_bytes + live_bytes / 25;
    return level0 + (is_lean ? 0 : min_u64(levels->largest_range + level0, live_bytes));
}

bool dwarfs_live_rows(uint64_t bytes, uint64_t live_bytes) {
    return bytes / 2 > live_bytes && bytes - live_bytes > 256 * KIB;
}

/* A view is not worth shrinking while there is room, since it soon closes. */
bool may_be_mostly_expired(const struct holder *holder) {
    return !holder->is_view && holder->watermark_version &&
           dwarfs_live_rows(holder->bytes, holder->live_bytes);
}
