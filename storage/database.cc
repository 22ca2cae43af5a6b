#include "storage/database.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "storage/file_system.h"
#include "storage/index_cache.h"
#include "storage/slices.h"

#include <rocksdb/compaction_filter.h>
#include <rocksdb/convenience.h>
#include <rocksdb/db.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/listener.h>
#include <rocksdb/perf_level.h>
#include <rocksdb/snapshot.h>
#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <endian.h>

using embc::trail;
using rocksdb::Slice;
using rocksdb::Status;

struct index_cache {
    std::shared_ptr<rocksdb::Cache> blocks;
    uint64_t budget_bytes = 0;
    std::mutex lock;
    uint64_t live_bytes = 0; /* of the indexes and filters of all open databases */
};

struct database {
    index_cache *cache;
    uint64_t index_bytes; /* its part of the cache's live_bytes */
    struct runs *runs;
    std::shared_ptr<embc::FileSystem> files;
    std::shared_ptr<embc::Fences> fences = std::make_shared<embc::Fences>();
    std::unique_ptr<rocksdb::Env> env;
    rocksdb::Options options;
    std::unique_ptr<rocksdb::DB> db;
};

struct database_cursor {
    database *source;
    struct readahead *ahead;
    std::unique_ptr<rocksdb::Iterator> rows;
    uint32_t table;
    bool given; /* the row that `rows` is at */
};

namespace {

constexpr size_t STAMP_BYTES = sizeof(uint64_t);
/* The first bounds the index that a merge builds in memory. */
constexpr uint64_t LARGEST_MERGED_BYTES = 128 << 20, SMALLEST_MERGED_BYTES = 256 << 10;
constexpr uint64_t SMALLEST_CACHE_BYTES = 4 << 20;
const char *const INCOMING = "/incoming.sst";

/* Big-endian, so that bytes sort as numbers do. A value is the stamp and then the row. */
struct Key {
    char bytes[12];
    Key() = default;
    Key(uint32_t table, uint64_t key) {
        table = htobe32(table);
        key = htobe64(key);
        memcpy(bytes, &table, 4);
        memcpy(bytes + 4, &key, 8);
    }
    Slice slice() const {
        return {bytes, sizeof bytes};
    }
};

stored_row row_of(const Slice &key, const Slice &value) {
    stored_row row = {};
    memcpy(&row.table, key.data(), 4);
    memcpy(&row.key, key.data() + 4, 8);
    memcpy(&row.stamp, value.data(), STAMP_BYTES);
    return {be32toh(row.table), uint32_t(value.size() - STAMP_BYTES), be64toh(row.key), row.stamp,
            value.data() + STAMP_BYTES};
}

std::string numbered(const char *before, uint64_t number, const char *after) {
    char name[64];
    snprintf(name, sizeof name, "%s%06" PRIu64 "%s", before, number, after);
    return name;
}

/* The file that a message of RocksDB's is about, by its name on disk. */
std::string culprit(database *self, const std::string &message) {
    size_t end = message.find(".sst");
    size_t start = end == std::string::npos ? end : message.rfind('/', end);
    if (start != std::string::npos)
        if (auto table = self->files->run_at(message.substr(start, end + 4 - start)))
            return run_path(table.get()).text;
    return trail().last_path;
}

embc_status failure(database *self, const Status &status, embc_error *error) {
    const embc_error &cause = trail().error;
    if (cause.status != EMBC_OK)
        return FAIL(error, cause.status, "%s", cause.message);
    std::string message = status.ToString();
    if (!status.IsCorruption() && !status.IsNotSupported() && !status.IsInvalidArgument())
        return FAIL(error, EMBC_IO, "RocksDB failed: %s", message.c_str());
    std::string path = culprit(self, message);
    message.resize(std::min(message.find(" in /"), message.size()));
    message.resize(message.find_last_not_of(' ') + 1);
    return FAIL(error, EMBC_CORRUPT, "%s is damaged (%s)", path.c_str(), message.c_str());
}

embc_status checked(database *self, const Status &status, embc_error *error) {
    return status.ok() ? EMBC_OK : failure(self, status, error);
}

class Silence final : public rocksdb::Logger {
  public:
    Silence() : Logger(rocksdb::InfoLogLevel::HEADER_LEVEL) {}
    using Logger::Logv;
    void Logv(const char *, va_list) override {}
};

/* A failed merge leaves its inputs as they were, and the manifest is in memory. So there is no
 * cause to stop, and RocksDB never has to resume, which 7.8 does wrongly after a full disk. */
class CarryOn final : public rocksdb::EventListener {
  public:
    void OnBackgroundError(rocksdb::BackgroundErrorReason, Status *error) override {
        *error = Status::OK();
    }
};

thread_local const floors *merge_floors;

class Expiry final : public rocksdb::CompactionFilter {
  public:
    explicit Expiry(const floors *limits) : floors_(limits) {}
    const char *Name() const override {
        return "embcache.expiry";
    }
    bool Filter(int, const Slice &key, const Slice &value, std::string *, bool *) const override {
        stored_row row = row_of(key, value);
        return row.stamp < floors_get(floors_, row.table);
    }

  private:
    const floors *floors_;
};

class ExpiryFactory final : public rocksdb::CompactionFilterFactory {
  public:
    const char *Name() const override {
        return "embcache.expiry";
    }
    std::unique_ptr<rocksdb::CompactionFilter>
    CreateCompactionFilter(const rocksdb::CompactionFilter::Context &) override {
        return merge_floors && merge_floors->count ? std::make_unique<Expiry>(merge_floors)
                                                   : nullptr;
    }
};

rocksdb::BlockBasedTableOptions table_options(index_cache *cache) {
    rocksdb::BlockBasedTableOptions table;
    table.format_version = 5;
    table.checksum = rocksdb::kXXH3;
    /* A read costs the disk no more than with one row, and a merge pays by the block. */
    table.block_size = 1024;
    table.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
    table.enable_index_compression = false;
    /* A read looks in a dozen runs, and each false hit costs it a trip to the disk. */
    table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(16));
    table.partition_filters = true;
    table.metadata_block_size = 16 << 10;
    table.block_cache = cache->blocks;
    table.cache_index_and_filter_blocks = true;
    table.pin_top_level_index_and_filter = true;
    return table;
}

rocksdb::Options options_for(index_cache *cache, rocksdb::Env *env) {
    rocksdb::Options options;
    options.env = env;
    options.create_if_missing = true;
    options.info_log = std::make_shared<Silence>();
    options.listeners.push_back(std::make_shared<CarryOn>());
    options.stats_dump_period_sec = options.stats_persist_period_sec = 0;
    options.max_file_opening_threads = 1;
    options.skip_stats_update_on_db_open = true;
    options.table_cache_numshardbits = 2;
    options.max_manifest_file_size = 128 << 10; /* each commit has a copy */
    options.writable_file_max_buffer_size = 64 << 10;
    options.write_buffer_size = 64 << 10; /* it stays empty */
    options.compression = rocksdb::kNoCompression;
    options.compaction_style = rocksdb::kCompactionStyleUniversal;
    options.disable_auto_compactions = true;
    options.num_levels = LEVELS;
    options.compaction_filter_factory = std::make_shared<ExpiryFactory>();
    options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table_options(cache)));
    return options;
}

Status read_ends(database *self) {
    rocksdb::BlockBasedTableOptions uncached;
    uncached.no_block_cache = true;
    rocksdb::Options options;
    options.env = self->env.get();
    options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(uncached));
    rocksdb::SstFileReader reader(options);
    Status status = reader.Open(INCOMING);
    if (!status.ok())
        return status;
    std::unique_ptr<rocksdb::Iterator> rows(reader.NewIterator(rocksdb::ReadOptions()));
    rows->SeekToFirst();
    if (rows->status().ok())
        rows->SeekToLast();
    return rows->status();
}

Status ingest(database *self) {
    /* RocksDB 7.8 aborts if it cannot read the last row of a file that it ingests, and takes the
     * file for empty if it cannot read the first. So we read those, and it is then given the same
     * bytes. */
    embc::Replay replay(self->files->run_at(INCOMING).get());
    Status status = read_ends(self);
    if (!status.ok())
        return status;
    rocksdb::IngestExternalFileOptions options;
    options.move_files = true;
    options.write_global_seqno = false; /* it would change a file that commits share */
    /* While there is a snapshot, a run goes to level 0 even if it overlaps nothing. */
    rocksdb::ManagedSnapshot snapshot(self->db.get());
    return self->db->IngestExternalFile({INCOMING}, options);
}

Status load(database *self, const image *from) {
    if (from->manifest.size) {
        std::string name = numbered("MANIFEST-", from->manifest_number, "");
        self->files->add_text(name,
                              {static_cast<char *>(from->manifest.data), from->manifest.size});
        self->files->add_text("CURRENT", name + "\n");
    }
    for (size_t i = 0; i < from->run_count; i++)
        if (from->runs[i].number)
            self->files->add_run(numbered("", from->runs[i].number, ".sst"), from->runs[i].run);
    rocksdb::DB *db = nullptr;
    Status status = rocksdb::DB::Open(self->options, "/rows", &db);
    self->db.reset(db);
    for (size_t i = 0; i < from->run_count && status.ok(); i++) {
        if (from->runs[i].number)
            continue;
        self->files->add_run(INCOMING, from->runs[i].run);
        status = ingest(self);
        fault_point("open.ingesting");
    }
    return status;
}

bool capture_file(database *self, const std::string &name, uint64_t manifest_bytes, image *into) {
    if (auto table = self->files->run_at(name))
        return image_add_run(into, table.get(), strtoull(name.c_str() + 1, nullptr, 10));
    if (sscanf(name.c_str(), "/MANIFEST-%" SCNu64, &into->manifest_number) != 1)
        return true;
    char *data = static_cast<char *>(memory_new(manifest_bytes, 1));
    if (data)
        into->manifest = {data, self->files->text_at(name).copy(data, manifest_bytes)};
    return data != nullptr;
}

embc::MergeSlice inputs_of(const embc::Levels &levels, const merge *job) {
    embc::MergeSlice all = {{}, true};
    const auto &newest_first = levels[0].files;
    for (unsigned i = 1; i <= job->new_runs; i++)
        all.files.push_back(newest_first[newest_first.size() - i].name);
    for (unsigned level = job->first; level < job->end; level++)
        for (const auto &file : levels[level].files)
            all.files.push_back(file.name);
    return all;
}

Status merge_slices(database *self, const embc::Levels &levels, const merge *job) {
    uint64_t bytes = 0;
    for (const auto &level : levels)
        bytes += level.size;
    rocksdb::CompactionOptions options;
    options.compression = rocksdb::kNoCompression;
    options.output_file_size_limit =
        std::clamp(bytes / 32, SMALLEST_MERGED_BYTES, LARGEST_MERGED_BYTES);
    auto slices =
        job->new_runs ? std::vector{inputs_of(levels, job)} : embc::slices_of(levels, job->first);
    Status status;
    for (size_t i = 0; i < slices.size() && status.ok(); i++) {
        if (slices[i].has_newer_rows || merge_floors->count)
            status = self->db->CompactFiles(options, slices[i].files, int(job->output));
        fault_point("merge.sliced");
    }
    return status;
}

/* A failed read counts even where RocksDB went on without it. */
embc_status after_reading(database *self, const Status &status, embc_error *error) {
    return status.ok() && trail().error.status == EMBC_OK ? EMBC_OK : failure(self, status, error);
}

/* RocksDB leaves the blocks of deleted files in the cache, which would so fill its whole budget
 * however small the store. Its size follows what is live instead. */
void resize_cache(database *self) {
    constexpr uint64_t OVERHEAD_PER_FILE = 2048;
    index_cache *cache = self->cache;
    std::lock_guard<std::mutex> guard(cache->lock);
    rocksdb::TablePropertiesCollection files;
    if (self->db && !self->db->GetPropertiesOfAllTables(&files).ok())
        return;
    cache->live_bytes -= self->index_bytes;
    self->index_bytes = 0;
    for (const auto &file : files)
        self->index_bytes += file.second->index_size + file.second->filter_size + OVERHEAD_PER_FILE;
    cache->live_bytes += self->index_bytes;
    cache->blocks->SetCapacity(
        std::min(cache->budget_bytes, SMALLEST_CACHE_BYTES + 3 * cache->live_bytes));
}

} // namespace

index_cache *index_cache_create(uint64_t bytes) {
    auto *cache = new index_cache;
    int shard_bits = bytes < SMALLEST_CACHE_BYTES ? 0 : 4;
    cache->blocks = std::make_shared<embc::IndexCache>(
        rocksdb::NewLRUCache(std::min(bytes, SMALLEST_CACHE_BYTES), shard_bits, false, 0.95));
    cache->budget_bytes = bytes;
    return cache;
}

void index_cache_destroy(index_cache *cache) {
    delete cache;
}

uint64_t index_cache_bytes(index_cache *cache) {
    return cache->blocks->GetUsage();
}

embc_status database_open(index_cache *cache, runs *shelf, const image *from, database **out,
                          embc_error *error) {
    for (size_t i = 0; i < from->run_count; i++)
        TRY(run_check_size(from->runs[i].run, error));
    auto self = std::make_unique<database>();
    self->cache = cache;
    self->runs = shelf;
    self->files = std::make_shared<embc::FileSystem>(shelf);
    self->env = rocksdb::NewCompositeEnv(self->files);
    self->options = options_for(cache, self->env.get());
    self->options.sst_partitioner_factory = self->fences;
    trail().clear();
    TRY(after_reading(self.get(), load(self.get(), from), error));
    resize_cache(self.get());
    *out = self.release();
    return EMBC_OK;
}

void database_stop(database *self) {
    rocksdb::CancelAllBackgroundWork(self->db.get(), false);
}

void database_close(database *self) {
    if (!self)
        return;
    self->db.reset();
    resize_cache(self);
    delete self;
}

embc_status database_capture(database *self, image *into, embc_error *error) {
    trail().clear();
    TRY(checked(self, self->db->DisableFileDeletions(), error));
    std::vector<std::string> names;
    uint64_t manifest_bytes = 0;
    embc_status status =
        checked(self, self->db->GetLiveFiles(names, &manifest_bytes, false), error);
    for (const auto &name : names)
        if (status == EMBC_OK && !capture_file(self, name, manifest_bytes, into))
            status = FAIL_NO_MEMORY(error, "a commit");
    self->db->EnableFileDeletions(false).PermitUncheckedError();
    return status;
}

embc_status database_add_run(database *self, const ordered *order, size_t count,
                             stored_row (*row_at)(void *, uint32_t), void *context, run **out,
                             embc_error *error) {
    trail().clear();
    Status status;
    {
        rocksdb::SstFileWriter writer(rocksdb::EnvOptions(self->options), self->options, nullptr,
                                      false);
        status = writer.Open(INCOMING);
        for (size_t i = 0; i < count && status.ok(); i++) {
            stored_row row = row_at(context, order[i].place);
            status = writer.Put(
                Key(row.table, row.key).slice(),
                {static_cast<const char *>(row.bytes) - STAMP_BYTES, row.size + STAMP_BYTES});
        }
        fault_point("writeback.writing");
        if (status.ok())
            status = writer.Finish();
    }
    auto table = self->files->run_at(INCOMING);
    fault_point("writeback.written");
    if (status.ok())
        status = ingest(self);
    embc_status result = checked(self, status, error);
    self->env->DeleteFile(INCOMING).PermitUncheckedError();
    resize_cache(self);
    *out = result == EMBC_OK ? run_hold(table.get()) : nullptr;
    return result;
}

embc_status database_read(database *self, const ordered *order, size_t count, row_read *rows,
                          embc_error *error) {
    Key keys[DATABASE_READ_ROWS];
    Slice slices[DATABASE_READ_ROWS];
    rocksdb::PinnableSlice values[DATABASE_READ_ROWS];
    Status statuses[DATABASE_READ_ROWS];
    for (size_t i = 0; i < count; i++) {
        keys[i] = Key(order[i].table, order[i].key);
        slices[i] = keys[i].slice();
    }
    /* RocksDB caches rows along with indexes, or neither. Rows have a cache of their own, so this
     * one is filled only while indexes are found to be missing from it. */
    rocksdb::ReadOptions options;
    options.fill_cache = trail().lone_reads != 0;
    rocksdb::SetPerfLevel(rocksdb::kDisable);
    trail().clear();
    self->db->MultiGet(options, self->db->DefaultColumnFamily(), count, slices, values, statuses,
                       true);
    TRY(after_reading(self, Status::OK(), error));
    for (size_t i = 0; i < count; i++) {
        row_read *row = &rows[order[i].place];
        if (statuses[i].IsNotFound())
            continue;
        TRY(checked(self, statuses[i], error));
        stored_row stored = row_of(slices[i], values[i]);
        if (stored.size != row->size)
            return FAIL(error, EMBC_CORRUPT, "a stored row has %u bytes, and its table's have %u",
                        stored.size, row->size);
        memcpy(row->bytes, stored.bytes, row->size);
        row->stamp = stored.stamp;
        row->found = true;
    }
    return EMBC_OK;
}

void database_shape(database *self, shape *out) {
    rocksdb::ColumnFamilyMetaData all;
    self->db->GetColumnFamilyMetaData(&all);
    out->new_runs = all.levels[0].files.size();
    for (unsigned level = 0; level < LEVELS; level++)
        out->bytes[level] = all.levels[level].size;
}

uint64_t database_table_bytes(database *self, uint32_t table) {
    Key first(table, 0), last(table, UINT64_MAX);
    rocksdb::Range range(first.slice(), last.slice());
    uint64_t bytes = 0;
    self->db->GetApproximateSizes(&range, 1, &bytes).PermitUncheckedError();
    return bytes;
}

embc_status database_merge(database *self, const merge *job, const floors *limits, progress report,
                           embc_error *error) {
    rocksdb::ColumnFamilyMetaData all;
    self->db->GetColumnFamilyMetaData(&all);
    self->fences->follow(all.levels);
    unsigned sorted_runs = job->new_runs;
    for (unsigned level = job->first; level < job->end; level++)
        sorted_runs += !all.levels[level].files.empty();
    struct readahead *ahead = readahead_create(runs_io(self->runs), sorted_runs, report);
    if (!ahead)
        return FAIL_NO_MEMORY(error, "a merge");
    rocksdb::SetPerfLevel(rocksdb::kDisable);
    trail().clear();
    merge_floors = limits;
    readahead_use(ahead);
    Status status = merge_slices(self, all.levels, job);
    readahead_use(nullptr);
    merge_floors = nullptr;
    readahead_destroy(ahead);
    resize_cache(self);
    return checked(self, status, error);
}

embc_status cursor_open(database *self, progress report, database_cursor **out, embc_error *error) {
    shape runs;
    database_shape(self, &runs);
    unsigned sorted_runs = runs.new_runs;
    for (unsigned level = 1; level < LEVELS; level++)
        sorted_runs += runs.bytes[level] != 0;
    struct readahead *ahead = readahead_create(runs_io(self->runs), sorted_runs, report);
    if (!ahead)
        return FAIL_NO_MEMORY(error, "a scan");
    rocksdb::ReadOptions options;
    options.fill_cache = false;
    *out = new database_cursor{self, ahead, {}, 0, false};
    (*out)->rows.reset(self->db->NewIterator(options));
    return EMBC_OK;
}

embc_status cursor_seek(database_cursor *cursor, uint32_t table, embc_error *error) {
    trail().clear();
    readahead_use(cursor->ahead);
    cursor->rows->Seek(Key(table, 0).slice());
    readahead_use(nullptr);
    cursor->table = table;
    cursor->given = false;
    return after_reading(cursor->source, cursor->rows->status(), error);
}

embc_status cursor_next(database_cursor *cursor, stored_row *row, embc_error *error) {
    rocksdb::Iterator &rows = *cursor->rows;
    trail().clear();
    if (cursor->given) {
        readahead_use(cursor->ahead);
        rows.Next();
        readahead_use(nullptr);
    }
    *row = rows.Valid() ? row_of(rows.key(), rows.value()) : stored_row{};
    cursor->given = rows.Valid() && row->table == cursor->table;
    if (!cursor->given)
        *row = {};
    return after_reading(cursor->source, rows.status(), error);
}

void cursor_close(database_cursor *cursor) {
    if (!cursor)
        return;
    readahead_destroy(cursor->ahead);
    delete cursor;
}
