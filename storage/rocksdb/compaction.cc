/* Carries out the compactions that storage/compaction_picker.c chooses, through CompactFiles().
 *
 * A bottommost compaction takes one key range at a time, round-robin, and frees each range's inputs
 * as it ends. So it needs little free disk, and the ranges never all have their most stale rows at
 * once. For such ranges to exist, every compaction ends its output files at the same few boundary
 * keys. The boundaries are only a hint, and are not stored: a file that crosses one just joins two
 * ranges into a larger one. */
#include "storage/rocksdb/database_internal.h"

#include "protocol/base/fault.h"
#include "storage/io/readahead.h"

#include <rocksdb/compaction_filter.h>
#include <rocksdb/perf_level.h>
#include <rocksdb/sst_partitioner.h>

#include <algorithm>
#include <cassert>

namespace embc {
namespace {

using rocksdb::Slice;

constexpr uint64_t KEY_RANGES = 12;

/* An output file is a 32nd of the database, within these bounds. So a key range has two or three
 * files in the bottommost level, and there are enough first keys to choose boundaries from. */
constexpr uint64_t OUTPUT_FILES = 32;
constexpr uint64_t SMALLEST_OUTPUT_BYTES = 256 << 10, LARGEST_OUTPUT_BYTES = 128 << 20;

/* ---- Dropping rows ---- */

/* Of the compaction that this thread is running. */
thread_local const watermarks *active_watermarks;
thread_local bool writes_bottommost;

/* Above the bottommost level, RocksDB turns a filtered row into a deletion, to hide its older
 * versions. Hash indexes list no deletions, so a point read would find one of those versions.
 * Expired rows are therefore dropped only in the bottommost level. The rows of a dropped table can
 * go at any level, because they are never read again. */
class ExpiryFilter final : public rocksdb::CompactionFilter {
  public:
    const char *Name() const override {
        return "embcache.expiry";
    }
    bool Filter(int, const Slice &key, const Slice &value, std::string *, bool *) const override {
        stored_row row = row_of(key, value);
        uint64_t watermark = watermarks_get(active_watermarks, row.table);
        return row.stamp < watermark && (writes_bottommost || watermark == WATERMARK_DROPPED);
    }
};

class ExpiryFilterFactory final : public rocksdb::CompactionFilterFactory {
  public:
    const char *Name() const override {
        return "embcache.expiry";
    }
    std::unique_ptr<rocksdb::CompactionFilter>
    CreateCompactionFilter(const rocksdb::CompactionFilter::Context &) override {
        return active_watermarks && active_watermarks->count ? std::make_unique<ExpiryFilter>()
                                                             : nullptr;
    }
};

/* ---- Key ranges ---- */

/* Ends an output file at each boundary, and after MOST_COMPACTED_ROWS rows. */
class Partitioner final : public rocksdb::SstPartitioner {
  public:
    explicit Partitioner(std::vector<std::string> boundaries)
        : boundaries_(std::move(boundaries)) {}
    const char *Name() const override {
        return "embcache.key_ranges";
    }
    rocksdb::PartitionerResult ShouldPartition(const rocksdb::PartitionerRequest &at) override {
        bool crossed = false;
        while (next_ < boundaries_.size() && at.current_user_key->compare(boundaries_[next_]) >= 0)
            crossed |= at.prev_user_key->compare(boundaries_[next_++]) < 0;
        /* RocksDB does not say when it begins a new file, but the size then falls. */
        rows_ = at.current_output_file_size < file_bytes_ ? 1 : rows_ + 1;
        file_bytes_ = at.current_output_file_size;
        return crossed || rows_ >= MOST_COMPACTED_ROWS ? rocksdb::kRequired : rocksdb::kNotRequired;
    }
    bool CanDoTrivialMove(const Slice &, const Slice &) override {
        return false;
    }

  private:
    std::vector<std::string> boundaries_;
    size_t next_ = 0;                    /* the first boundary that has not been reached */
    uint64_t rows_ = 0, file_bytes_ = 0; /* of the file that is being written */
};

/* Files from several levels, whose keys overlap those of no other range. */
struct KeyRange {
    std::vector<std::string> files;
    uint64_t newer_bytes = 0; /* in the files above the bottommost level */
    std::string last_key;
};

/* Groups the files of the levels from `first` on into ranges. They come in key order, beginning
 * with the first that ends after `done_key`, and wrapping around. */
std::vector<KeyRange> ranges_of(const Levels &levels, unsigned first, const std::string &done_key) {
    std::vector<std::pair<const rocksdb::SstFileMetaData *, bool>> files;
    for (size_t level = first; level < levels.size(); level++)
        for (const auto &file : levels[level].files)
            files.emplace_back(&file, level < BOTTOMMOST_LEVEL);
    std::sort(files.begin(), files.end(), [](const auto &a, const auto &b) {
        return a.first->smallestkey < b.first->smallestkey;
    });
    std::vector<KeyRange> ranges;
    std::string largest;
    for (auto [file, newer] : files) {
        if (file->smallestkey > largest)
            ranges.emplace_back();
        largest = std::max(largest, file->largestkey);
        ranges.back().files.push_back(file->name);
        ranges.back().newer_bytes += newer ? file->size : 0;
        ranges.back().last_key = largest;
    }
    auto next = std::find_if(ranges.begin(), ranges.end(),
                             [&](const auto &range) { return range.last_key > done_key; });
    std::rotate(ranges.begin(), next, ranges.end());
    return ranges;
}

} // namespace

/* The boundaries between a database's key ranges, and which range is next. */
class KeyRanges final : public rocksdb::SstPartitionerFactory {
  public:
    /* Chooses boundaries that split the bottommost level evenly, from the first keys of its files.
     * They then stay until that level has grown or shrunk by a factor of 1.5, because after a move
     * the existing files cross them, and one compaction has to take all keys. */
    void update_boundaries(const Level &bottommost) {
        std::lock_guard<std::mutex> guard(lock_);
        if (bottommost.size <= level_bytes_ / 2 * 3 && level_bytes_ <= bottommost.size / 2 * 3)
            return;
        level_bytes_ = bottommost.size;
        boundaries_.clear();
        uint64_t before = 0;
        for (const auto &file : bottommost.files) {
            if (before * KEY_RANGES >= (boundaries_.size() + 1) * bottommost.size)
                boundaries_.push_back(file.smallestkey);
            before += file.size;
        }
    }

    const char *Name() const override {
        return "embcache.key_ranges";
    }
    std::unique_ptr<rocksdb::SstPartitioner>
    CreatePartitioner(const rocksdb::SstPartitioner::Context &) const override {
        std::lock_guard<std::mutex> guard(lock_);
        return std::make_unique<Partitioner>(boundaries_);
    }

    /* The last key of the range that was compacted last. Only bottommost compactions use it, and
     * they run one at a time. */
    std::string done_key;

  private:
    mutable std::mutex lock_;
    std::vector<std::string> boundaries_;
    uint64_t level_bytes_ = 0; /* of the bottommost level when they were chosen */
};

void set_up_compaction(database *self) {
    self->key_ranges = std::make_shared<KeyRanges>();
    self->options.sst_partitioner_factory = self->key_ranges;
    self->options.compaction_filter_factory = std::make_shared<ExpiryFilterFactory>();
}

/* ---- Running a compaction ---- */

namespace {

std::vector<std::string> inputs_of(const Levels &levels, const compaction *job) {
    std::vector<std::string> all;
    const auto &newest_first = levels[0].files;
    assert(job->level0_files <= newest_first.size());
    for (unsigned i = 1; i <= job->level0_files; i++)
        all.push_back(newest_first[newest_first.size() - i].name);
    for (unsigned level = job->first; level < job->end; level++)
        for (const auto &file : levels[level].files)
            all.push_back(file.name);
    return all;
}

embc_status compact_files(database *self, const rocksdb::CompactionOptions &options,
                          const std::vector<std::string> &files, const compaction *job,
                          embc_error *error) {
    TRY(checked(self, self->db->CompactFiles(options, files, int(job->output)), error));
    TRY(publish_files(self, error));
    fault_point("compaction.installed");
    return EMBC_OK;
}

embc_status compact(database *self, const Levels &levels, const compaction *job,
                    embc_error *error) {
    uint64_t bytes = 0;
    for (const auto &level : levels)
        bytes += level.size;
    rocksdb::CompactionOptions options;
    options.compression = rocksdb::kNoCompression;
    options.output_file_size_limit =
        std::clamp(bytes / OUTPUT_FILES, SMALLEST_OUTPUT_BYTES, LARGEST_OUTPUT_BYTES);
    thread_io().likely_bytes = std::min(options.output_file_size_limit, job->input_bytes);
    if (job->level0_files)
        return compact_files(self, options, inputs_of(levels, job), job, error);
    uint64_t taken_bytes = 0;
    for (const auto &range : ranges_of(levels, job->first, self->key_ranges->done_key)) {
        /* A range with nothing newer is rewritten only if a watermark may drop rows from it. */
        if (range.newer_bytes || active_watermarks->count)
            TRY(compact_files(self, options, range.files, job, error));
        self->key_ranges->done_key = range.last_key;
        if ((taken_bytes += range.newer_bytes) > job->enough_bytes)
            break;
    }
    return EMBC_OK;
}

} // namespace
} // namespace embc

embc_status database_compact(database *self, const compaction *job, const watermarks *limits,
                             progress_hook progress, embc_error *error) {
    assert(job->first >= 1 && job->output >= 1 && job->output + 1 == job->end);
    assert(job->level0_files || job->output == BOTTOMMOST_LEVEL);
    embc::Levels levels = embc::levels_of(self);
    self->key_ranges->update_boundaries(levels[BOTTOMMOST_LEVEL]);
    unsigned sorted_runs = job->level0_files;
    for (unsigned level = job->first; level < job->end; level++)
        sorted_runs += !levels[level].files.empty();
    struct readahead *ahead =
        readahead_create(sst_registry_io(self->registry), sorted_runs, progress);
    if (!ahead)
        return FAIL_NO_MEMORY(error, "a compaction");
    rocksdb::SetPerfLevel(rocksdb::kDisable);
    embc::thread_io().clear_error();
    embc::active_watermarks = limits;
    embc::writes_bottommost = job->output == BOTTOMMOST_LEVEL;
    readahead_use(ahead);
    embc_status status = embc::compact(self, levels, job, error);
    readahead_use(nullptr);
    embc::active_watermarks = nullptr;
    readahead_destroy(ahead);
    return status;
}
