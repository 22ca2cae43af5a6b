#include "storage/compaction_picker.h"

#include "protocol/base/util.h"

enum {
    CROWDED_LEVELS = 20,  /* each level in use costs every read a look at a hash index */
    FEW_FREE_LEVELS = 16, /* with fewer empty levels on top, new runs will soon find none */
};

static bool outweighs(uint64_t newer, uint64_t older) {
    return newer >= older / 8 * 7;
}

/* A level-0 compaction of `bytes` takes the levels before the one returned along. It must leave
 * those from `limit` on alone. */
static unsigned levels_to_take(const struct level_sizes *levels, uint64_t bytes, unsigned limit) {
    unsigned end = level_next_used(levels, 1);
    if (limit == LEVEL_COUNT && outweighs(bytes, level_bytes(levels, 1, LEVEL_COUNT)))
        return LEVEL_COUNT;
    limit = (unsigned)min_u64(limit, BOTTOMMOST_LEVEL);
    if (end <= FEW_FREE_LEVELS) {
        /* The runs that are made during bottommost compactions land ever closer to level 0. Taking
         * them together moves them down over the empty levels again. */
        while (end < limit && levels->bytes[end])
            end++;
    } else if (level_count_used(levels, limit) >= CROWDED_LEVELS) {
        do {
            bytes += levels->bytes[end];
            end = level_next_used(levels, end + 1);
        } while (end < limit && levels->bytes[end] <= bytes);
    }
    return level_next_used(levels, end);
}

static struct compaction pick_level0(const struct level_sizes *levels,
                                     const struct compaction *bottommost) {
    bool heavy = outweighs(levels->bytes[0], level_bytes(levels, 1, LEVEL_COUNT));
    if (levels->level0_files < (heavy ? FEWEST_LEVEL0_INPUTS : LEVEL0_TRIGGER))
        return (struct compaction){0};
    struct compaction compaction = {
        .level0_files = (unsigned)min_u64(levels->level0_files, MOST_LEVEL0_INPUTS), .first = 1};
    uint64_t bytes = levels->bytes[0] / levels->level0_files * compaction.level0_files;
    unsigned limit = bottommost->output ? bottommost->first : LEVEL_COUNT;
    limit = (unsigned)min_u64(limit, levels->first_avoided);
    if (limit <= 1)
        return (struct compaction){0};
    compaction.end = (unsigned)min_u64(levels_to_take(levels, bytes, limit), limit);
    compaction.output = compaction.end - 1;
    compaction.input_bytes = bytes + level_bytes(levels, 1, compaction.end);
    compaction.most_bytes = level_bytes(levels, 0, compaction.end);
    return compaction;
}

/* One is due when the newer levels have 9/16 of the bottommost's size. A lower share writes more,
 * and a higher one leaves more stale rows on disk. It ends after an eighth of the newer bytes, and
 * the key ranges take turns, so the range whose turn it is has about twice that share. */
static struct compaction pick_bottommost(const struct level_sizes *levels,
                                         const struct compaction *level0) {
    unsigned first = level_next_used(levels, 1);
    if (first == LEVEL_COUNT || (level0->output && level0->end > first))
        return (struct compaction){0};
    uint64_t newer = level_bytes(levels, 1, BOTTOMMOST_LEVEL) - levels->stuck_bytes;
    uint64_t input = level_bytes(levels, 1, LEVEL_COUNT);
    if (!newer || newer < levels->bytes[BOTTOMMOST_LEVEL] / 16 * 9)
        return (struct compaction){0};
    return (struct compaction){.first = first,
                               .end = LEVEL_COUNT,
                               .output = BOTTOMMOST_LEVEL,
                               .input_bytes = input,
                               .enough_bytes = newer / 8,
                               .most_bytes = input / 4 + levels->largest_range};
}

struct compaction pick_compaction(const struct level_sizes *levels, enum compaction_kind kind,
                                  const struct compaction *other) {
    return kind == COMPACT_LEVEL0 ? pick_level0(levels, other) : pick_bottommost(levels, other);
}

uint64_t pending_compaction_bytes(const struct level_sizes *levels) {
    return level_bytes(levels, 0, BOTTOMMOST_LEVEL);
}
