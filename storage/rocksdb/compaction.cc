/* Carries out the compactions that storage chooses, through CompactFiles(). One that takes nothing
 * from level 0 goes through the key ranges in turn. */
#include "storage/rocksdb/key_ranges.h"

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

/* An output file is a 32nd of the database, within these bounds. So a key range has two or three
 * files in the bottommost level. */
constexpr uint64_t OUTPUT_FILES = 32;
constexpr uint64_t SMALLEST_OUTPUT_BYTES = 256 << 10, LARGEST_OUTPUT_BYTES = 128 << 20;

/* ---- Dropping rows ---- */

/* Of the compaction that this thread is running. */
thread_local const watermarks *active_watermarks;
thread_local bool writes_bottommost;
thread_local std::vector<std::string> active_boundaries;

/* Above the bottommost level, RocksDB turns a filtered row into a deletion, to hide its older
 * versions. Hash indexes list no deletions, so a point read would find one of those versions.
 * Dead entries are therefore dropped only in the bottommost level. The rows of a dropped table can
 * go at any level, because they are never read again, and are skipped without being read. */
class ExpiryFilter final : public rocksdb::CompactionFilter {
  public:
    const char *Name() const override {
        return "embcache.expiry";
    }
    Decision FilterV2(int, const Slice &key, ValueType, const Slice &value, std::string *,
                      std::string *skip_until) const override {
        stored_row row = row_of(key, value);
        const expiry *limits = watermarks_get(active_watermarks, row.table);
        if (is_dropped(limits) && row.table < UINT32_MAX) {
            skip_until->assign(entry_key_of(row.table + 1, 0).bytes, sizeof(entry_key));
            return Decision::kRemoveAndSkipUntil;
        }
        return writes_bottommost && entry_is_dead(limits, &row) ? Decision::kRemove
                                                                : Decision::kKeep;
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

/* ---- Ending output files ---- */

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

class PartitionerFactory final : public rocksdb::SstPartitionerFactory {
  public:
    const char *Name() const override {
        return "embcache.key_ranges";
    }
    std::unique_ptr<rocksdb::SstPartitioner>
    CreatePartitioner(const rocksdb::SstPartitioner::Context &) const override {
        return std::make_unique<Partitioner>(active_boundaries);
    }
};

/* ---- Running a compaction ---- */

std::vector<const LevelFile *> inputs_of(const Levels &levels, const compaction *job) {
    std::vector<const LevelFile *> all;
    const auto &newest_first = levels[0].files;
    assert(job->level0_files <= newest_first.size());
    for (unsigned i = job->level0_files; i >= 1; i--)
        all.push_back(&newest_first[newest_first.size() - i]);
    for (unsigned level = job->first; level < job->end; level++)
        for (const auto &file : levels[level].files)
            all.push_back(&file);
    return all;
}

void note_unreadable(database *self, const std::vector<std::string> &inputs,
                     const embc_error *error) {
    for (const auto &name : inputs) {
        auto sst = self->files->sst_at(name);
        if (sst && error->status != EMBC_NO_MEMORY &&
            strstr(error->message, sst_file_path(sst.get()).text))
            sst_file_note_read_failure(sst.get());
    }
}

embc_status compact_files(database *self, const rocksdb::CompactionOptions &options,
                          const std::vector<const LevelFile *> &files, unsigned level,
                          embc_error *error) {
    std::vector<std::string> inputs, outputs;
    inputs.reserve(files.size());
    for (const auto *file : files)
        inputs.push_back(file->name);
    writes_bottommost = level == BOTTOMMOST_LEVEL;
    rocksdb::Status status;
    {
        Changes changes(self, files, 0);
        if (!(thread_io().changes = changes.reader()))
            return FAIL_NO_MEMORY(error, "a compaction");
        status = self->db->CompactFiles(options, inputs, int(level), -1, &outputs);
        thread_io().changes = nullptr;
    }
    if (checked(self, status, error) != EMBC_OK) {
        note_unreadable(self, inputs, error);
        return error->status;
    }
    for (const auto &name : outputs)
        if (auto sst = self->files->sst_at(name); sst && writes_bottommost)
            sst_file_note_filtered(sst.get(), active_watermarks->version);
    TRY(publish_files(self, error));
    fault_point("compaction.installed");
    return EMBC_OK;
}

embc_status compact_ranges(database *self, const rocksdb::CompactionOptions &options,
                           const Levels &levels, const compaction *job, embc_error *error) {
    std::vector<KeyRange> ranges = ranges_of(levels, job->first, job->end);
    if (job->only_key) {
        std::string key(job->only_key->bytes, sizeof *job->only_key);
        for (const auto &range : ranges)
            if (range.last_key >= key)
                return compact_files(self, options, range.files, range.output, error);
        return EMBC_OK;
    }
    auto next = std::find_if(ranges.begin(), ranges.end(),
                             [&](const auto &range) { return range.last_key > self->done_key; });
    std::rotate(ranges.begin(), next, ranges.end());
    uint64_t newer_bytes = 0, bytes = 0;
    for (const auto &range : ranges) {
        if (!range.newer_bytes && !may_expire(range, active_watermarks))
            continue;
        if (bytes && (self->hurried || newer_bytes > job->enough_bytes ||
                      bytes + range.bytes > job->most_bytes))
            break;
        self->done_key = range.last_key;
        TRY(compact_files(self, options, range.files, range.output, error));
        newer_bytes += range.newer_bytes;
        bytes += range.bytes;
    }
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
    active_boundaries.clear();
    if (job->output != BOTTOMMOST_LEVEL)
        active_boundaries = boundaries_of(levels);
    return job->level0_files
               ? compact_files(self, options, inputs_of(levels, job), job->output, error)
               : compact_ranges(self, options, levels, job, error);
}

} // namespace

void set_up_compaction(database *self) {
    self->options.sst_partitioner_factory = std::make_shared<PartitionerFactory>();
    self->options.compaction_filter_factory = std::make_shared<ExpiryFilterFactory>();
}

} // namespace embc

void database_hurry(database *self, bool hurried) {
    self->hurried = hurried;
}

embc_status database_compact(database *self, const compaction *job, const watermarks *limits,
                             progress_hook progress, embc_error *error) {
    assert(job->first >= 1 && job->output >= 1 && job->output + 1 == job->end);
    embc::Levels levels = embc::levels_of(self);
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
    readahead_use(ahead);
    embc_status status = embc::compact(self, levels, job, error);
    readahead_use(nullptr);
    embc::active_watermarks = nullptr;
    readahead_destroy(ahead);
    return status;
}
