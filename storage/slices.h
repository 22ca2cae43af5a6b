/* Full merges go round the keys a slice at a time, and free each slice's inputs as it ends, so they
 * need little spare disk. Merges end their files at the same few keys, the fences, which makes such
 * slices exist. Fences are a hint, and are not stored: files that cross one only make for a larger
 * slice. */
#ifndef EMBC_STORAGE_SLICES_H
#define EMBC_STORAGE_SLICES_H

#include <rocksdb/metadata.h>
#include <rocksdb/sst_partitioner.h>

#include <mutex>

namespace embc {

using Levels = std::vector<rocksdb::LevelMetaData>;

class Fences final : public rocksdb::SstPartitionerFactory {
  public:
    /* Chooses them among the first keys of the last level's files. They stay where they are until
     * its size has changed much. */
    void follow(const Levels &);

    const char *Name() const override {
        return "embcache.fences";
    }
    std::unique_ptr<rocksdb::SstPartitioner>
    CreatePartitioner(const rocksdb::SstPartitioner::Context &) const override;

  private:
    mutable std::mutex lock_;
    std::vector<std::string> keys_;
    uint64_t level_bytes_ = 0; /* when they were chosen */
};

struct MergeSlice {
    std::vector<std::string> files;
    uint64_t newer_bytes = 0; /* above the last level */
    std::string last_key;
};

/* The files of the levels from `first` on, in groups whose keys do not overlap. They begin
 * with the first that ends beyond `done_key`, and go round. */
std::vector<MergeSlice> slices_of(const Levels &, unsigned first, const std::string &done_key);

} // namespace embc
#endif
