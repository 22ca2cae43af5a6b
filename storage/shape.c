#include "storage/shape.h"

#include "protocol/base/util.h"

enum {
    FEWEST_RUNS = 4,     /* that are worth a merge */
    CROWDED_LEVELS = 20, /* each costs every read a look at a guide */
    FEW_FREE_LEVELS = 16,
};

uint64_t shape_bytes(const struct shape *shape, unsigned first, unsigned end) {
    uint64_t bytes = 0;
    for (unsigned level = first; level < end; level++)
        bytes += shape->bytes[level];
    return bytes;
}

/* The first level from `level` on that has rows, or LEVELS. */
static unsigned next_used(const struct shape *shape, unsigned level) {
    while (level < LEVELS && !shape->bytes[level])
        level++;
    return level;
}

static unsigned count_used(const struct shape *shape, unsigned end) {
    unsigned count = 0;
    for (unsigned level = 1; level < end; level++)
        count += shape->bytes[level] != 0;
    return count;
}

static bool outweighs(uint64_t newer, uint64_t older) {
    return newer >= older / 8 * 7;
}

/* Where the levels end that a young merge takes along, of those before `limit`. */
static unsigned levels_to_take(const struct shape *shape, uint64_t bytes, unsigned limit) {
    unsigned end = next_used(shape, 1);
    if (limit == LEVELS && outweighs(bytes, shape_bytes(shape, 1, LEVELS)))
        return LEVELS;
    limit = (unsigned)min_u64(limit, LAST_LEVEL);
    if (end <= FEW_FREE_LEVELS) {
        /* Levels made during full merges creep towards 0. This moves them back over the gap. */
        while (end < limit && shape->bytes[end])
            end++;
    } else if (count_used(shape, limit) >= CROWDED_LEVELS) {
        do {
            bytes += shape->bytes[end];
            end = next_used(shape, end + 1);
        } while (end < limit && shape->bytes[end] <= bytes);
    }
    return next_used(shape, end);
}

static struct merge next_young(const struct shape *shape, const struct merge *full, bool forced) {
    bool heavy = outweighs(shape->bytes[0], shape_bytes(shape, 1, LEVELS));
    if (shape->new_runs < (forced ? 1 : heavy ? FEWEST_RUNS : YOUNG_RUNS))
        return (struct merge){0};
    struct merge merge = {.new_runs = (unsigned)min_u64(shape->new_runs, WIDEST_MERGE), .first = 1};
    uint64_t bytes = shape->bytes[0] / shape->new_runs * merge.new_runs;
    unsigned limit = full->output ? full->first : LEVELS;
    merge.end = (unsigned)min_u64(levels_to_take(shape, bytes, limit), limit);
    merge.output = merge.end - 1;
    merge.input_bytes = bytes + shape_bytes(shape, 1, merge.end);
    return merge;
}

/* The share at which one is due sets both the bytes written for each byte put, and the disk that
 * stale rows take. The keys whose turn it is then have about twice that share. */
static struct merge next_full(const struct shape *shape, const struct merge *young, bool forced) {
    unsigned first = next_used(shape, 1);
    if (first == LEVELS || (young->output && young->end > first))
        return (struct merge){0};
    uint64_t newer = shape_bytes(shape, 1, LAST_LEVEL);
    if (!forced && newer < shape->bytes[LAST_LEVEL] / 16 * 9)
        return (struct merge){0};
    return (struct merge){.first = first,
                          .end = LEVELS,
                          .output = LAST_LEVEL,
                          .input_bytes = shape_bytes(shape, 1, LEVELS),
                          .enough_bytes = forced ? UINT64_MAX : newer / 8};
}

struct merge shape_next_merge(const struct shape *shape, enum merge_kind kind,
                              const struct merge *other, bool forced) {
    return kind == MERGE_YOUNG ? next_young(shape, other, forced) : next_full(shape, other, forced);
}
