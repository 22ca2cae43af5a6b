#include "storage/tables.h"

#include "storage/file_system.h"

#include <rocksdb/table.h>

#include <climits>

namespace embc {
namespace {

using rocksdb::Slice;
using rocksdb::Status;

/* RocksDB tells where each entry's block begins. In a block, an entry is three lengths as varints,
 * its whole key, 8 bytes of sequence and its value. The block's size then proves our sums. */
class Surveyor final : public rocksdb::TablePropertiesCollector {
  public:
    explicit Surveyor(guide_draft *draft) : draft_(draft) {}

    Status AddUserKey(const Slice &key, const Slice &value, rocksdb::EntryType type,
                      rocksdb::SequenceNumber, uint64_t block_offset) override {
        used_ += 3;
        for (size_t rest = value.size() >> 7; rest; rest >>= 7)
            used_++;
        /* The newest version comes first. A deletion hides nothing that may still be asked for. */
        if (key != last_key_ && type == rocksdb::kEntryPut) {
            entry_head head;
            memcpy(&head, value.data(), sizeof head);
            guide_draft_add(draft_, reinterpret_cast<const entry_key *>(key.data()),
                            block_offset + used_, entry_proof(head));
        }
        last_key_.assign(key.data(), key.size());
        used_ += offsetof(entry_start, head) + value.size();
        return Status::OK();
    }

    void BlockAdd(uint64_t bytes, uint64_t, uint64_t) override {
        constexpr uint64_t RESTART_BYTES = 8;
        if (bytes != used_ + RESTART_BYTES)
            draft_->error = EPROTO;
        used_ = 0;
    }

    Status Finish(rocksdb::UserCollectedProperties *) override {
        return Status::OK();
    }
    rocksdb::UserCollectedProperties GetReadableProperties() const override {
        return {};
    }
    const char *Name() const override {
        return "embcache.guide";
    }

  private:
    guide_draft *draft_;
    uint64_t used_ = 0; /* of the block */
    std::string last_key_;
};

class Surveyors final : public rocksdb::TablePropertiesCollectorFactory {
  public:
    /* It is asked for just after its file is made, by the same thread. */
    rocksdb::TablePropertiesCollector *CreateTablePropertiesCollector(Context) override {
        return new Surveyor(trail().draft);
    }
    const char *Name() const override {
        return "embcache.guide";
    }
};

} // namespace

/* RocksDB reads a run only from front to back, so it needs no filter and no cache, and its blocks
 * can be large. Of an index in two levels, it keeps only the upper in RAM. */
void set_table_options(rocksdb::Options *options) {
    rocksdb::BlockBasedTableOptions table;
    table.format_version = 5;
    table.checksum = rocksdb::kXXH3;
    table.block_size = 32 << 10;
    table.use_delta_encoding = false;
    table.block_restart_interval = INT_MAX;
    table.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
    table.enable_index_compression = false;
    table.no_block_cache = true;
    options->table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
    options->table_properties_collector_factories = {std::make_shared<Surveyors>()};
    options->compression = rocksdb::kNoCompression;
    options->writable_file_max_buffer_size = 4 << 10; /* blocks go past it, uncopied */
}

} // namespace embc
