#include "storage/rocksdb/options.h"

#include "storage/rocksdb/file_system.h"
#include "storage/rocksdb/levels.h"
#include "storage/sst/change_reader.h"
#include "storage/sst/sst_writer.h"
#include "storage/sst/table_tail.h"

#include <rocksdb/listener.h>
#include <rocksdb/table.h>

#include <climits>

namespace embc {
namespace {

using rocksdb::Slice;
using rocksdb::Status;

/* Stored in the properties of each SST file, so it is part of the format. */
const char *const COLLECTOR_NAME = "embcache.guide";

/* After a failure the file cannot be finished, so the number does not matter. */
uint64_t sequence_of(const Slice &key, const Slice &value) {
    ThreadIo &io = thread_io();
    uint64_t sequence = io.sequence;
    if (io.changes && io.error.status == EMBC_OK) {
        stored_row row = entry_row(key.data(), value.data(), value.size());
        change_reader_find(io.changes, row.table, row.key, &sequence, &io.error);
    }
    return sequence;
}

/* Adds each entry that RocksDB writes to the file's two indexes. RocksDB gives only the offset of
 * the entry's block, so the offset within the block is computed here. With the table options below,
 * an entry is three lengths as varints, its whole key, 8 bytes of sequence and its value. When a
 * block ends, its real size checks that computation, and a mismatch fails the file. */
class IndexCollector final : public rocksdb::TablePropertiesCollector {
  public:
    explicit IndexCollector(sst_writer *writer)
        : builder_(writer ? sst_writer_index(writer) : nullptr),
          changes_(writer ? sst_writer_changes(writer) : nullptr) {}

    Status AddUserKey(const Slice &key, const Slice &value, rocksdb::EntryType type,
                      rocksdb::SequenceNumber, uint64_t block_offset) override {
        if (!builder_) /* an anchor */
            return Status::OK();
        used_ += 3; /* a byte for each varint, and then the further bytes of the value's length */
        for (size_t rest = value.size() >> 7; rest; rest >>= 7)
            used_++;
        /* Only a key's first entry is indexed, which is its newest. Deletions are left out: they
         * come only from dropped tables, which are never read again. */
        if (memcmp(key.data(), &last_key_, sizeof last_key_) != 0 && type == rocksdb::kEntryPut) {
            entry_header header;
            memcpy(&header, value.data(), sizeof header);
            index_builder_add(builder_, reinterpret_cast<const entry_key *>(key.data()),
                              block_offset + used_, entry_fingerprint(header));
            change_builder_add(changes_, sequence_of(key, value));
        }
        memcpy(&last_key_, key.data(), sizeof last_key_);
        used_ += offsetof(entry_prefix, header) + value.size();
        return Status::OK();
    }

    void BlockAdd(uint64_t bytes, uint64_t, uint64_t) override {
        constexpr uint64_t RESTART_BYTES = 8; /* one restart offset, and their count */
        if (builder_ && bytes != used_ + RESTART_BYTES)
            builder_->error = EPROTO;
        used_ = 0;
    }

    Status Finish(rocksdb::UserCollectedProperties *properties) override {
        struct bytes index = builder_ ? change_builder_encode(changes_, builder_) : bytes{};
        if (index.size)
            (*properties)[CHANGE_PROPERTY].assign(static_cast<char *>(index.data), index.size);
        free(index.data);
        builder_ = nullptr; /* RocksDB 7 calls this again once the file is closed */
        return Status::OK();
    }
    rocksdb::UserCollectedProperties GetReadableProperties() const override {
        return {};
    }
    const char *Name() const override {
        return COLLECTOR_NAME;
    }

  private:
    index_builder *builder_;
    change_builder *changes_;
    uint64_t used_ = 0;       /* bytes of the current block */
    entry_key last_key_ = {}; /* tables count from 1, so no entry has this */
};

class IndexCollectorFactory final : public rocksdb::TablePropertiesCollectorFactory {
  public:
    /* RocksDB calls this just after it has created the file, on the same thread. */
    rocksdb::TablePropertiesCollector *CreateTablePropertiesCollector(Context) override {
        return new IndexCollector(thread_io().writer);
    }
    const char *Name() const override {
        return COLLECTOR_NAME;
    }
};

class SilentLogger final : public rocksdb::Logger {
  public:
    SilentLogger() : Logger(rocksdb::InfoLogLevel::HEADER_LEVEL) {}
    using Logger::Logv;
    void Logv(const char *, va_list) override {}
};

/* After a failed compaction, RocksDB would refuse all writes until it is resumed, and 7.8 resumes
 * wrongly after a full disk. There is no need to stop: the compaction's inputs are intact, and the
 * MANIFEST is in memory, where no disk fault can reach it. */
class BackgroundErrorIgnorer final : public rocksdb::EventListener {
  public:
    void OnBackgroundError(rocksdb::BackgroundErrorReason, Status *error) override {
        *error = Status::OK();
    }
};

/* RocksDB reads an SST file only from front to back, so it needs no filter and no block cache, and
 * blocks can be large. With a two-level block index, it keeps only the upper level in RAM. Keys are
 * stored whole, so that a point read can check an entry without the ones before it. */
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
    options->table_properties_collector_factories = {std::make_shared<IndexCollectorFactory>()};
    options->compression = rocksdb::kNoCompression;
    options->writable_file_max_buffer_size = 4 << 10; /* a block is larger, so is not copied */
}

} // namespace

/* Before 8.7, an iterator that looks for range deletions leaves out the rest of a level, with no
 * error, when the first block of a file is damaged. We write no range deletions. */
rocksdb::ReadOptions read_options() {
    rocksdb::ReadOptions options;
    options.ignore_range_deletions = true;
    return options;
}

rocksdb::Options options_for(rocksdb::Env *env) {
    rocksdb::Options options;
    options.env = env;
    options.create_if_missing = true;
    options.info_log = std::make_shared<SilentLogger>();
    options.listeners.push_back(std::make_shared<BackgroundErrorIgnorer>());
    options.stats_dump_period_sec = options.stats_persist_period_sec = 0;
    /* RocksDB's minimum. The files that a compaction or a cursor is reading stay open as well. */
    options.max_open_files = 20;
    options.max_file_opening_threads = 1;
    options.skip_stats_update_on_db_open = true;
    options.table_cache_numshardbits = 0;
    options.max_manifest_file_size = 128 << 10; /* small, since each commit has a copy */
    options.write_buffer_size = 64 << 10;       /* the memtable holds one anchor at most */
    options.avoid_flush_during_shutdown = true;
    options.compaction_style = rocksdb::kCompactionStyleUniversal;
    options.disable_auto_compactions = true;
    options.num_levels = LEVEL_COUNT;
    set_table_options(&options);
    return options;
}

} // namespace embc
