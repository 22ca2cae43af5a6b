/* Compacting one key range at a time needs little free disk, and frees each range's inputs as it
 * ends. Ranges are not stored, but follow from the files: every file that a bottommost compaction
 * writes is a range, and new runs are cut at the edges of about a dozen groups of them. So a range
 * that has grown falls apart again when it is compacted. */
#include "storage/rocksdb/key_ranges.h"

#include "protocol/base/memory.h"

#include <algorithm>

namespace embc {
namespace {

constexpr uint64_t GROUPS = 11, SMALLEST_GROUP_BYTES = 256 << 10;

using Files = std::vector<const LevelFile *>;

Files files_in(const Levels &levels, unsigned first, unsigned end) {
    Files files;
    for (unsigned level = first; level < end; level++)
        for (const auto &file : levels[level].files)
            files.push_back(&file);
    std::sort(files.begin(), files.end(),
              [](const auto *a, const auto *b) { return a->first_key < b->first_key; });
    return files;
}

/* `files` are sorted by their first keys. */
std::vector<KeyRange> overlapping(const Files &files, unsigned output) {
    std::vector<KeyRange> ranges;
    for (const auto *file : files) {
        if (ranges.empty() || file->first_key > ranges.back().last_key)
            ranges.push_back({{}, output, 0, 0, file->first_key, {}});
        KeyRange &range = ranges.back();
        range.files.push_back(file);
        range.bytes += file->size;
        range.newer_bytes += file->level < output ? file->size : 0;
        range.last_key = std::max(range.last_key, file->last_key);
    }
    return ranges;
}

void add_ranges(const Files &files, unsigned output, std::vector<KeyRange> *ranges) {
    for (auto &range : overlapping(files, output)) {
        unsigned avoided = LEVEL_COUNT;
        for (const auto *file : range.files)
            avoided = file->avoided ? std::min(avoided, file->level) : avoided;
        if (avoided == LEVEL_COUNT) {
            ranges->push_back(std::move(range));
            continue;
        }
        std::erase_if(range.files, [&](const auto *file) { return file->level >= avoided; });
        for (auto &above : overlapping(range.files, avoided - 1))
            ranges->push_back(std::move(above));
    }
}

uint32_t table_of(const std::string &key) {
    uint32_t table;
    memcpy(&table, key.data(), sizeof table);
    return be32toh(table);
}

/* By how many versions the watermarks of the file's tables are ahead of it. */
uint64_t unfiltered_for(const LevelFile *file, const watermarks *marks) {
    bool covered = watermarks_cover(marks, table_of(file->first_key), table_of(file->last_key));
    return covered ? marks->version - std::min(file->notes.filtered_at, marks->version) : 0;
}

surveyed_range summary_of(const KeyRange &range, const watermarks *marks) {
    surveyed_range summary = {{}, range.bytes, 0, range.newer_bytes, 0, 0};
    range.last_key.copy(summary.last.bytes, sizeof summary.last);
    uint64_t runs[LEVEL_COUNT] = {};
    for (const auto *file : range.files) {
        summary.run_bytes = std::max(summary.run_bytes, runs[file->level] += file->size);
        summary.unfiltered_for = std::max(summary.unfiltered_for, unfiltered_for(file, marks));
    }
    summary.expirable_bytes = may_expire(range, marks) ? summary.run_bytes : 0;
    return summary;
}

void measure(const Levels &levels, const std::vector<KeyRange> &ranges, level_sizes *sizes) {
    *sizes = {};
    sizes->level0_files = levels[0].files.size();
    sizes->first_avoided = LEVEL_COUNT;
    for (unsigned level = LEVEL_COUNT; level-- > 0;) {
        sizes->bytes[level] = levels[level].size;
        for (const auto &file : levels[level].files) {
            sizes->unreadable_file = file.notes.read_failures ? file.id : sizes->unreadable_file;
            sizes->first_avoided = file.avoided ? level : sizes->first_avoided;
        }
    }
    for (const auto &file : levels[0].files)
        sizes->largest_level0_file = std::max(sizes->largest_level0_file, file.size);
    sizes->stuck_bytes = level_bytes(sizes, 1, BOTTOMMOST_LEVEL);
    for (const auto &range : ranges) {
        sizes->largest_range = std::max(sizes->largest_range, range.bytes);
        sizes->stuck_bytes -= range.newer_bytes;
    }
}

} // namespace

std::vector<KeyRange> ranges_of(const Levels &levels, unsigned first, unsigned end) {
    std::vector<KeyRange> ranges;
    add_ranges(files_in(levels, first, end), end - 1, &ranges);
    return ranges;
}

/* A group is measured by its bottommost files, so that the edges stay while newer rows come. */
std::vector<std::string> boundaries_of(const Levels &levels) {
    std::vector<KeyRange> ranges = overlapping(files_in(levels, 1, LEVEL_COUNT), BOTTOMMOST_LEVEL);
    auto weight_of = [](const KeyRange &range) {
        return std::max(range.bytes - range.newer_bytes, range.bytes / 2);
    };
    uint64_t total = 0, group = 0;
    for (const auto &range : ranges)
        total += weight_of(range);
    std::vector<std::string> boundaries;
    for (const auto &range : ranges) {
        if (group &&
            group + weight_of(range) / 2 > std::max(total / GROUPS, SMALLEST_GROUP_BYTES)) {
            boundaries.push_back(range.first_key);
            group = 0;
        }
        group += weight_of(range);
    }
    return boundaries;
}

bool may_expire(const KeyRange &range, const watermarks *marks) {
    return range.output == BOTTOMMOST_LEVEL &&
           std::any_of(range.files.begin(), range.files.end(),
                       [&](const auto *file) { return unfiltered_for(file, marks) > 0; });
}

} // namespace embc

void database_level_sizes(database *self, level_sizes *out) {
    embc::Levels levels = embc::levels_of(self);
    embc::measure(levels, embc::ranges_of(levels, 1, LEVEL_COUNT), out);
}

embc_status database_survey(database *self, const watermarks *marks, survey *out,
                            embc_error *error) {
    embc::Levels levels = embc::levels_of(self);
    std::vector<embc::KeyRange> ranges = embc::ranges_of(levels, 1, LEVEL_COUNT);
    std::map<const embc::LevelFile *, int> range_of;
    *out = {};
    embc::measure(levels, ranges, &out->levels);
    size_t count = 0;
    for (const auto &level : levels)
        count += level.files.size();
    out->ranges = static_cast<surveyed_range *>(memory_new(ranges.size(), sizeof *out->ranges));
    out->files = static_cast<surveyed_file *>(memory_new(count, sizeof *out->files));
    if (!out->ranges || !out->files)
        return FAIL_NO_MEMORY(error, "the list of SST files");
    for (const auto &range : ranges) {
        for (const auto *file : range.files)
            range_of[file] = int(out->range_count);
        out->ranges[out->range_count++] = embc::summary_of(range, marks);
    }
    for (const auto &level : levels)
        for (auto file = level.files.rbegin(); file != level.files.rend(); ++file)
            out->files[out->file_count++] = {file->id, file->size,
                                             range_of.try_emplace(&*file, NO_RANGE).first->second};
    return EMBC_OK;
}
