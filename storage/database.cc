#include "storage/database.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "storage/file_system.h"
#include "storage/slices.h"
#include "storage/tables.h"

#include <rocksdb/compaction_filter.h>
#include <rocksdb/convenience.h>
#include <rocksdb/db.h>
#include <rocksdb/listener.h>
#include <rocksdb/perf_level.h>
#include <rocksdb/snapshot.h>
#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>

using embc::trail;
using rocksdb::Slice;
using rocksdb::Status;

struct database {
    struct finder *finder;
    std::mutex finder_lock;
    std::string merged_key; /* how far the full merges have come */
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

constexpr uint64_t LARGEST_MERGED_BYTES = 128 << 20, SMALLEST_MERGED_BYTES = 256 << 10;
const char *const INCOMING = "/incoming.sst";

Slice slice_of(const entry_key &key) {
    return {key.bytes, sizeof key.bytes};
}

stored_row row_of(const Slice &key, const Slice &value) {
    return entry_row(key.data(), value.data(), value.size());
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
thread_local bool merge_is_last;

/* Above the last level, RocksDB would leave a deletion to hide the older versions of an expired
 * row. Guides list no deletions, so there the row stays. A dropped table is never read again. */
class Expiry final : public rocksdb::CompactionFilter {
  public:
    const char *Name() const override {
        return "embcache.expiry";
    }
    bool Filter(int, const Slice &key, const Slice &value, std::string *, bool *) const override {
        stored_row row = row_of(key, value);
        uint64_t floor = floors_get(merge_floors, row.table);
        return row.stamp < floor && (merge_is_last || floor == UINT64_MAX);
    }
};

class ExpiryFactory final : public rocksdb::CompactionFilterFactory {
  public:
    const char *Name() const override {
        return "embcache.expiry";
    }
    std::unique_ptr<rocksdb::CompactionFilter>
    CreateCompactionFilter(const rocksdb::CompactionFilter::Context &) override {
        return merge_floors && merge_floors->count ? std::make_unique<Expiry>() : nullptr;
    }
};

rocksdb::Options options_for(rocksdb::Env *env) {
    rocksdb::Options options;
    options.env = env;
    options.create_if_missing = true;
    options.info_log = std::make_shared<Silence>();
    options.listeners.push_back(std::make_shared<CarryOn>());
    options.stats_dump_period_sec = options.stats_persist_period_sec = 0;
    options.max_open_files = 20; /* the least, beside those that a merge or a cursor is in */
    options.max_file_opening_threads = 1;
    options.skip_stats_update_on_db_open = true;
    options.table_cache_numshardbits = 0;
    options.max_manifest_file_size = 128 << 10; /* each commit has a copy */
    options.write_buffer_size = 64 << 10;       /* it stays empty */
    options.compaction_style = rocksdb::kCompactionStyleUniversal;
    options.disable_auto_compactions = true;
    options.num_levels = LEVELS;
    options.compaction_filter_factory = std::make_shared<ExpiryFactory>();
    embc::set_table_options(&options);
    return options;
}

Status read_ends(database *self) {
    rocksdb::SstFileReader reader(self->options);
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

std::vector<std::string> inputs_of(const embc::Levels &levels, const merge *job) {
    std::vector<std::string> all;
    const auto &newest_first = levels[0].files;
    for (unsigned i = 1; i <= job->new_runs; i++)
        all.push_back(newest_first[newest_first.size() - i].name);
    for (unsigned level = job->first; level < job->end; level++)
        for (const auto &file : levels[level].files)
            all.push_back(file.name);
    return all;
}

/* False if a merge has just deleted one. `holds` keeps the runs meanwhile. */
bool list_runs(database *self, std::vector<listed_run> &runs,
               std::vector<std::shared_ptr<run>> &holds) {
    rocksdb::ColumnFamilyMetaData all;
    self->db->GetColumnFamilyMetaData(&all);
    runs.clear();
    uint32_t layers = 0;
    for (const auto &level : all.levels) {
        for (const auto &file : level.files) {
            layers += level.level == 0 || &file == level.files.data();
            listed_run listed = {
                holds.emplace_back(self->files->run_at(file.name)).get(), layers - 1, {}, {}};
            if (!listed.run)
                return false;
            file.smallestkey.copy(listed.first.bytes, sizeof listed.first);
            file.largestkey.copy(listed.last.bytes, sizeof listed.last);
            runs.push_back(listed);
        }
    }
    return true;
}

/* Until this has worked, reads go to the earlier runs, which stay. */
embc_status tell_finder(database *self, embc_error *error) {
    if (!self->finder)
        return EMBC_OK;
    std::vector<listed_run> runs;
    std::vector<std::shared_ptr<run>> holds;
    std::lock_guard<std::mutex> guard(self->finder_lock);
    while (!list_runs(self, runs, holds)) {
    }
    return finder_follow(self->finder, runs.data(), runs.size(), error);
}

embc_status merge_files(database *self, const rocksdb::CompactionOptions &options,
                        const std::vector<std::string> &files, const merge *job,
                        embc_error *error) {
    TRY(checked(self, self->db->CompactFiles(options, files, int(job->output)), error));
    TRY(tell_finder(self, error));
    fault_point("merge.sliced");
    return EMBC_OK;
}

embc_status merge_slices(database *self, const embc::Levels &levels, const merge *job,
                         embc_error *error) {
    uint64_t bytes = 0;
    for (const auto &level : levels)
        bytes += level.size;
    rocksdb::CompactionOptions options;
    options.compression = rocksdb::kNoCompression;
    options.output_file_size_limit =
        std::clamp(bytes / 32, SMALLEST_MERGED_BYTES, LARGEST_MERGED_BYTES);
    trail().likely_bytes = std::min(options.output_file_size_limit, job->input_bytes);
    if (job->new_runs)
        return merge_files(self, options, inputs_of(levels, job), job, error);
    uint64_t taken_bytes = 0;
    for (const auto &slice : embc::slices_of(levels, job->first, self->merged_key)) {
        if (slice.newer_bytes || merge_floors->count)
            TRY(merge_files(self, options, slice.files, job, error));
        self->merged_key = slice.last_key;
        if ((taken_bytes += slice.newer_bytes) > job->enough_bytes)
            break;
    }
    return EMBC_OK;
}

/* A failed read counts even where RocksDB went on without it. */
embc_status after_reading(database *self, const Status &status, embc_error *error) {
    return status.ok() && trail().error.status == EMBC_OK ? EMBC_OK : failure(self, status, error);
}

} // namespace

embc_status database_open(runs *shelf, const image *from, finder *told, database **out,
                          embc_error *error) {
    for (size_t i = 0; i < from->run_count; i++)
        TRY(run_check_size(from->runs[i].run, error));
    auto self = std::make_unique<database>();
    self->finder = told;
    self->runs = shelf;
    self->files = std::make_shared<embc::FileSystem>(shelf);
    self->env = rocksdb::NewCompositeEnv(self->files);
    self->options = options_for(self->env.get());
    self->options.sst_partitioner_factory = self->fences;
    trail().clear();
    TRY(after_reading(self.get(), load(self.get(), from), error));
    TRY(tell_finder(self.get(), error));
    *out = self.release();
    return EMBC_OK;
}

void database_stop(database *self) {
    rocksdb::CancelAllBackgroundWork(self->db.get(), false);
}

void database_close(database *self) {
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

embc_status database_add_run(database *self, size_t count, uint64_t bytes,
                             stored_row (*row_at)(void *, size_t), void *context, run **out,
                             embc_error *error) {
    trail().clear();
    trail().likely_bytes = bytes;
    Status status;
    {
        rocksdb::SstFileWriter writer(rocksdb::EnvOptions(self->options), self->options, nullptr,
                                      false);
        status = writer.Open(INCOMING);
        std::string value;
        for (size_t i = 0; i < count && status.ok(); i++) {
            stored_row row = row_at(context, i);
            entry_head head = entry_head_of(&row);
            value.assign(reinterpret_cast<char *>(&head), sizeof head);
            value.append(static_cast<const char *>(row.bytes), row.size);
            status = writer.Put(slice_of(entry_key_of(row.table, row.key)), value);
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
    if (result == EMBC_OK)
        result = tell_finder(self, error);
    *out = result == EMBC_OK ? run_hold(table.get()) : nullptr;
    return result;
}

void database_shape(database *self, shape *out) {
    rocksdb::ColumnFamilyMetaData all;
    self->db->GetColumnFamilyMetaData(&all);
    out->new_runs = all.levels[0].files.size();
    for (unsigned level = 0; level < LEVELS; level++)
        out->bytes[level] = all.levels[level].size;
}

uint64_t database_table_bytes(database *self, uint32_t table) {
    entry_key first = entry_key_of(table, 0), last = entry_key_of(table, UINT64_MAX);
    rocksdb::Range range(slice_of(first), slice_of(last));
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
    merge_is_last = job->output == LAST_LEVEL;
    readahead_use(ahead);
    embc_status status = merge_slices(self, all.levels, job, error);
    readahead_use(nullptr);
    merge_floors = nullptr;
    readahead_destroy(ahead);
    return status;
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
    *out = new database_cursor{self, ahead, {}, 0, false};
    (*out)->rows.reset(self->db->NewIterator(rocksdb::ReadOptions()));
    return EMBC_OK;
}

embc_status cursor_seek(database_cursor *cursor, uint32_t table, embc_error *error) {
    trail().clear();
    readahead_use(cursor->ahead);
    cursor->rows->Seek(slice_of(entry_key_of(table, 0)));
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
