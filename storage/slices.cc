#include "storage/slices.h"

#include "storage/shape.h"

#include <algorithm>

namespace embc {
namespace {

constexpr uint64_t SLICES = 12;

class Partitioner final : public rocksdb::SstPartitioner {
  public:
    explicit Partitioner(std::vector<std::string> fences) : fences_(std::move(fences)) {}
    const char *Name() const override {
        return "embcache.fences";
    }
    rocksdb::PartitionerResult ShouldPartition(const rocksdb::PartitionerRequest &at) override {
        bool crossed = false;
        for (; next_ < fences_.size() && at.current_user_key->compare(fences_[next_]) >= 0; next_++)
            crossed |= at.prev_user_key->compare(fences_[next_]) < 0;
        rows_ = at.current_output_file_size < file_bytes_ ? 1 : rows_ + 1;
        file_bytes_ = at.current_output_file_size;
        return crossed || rows_ >= MOST_MERGED_ROWS ? rocksdb::kRequired : rocksdb::kNotRequired;
    }
    bool CanDoTrivialMove(const rocksdb::Slice &, const rocksdb::Slice &) override {
        return false;
    }

  private:
    std::vector<std::string> fences_;
    size_t next_ = 0;
    uint64_t rows_ = 0, file_bytes_ = 0; /* of the file being written */
};

} // namespace

void Fences::follow(const Levels &levels) {
    const auto &last = levels.back();
    std::lock_guard<std::mutex> guard(lock_);
    if (last.size <= level_bytes_ / 2 * 3 && level_bytes_ <= last.size / 2 * 3)
        return;
    level_bytes_ = last.size;
    keys_.clear();
    uint64_t before = 0;
    for (const auto &file : last.files) {
        if (before * SLICES >= (keys_.size() + 1) * last.size)
            keys_.push_back(file.smallestkey);
        before += file.size;
    }
}

std::unique_ptr<rocksdb::SstPartitioner>
Fences::CreatePartitioner(const rocksdb::SstPartitioner::Context &) const {
    std::lock_guard<std::mutex> guard(lock_);
    return std::make_unique<Partitioner>(keys_);
}

std::vector<MergeSlice> slices_of(const Levels &levels, unsigned first,
                                  const std::string &done_key) {
    std::vector<std::pair<const rocksdb::SstFileMetaData *, bool>> files;
    for (size_t level = first; level < levels.size(); level++)
        for (const auto &file : levels[level].files)
            files.emplace_back(&file, level + 1 < levels.size());
    std::sort(files.begin(), files.end(), [](const auto &a, const auto &b) {
        return a.first->smallestkey < b.first->smallestkey;
    });
    std::vector<MergeSlice> slices;
    std::string largest;
    for (auto [file, newer] : files) {
        if (file->smallestkey > largest)
            slices.emplace_back();
        largest = std::max(largest, file->largestkey);
        slices.back().files.push_back(file->name);
        slices.back().newer_bytes += newer ? file->size : 0;
        slices.back().last_key = largest;
    }
    auto next = std::find_if(slices.begin(), slices.end(),
                             [&](const auto &slice) { return slice.last_key > done_key; });
    std::rotate(slices.begin(), next, slices.end());
    return slices;
}

} // namespace embc
