/* A range's gain is its share of its files, less the output of compacting it. A shared file counts
 * in equal parts for its holders. So once one has compacted a range, the gain of that range rises
 * for the others, and they follow before another range is begun. */
#include "storage/reclaim_picker.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/compaction_picker.h"

#include <stdlib.h>

enum {
    /* A range is compacted for a gain of its output divided by this. */
    CHEAP_GAIN = 3,
    LEAST_GAIN = 25,
    LEAST_GAIN_BYTES = 8 << 10,
    CROWDED_LEVELS = 24,
    FEW_FREE_LEVELS = 8,
};

struct range_estimate {
    struct reclaim_subject *subject;
    const struct surveyed_range *range;
    uint64_t output_bytes;
    uint64_t share_bytes; /* of those of its files that can be freed */
};

struct file_use {
    uint64_t id, bytes;
    struct range_estimate *estimate; /* NULL if this holder will keep the file */
};

struct reclaim_choice {
    const struct reclaim_goal *goal;
    struct range_estimate *estimates;
    size_t estimate_count;
    struct reclaim_step step;
};

static uint64_t bytes_of(const struct reclaim_subject *subject) {
    return level_bytes(&subject->survey.levels, 0, LEVEL_COUNT);
}

static uint64_t garbage_of(const struct reclaim_subject *subject) {
    uint64_t live = subject->holder.live_bytes, bytes = bytes_of(subject);
    return live == LIVE_BYTES_UNKNOWN ? bytes : bytes - min_u64(bytes, live);
}

static bool is_worth(uint64_t gain, uint64_t output, const struct reclaim_goal *goal) {
    return gain > output / (goal->is_exhausted ? LEAST_GAIN : CHEAP_GAIN) + LEAST_GAIN_BYTES;
}

/* ---- Estimates ---- */

/* Rows outside a range's largest run may be stale. Rows in it may have expired, the likelier the
 * longer it has gone unfiltered. */
static double suspect_bytes(const struct surveyed_range *range, uint64_t longest_unfiltered) {
    double age = (double)range->unfiltered_for / (double)max_u64(longest_unfiltered, 1);
    return (double)(range->bytes - range->run_bytes) + (double)range->expirable_bytes * age;
}

/* Only the sum of a subject's garbage is known, so it is spread over the bytes that are suspect. */
static void estimate_outputs(struct reclaim_subject *subject, struct range_estimate *estimates) {
    const struct survey *survey = &subject->survey;
    uint64_t longest = 0;
    double suspect = (double)survey->levels.bytes[0] + 1;
    for (size_t i = 0; i < survey->range_count; i++)
        longest = max_u64(longest, survey->ranges[i].unfiltered_for);
    for (size_t i = 0; i < survey->range_count; i++)
        suspect += suspect_bytes(&survey->ranges[i], longest);
    double part = (double)garbage_of(subject) / suspect;
    for (size_t i = 0; i < survey->range_count; i++) {
        const struct surveyed_range *range = &survey->ranges[i];
        uint64_t most = range->bytes - range->run_bytes + range->expirable_bytes;
        uint64_t garbage = min_u64((uint64_t)(suspect_bytes(range, longest) * part), most);
        estimates[i] = (struct range_estimate){subject, range, range->bytes - garbage, 0};
    }
}

static int by_id(const void *left, const void *right) {
    uint64_t a = ((const struct file_use *)left)->id, b = ((const struct file_use *)right)->id;
    return (a > b) - (a < b);
}

static void share_files(struct file_use *uses, size_t count) {
    qsort(uses, count, sizeof *uses, by_id);
    for (size_t first = 0, end; first < count; first = end) {
        bool kept = false;
        for (end = first; end < count && uses[end].id == uses[first].id; end++)
            kept |= !uses[end].estimate;
        for (size_t i = first; i < end && !kept; i++)
            uses[i].estimate->share_bytes += uses[i].bytes / (end - first);
    }
}

static embc_status estimate(struct reclaim_choice *choice, struct reclaim_subject *subjects,
                            size_t count, embc_error *error) {
    size_t ranges = 0, files = 0, use_count = 0;
    for (size_t i = 0; i < count; i++) {
        ranges += subjects[i].survey.range_count;
        files += subjects[i].survey.file_count;
    }
    choice->estimates = memory_new(ranges, sizeof *choice->estimates);
    struct file_use *uses = choice->estimates ? memory_new(files, sizeof *uses) : NULL;
    if (!uses)
        return FAIL_NO_MEMORY(error, "a compaction");
    for (struct reclaim_subject *subject = subjects; subject < subjects + count; subject++) {
        struct range_estimate *own = choice->estimates + choice->estimate_count;
        estimate_outputs(subject, own);
        choice->estimate_count += subject->survey.range_count;
        for (size_t i = 0; i < subject->survey.file_count; i++) {
            const struct surveyed_file *file = &subject->survey.files[i];
            struct range_estimate *of = file->range == NO_RANGE ? NULL : &own[file->range];
            bool shrinks =
                of && is_worth(of->range->bytes - of->output_bytes, of->output_bytes, choice->goal);
            uses[use_count++] = (struct file_use){file->id, file->bytes, shrinks ? of : NULL};
        }
    }
    share_files(uses, use_count);
    free(uses);
    return EMBC_OK;
}

/* ---- Steps. Each of these returns whether it has chosen one. ---- */

/* An estimate is trusted only where nothing else can help, since a wrong one fills the disk. */
static bool fits(const struct reclaim_goal *goal, uint64_t input, uint64_t output) {
    return input <= goal->spare_bytes ||
           (goal->is_exhausted && output + output / 4 <= goal->spare_bytes);
}

static bool choose(struct reclaim_choice *choice, struct reclaim_subject *subject,
                   struct compaction compaction, uint64_t bytes) {
    compaction.first = 1;
    compaction.output = compaction.end - 1;
    compaction.input_bytes = compaction.most_bytes = bytes;
    choice->step = (struct reclaim_step){subject, compaction};
    return true;
}

static bool take_range(struct reclaim_choice *choice, const struct range_estimate *estimate) {
    const struct surveyed_range *range = estimate->range;
    return choose(choice, estimate->subject,
                  (struct compaction){.end = LEVEL_COUNT, .only_key = &range->last}, range->bytes);
}

/* Merges the next range of the newer levels into one, to free the levels above it. */
static bool fold_levels(struct reclaim_choice *choice, struct reclaim_subject *subject) {
    const struct level_sizes *levels = &subject->survey.levels;
    bool crowded = level_next_used(levels, 1) <= FEW_FREE_LEVELS ||
                   level_count_used(levels, LEVEL_COUNT) >= CROWDED_LEVELS;
    bool movable = level_bytes(levels, 1, BOTTOMMOST_LEVEL - 1) > levels->stuck_bytes;
    return crowded && movable && levels->largest_range <= choice->goal->spare_bytes &&
           choose(choice, subject,
                  (struct compaction){.end = BOTTOMMOST_LEVEL, .enough_bytes = UINT64_MAX},
                  levels->largest_range);
}

/* Makes a run of as many of the oldest files as there is space for. */
static bool merge_level0(struct reclaim_choice *choice, struct reclaim_subject *subject) {
    const struct level_sizes *levels = &subject->survey.levels;
    if (!levels->level0_files || !levels->first_avoided)
        return false;
    if (fold_levels(choice, subject))
        return true;
    struct compaction compaction = {.end = level_next_used(levels, 1)};
    double live_part = 1 - (double)garbage_of(subject) / (double)bytes_of(subject);
    uint64_t bytes = 0;
    while (compaction.level0_files < min_u64(levels->level0_files, MOST_LEVEL0_INPUTS)) {
        uint64_t more = bytes + subject->survey.files[compaction.level0_files].bytes;
        if (!fits(choice->goal, more, bytes ? more : (uint64_t)((double)more * live_part)))
            break;
        bytes = more;
        compaction.level0_files++;
    }
    return bytes && compaction.end > 1 && choose(choice, subject, compaction, bytes);
}

static bool take_best_range(struct reclaim_choice *choice) {
    const struct range_estimate *best = NULL;
    uint64_t most = 0;
    for (size_t i = 0; i < choice->estimate_count; i++) {
        const struct range_estimate *next = &choice->estimates[i];
        uint64_t gain = next->share_bytes - min_u64(next->share_bytes, next->output_bytes);
        if (gain > most && is_worth(gain, next->output_bytes, choice->goal) &&
            fits(choice->goal, next->range->bytes, next->output_bytes)) {
            best = next;
            most = gain;
        }
    }
    return best && take_range(choice, best);
}

/* The reserve is the size of the working copy's largest range, and compacting that splits it. */
static bool split_large_range(struct reclaim_choice *choice,
                              const struct reclaim_subject *working) {
    for (size_t i = 0; i < working->survey.range_count; i++) {
        uint64_t bytes = choice->estimates[i].range->bytes;
        if (bytes > bytes_of(working) / 5 + MIB && bytes <= choice->goal->spare_bytes)
            return take_range(choice, &choice->estimates[i]);
    }
    return false;
}

/* ---- Passes ---- */

/* The rows of one run are distinct, so what they have beyond the live rows has expired. Level 0 is
 * in no range, and is counted only when it is too large to be anything else. */
static bool is_mostly_expired(const struct reclaim_subject *subject) {
    uint64_t distinct = 0, expirable = 0, level0 = subject->survey.levels.bytes[0];
    for (size_t i = 0; i < subject->survey.range_count; i++) {
        distinct += subject->survey.ranges[i].run_bytes;
        expirable += subject->survey.ranges[i].expirable_bytes;
    }
    uint64_t live = subject->holder.live_bytes;
    return may_be_mostly_expired(&subject->holder) &&
           ((expirable && dwarfs_live_rows(distinct, live)) ||
            (dwarfs_live_rows(level0, live) && level0 / 8 > live));
}

static bool continue_pass(struct reclaim_choice *choice, struct reclaim_subject *subject) {
    struct reclaim_pass *pass = &subject->pass;
    if (!pass->active && is_mostly_expired(subject))
        *pass = (struct reclaim_pass){true, .level0_files = subject->survey.levels.level0_files};
    if (!pass->active)
        return false;
    if (pass->level0_files && merge_level0(choice, subject)) {
        pass->level0_files -= min_u64(pass->level0_files, choice->step.compaction.level0_files);
        return true;
    }
    pass->skipped |= pass->level0_files && subject->survey.levels.level0_files;
    pass->level0_files = 0;
    for (size_t i = 0; i < choice->estimate_count; i++) {
        const struct range_estimate *next = &choice->estimates[i];
        const struct surveyed_range *range = next->range;
        if (next->subject != subject || !entry_key_before(&pass->done, &range->last) ||
            !(range->newer_bytes || range->expirable_bytes))
            continue;
        bool halves = next->output_bytes <= range->bytes / 2;
        if (range->bytes <= choice->goal->room_bytes ||
            (halves && fits(choice->goal, range->bytes, next->output_bytes))) {
            pass->done = range->last;
            return take_range(choice, next);
        }
        pass->skipped = true;
    }
    *pass = (struct reclaim_pass){.skipped = pass->skipped};
    return false;
}

static bool pick(struct reclaim_choice *choice, struct reclaim_subject *subjects, size_t count) {
    const struct reclaim_goal *goal = choice->goal;
    struct reclaim_subject *working = subjects;
    bool heavy = goal->is_short && working->survey.levels.bytes[0] > bytes_of(working) / 8;
    if ((goal->empty_level0 || heavy) && merge_level0(choice, working))
        return true;
    if (goal->is_short && take_best_range(choice))
        return true;
    if (goal->is_exhausted && merge_level0(choice, working))
        return true;
    for (size_t i = 1; i < count && goal->is_short; i++) {
        uint64_t garbage = garbage_of(&subjects[i]);
        if (is_worth(garbage, bytes_of(&subjects[i]) - garbage, goal) &&
            merge_level0(choice, &subjects[i]))
            return true;
    }
    if (goal->is_exhausted && split_large_range(choice, working))
        return true;
    for (size_t i = 0; i < count; i++)
        if (continue_pass(choice, &subjects[i]))
            return true;
    return false;
}

embc_status pick_reclaim_step(struct reclaim_subject *subjects, size_t count,
                              const struct reclaim_goal *goal, struct reclaim_step *step,
                              embc_error *error) {
    struct reclaim_choice choice = {.goal = goal};
    embc_status status = estimate(&choice, subjects, count, error);
    if (status == EMBC_OK)
        pick(&choice, subjects, count);
    free(choice.estimates);
    *step = choice.step;
    return status;
}
