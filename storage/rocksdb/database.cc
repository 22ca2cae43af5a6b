#include "storage/rocksdb/database_internal.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/io/readahead.h"
#include "storage/rocksdb/options.h"
#include "storage/sst/point_reader.h"
#include "storage/sst/sst_check.h"

#include <rocksdb/convenience.h>
#include <rocksdb/snapshot.h>
#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>

#include <algorithm>
#include <cinttypes>

using embc::checked;
using embc::publish_files;
using embc::row_of;
using embc::thread_io;
using rocksdb::Slice;
using rocksdb::Status;

struct database_cursor {
    database *source;
    struct readahead *ahead;
    std::unique_ptr<rocksdb::Iterator> rows;
    uint32_t table;
    bool returned; /* the caller has had the row that `rows` is at */
};

namespace {

/* The name that RocksDB sees for the file that is about to be ingested. */
const char *const INCOMING = "/incoming.sst";

Slice slice_of(const entry_key &key) {
    return {key.bytes, sizeof key.bytes};
}

std::string numbered(const char *before, uint64_t number, const char *after) {
    char name[64];
    snprintf(name, sizeof name, "%s%06" PRIu64 "%s", before, number, after);
    return name;
}

/* The real path of the file that a message of RocksDB's names, or else of the file last read. */
std::string file_named_in(database *self, const std::string &message) {
    size_t end = message.find(".sst");
    size_t start = end == std::string::npos ? end : message.rfind('/', end);
    if (start != std::string::npos)
        if (auto sst = self->files->sst_at(message.substr(start, end + 4 - start)))
            return sst_file_path(sst.get()).text;
    return thread_io().last_path;
}

/* If one of our own file operations has failed, that is the cause, whatever RocksDB made of it. */
embc_status failure(database *self, const Status &status, embc_error *error) {
    const embc_error &cause = thread_io().error;
    if (cause.status != EMBC_OK)
        return FAIL(error, cause.status, "%s", cause.message);
    std::string message = status.ToString();
    if (!status.IsCorruption() && !status.IsNotSupported() && !status.IsInvalidArgument())
        return FAIL(error, EMBC_IO, "RocksDB failed: %s", message.c_str());
    std::string path = file_named_in(self, message);
    message.resize(std::min(message.find(" in /"), message.size()));
    message.resize(message.find_last_not_of(' ') + 1);
    return FAIL(error, EMBC_CORRUPT, "%s is damaged (%s)", path.c_str(), message.c_str());
}

Status read_first_and_last_rows(database *self, rocksdb::WriteBatch *first) {
    rocksdb::SstFileReader reader(self->options);
    Status status = reader.Open(INCOMING);
    if (!status.ok())
        return status;
    std::unique_ptr<rocksdb::Iterator> rows(reader.NewIterator(embc::read_options()));
    rows->SeekToFirst();
    if (rows->Valid()) {
        status = first->Put(rows->key(), rows->value());
        rows->SeekToLast();
    }
    return status.ok() ? rows->status() : status;
}

/* The compaction picker needs each new file in level 0, but RocksDB puts it in the lowest level
 * above which it overlaps nothing. RocksDB 7 does not while a snapshot of its own exists. Later
 * releases have no such switch, so the file's first row goes into the memtable beforehand. The
 * ingestion flushes that to level 0, and then overlaps it. This table of one row is an anchor. It
 * stays in memory, and the file hides it from every reader. */
Status ingest(database *self) {
    bool on_top = self->options.compaction_style != rocksdb::kCompactionStyleLevel;
    /* RocksDB 7.8 aborts if it cannot read the last row of a file that it ingests, and takes the
     * file for empty if it cannot read the first. So we read both first, where an error is safe,
     * and its own reads are then served from a copy of those bytes. */
    embc::ReadReplay replay(self->files->sst_at(INCOMING).get());
    rocksdb::WriteBatch anchor;
    Status status = read_first_and_last_rows(self, &anchor);
    if (status.ok() && on_top && ROCKSDB_MAJOR > 7) {
        rocksdb::WriteOptions unlogged;
        unlogged.disableWAL = true;
        status = self->db->Write(unlogged, &anchor);
    }
    if (!status.ok())
        return status;
    rocksdb::IngestExternalFileOptions options;
    options.move_files = true;
    options.write_global_seqno = false; /* it would change a file that commits share */
    rocksdb::ManagedSnapshot snapshot(self->db.get());
    return self->db->IngestExternalFile({INCOMING}, options);
}

Status open_rocksdb(database *self) {
#if ROCKSDB_MAJOR >= 11
    return rocksdb::DB::Open(self->options, "/rows", &self->db);
#else
    rocksdb::DB *db = nullptr;
    Status status = rocksdb::DB::Open(self->options, "/rows", &db);
    self->db.reset(db);
    return status;
#endif
}

void enable_file_deletions(database *self) {
#if ROCKSDB_MAJOR >= 9
    self->db->EnableFileDeletions().PermitUncheckedError();
#else
    self->db->EnableFileDeletions(false).PermitUncheckedError();
#endif
}

Status load(database *self, const live_files *from) {
    if (from->manifest.size) {
        std::string name = numbered("MANIFEST-", from->manifest_number, "");
        self->files->add_memory_file(
            name, {static_cast<char *>(from->manifest.data), from->manifest.size});
        self->files->add_memory_file("CURRENT", name + "\n");
    }
    for (size_t i = 0; i < from->count; i++)
        if (from->items[i].number != NOT_IN_MANIFEST)
            self->files->add_sst(numbered("", from->items[i].number, ".sst"), from->items[i].sst);
    Status status = open_rocksdb(self);
    for (size_t i = 0; i < from->count && status.ok(); i++) {
        if (from->items[i].number != NOT_IN_MANIFEST)
            continue;
        self->files->add_sst(INCOMING, from->items[i].sst);
        status = ingest(self);
        fault_point("open.ingesting");
    }
    return status;
}

/* Adds one of RocksDB's live files, if it is an SST file or the MANIFEST. Returns false when out of
 * memory. */
bool capture_file(database *self, const std::string &name, uint64_t manifest_bytes,
                  live_files *into) {
    if (auto sst = self->files->sst_at(name))
        return live_files_add(into, sst.get(), strtoull(name.c_str() + 1, nullptr, 10));
    if (sscanf(name.c_str(), "/MANIFEST-%" SCNu64, &into->manifest_number) != 1)
        return true;
    char *data = static_cast<char *>(memory_new(manifest_bytes, 1));
    if (data)
        into->manifest = {data, self->files->contents_of(name).copy(data, manifest_bytes)};
    return data != nullptr;
}

/* Returns false if a compaction has deleted a file meanwhile. */
bool try_listing(database *self, embc::Levels *levels) {
    rocksdb::ColumnFamilyMetaData all;
    self->db->GetColumnFamilyMetaData(&all);
    levels->assign(all.levels.size(), {});
    for (const auto &level : all.levels) {
        for (const auto &file : level.files) {
            if (self->files->in_memory(file.name))
                continue;
            auto sst = self->files->sst_at(file.name);
            if (!sst)
                return false;
            sst_metadata metadata = sst_file_metadata(sst.get());
            sst_notes notes = sst_file_notes(sst.get());
            (*levels)[level.level].size += metadata.size;
            (*levels)[level.level].files.push_back(
                {file.name, file.smallestkey, file.largestkey, unsigned(level.level), metadata.id,
                 metadata.size, notes,
                 notes.read_failures && notes.avoid_until_ns > monotonic_ns()});
        }
    }
    return true;
}

/* Lists the files by sorted run, newest first, and keeps a reference to each in `references`.
 * Returns false if a compaction has deleted one of them meanwhile; the caller then tries again. */
bool list_files(database *self, std::vector<listed_sst> &files,
                std::vector<std::shared_ptr<sst_file>> &references) {
    files.clear();
    uint32_t runs = 0;
    embc::Levels levels = embc::levels_of(self);
    for (const auto &level : levels) {
        for (const auto &file : level.files) {
            bool starts_run = &level == levels.data() || &file == level.files.data();
            runs += starts_run;
            listed_sst listed = {
                references.emplace_back(self->files->sst_at(file.name)).get(), runs - 1, {}, {}};
            if (!listed.sst)
                return false;
            file.first_key.copy(listed.first.bytes, sizeof listed.first);
            file.last_key.copy(listed.last.bytes, sizeof listed.last);
            files.push_back(listed);
        }
    }
    return true;
}

/* As checked(), but a failed read is an error even if RocksDB ignored it and reports success. */
embc_status after_reading(database *self, const Status &status, embc_error *error) {
    return status.ok() && thread_io().error.status == EMBC_OK ? EMBC_OK
                                                              : failure(self, status, error);
}

/* All of a database but RocksDB itself. */
std::unique_ptr<database> unopened(sst_registry *registry) {
    auto self = std::make_unique<database>();
    self->registry = registry;
    self->files = std::make_shared<embc::FileSystem>(registry);
    self->env = rocksdb::NewCompositeEnv(self->files);
    self->options = embc::options_for(self->env.get());
    embc::set_up_compaction(self.get());
    return self;
}

embc_status open_with(std::unique_ptr<database> self, const live_files *from, database **out,
                      embc_error *error) {
    for (size_t i = 0; i < from->count; i++)
        TRY(sst_check_size(from->items[i].sst, error));
    thread_io().clear_error();
    TRY(after_reading(self.get(), load(self.get(), from), error));
    TRY(publish_files(self.get(), error));
    *out = self.release();
    return EMBC_OK;
}

Status write_incoming(database *self, size_t count, uint64_t bytes, uint64_t sequence,
                      stored_row (*row_at)(void *, size_t), void *context) {
    thread_io().clear_error();
    thread_io().likely_bytes = bytes;
    thread_io().sequence = sequence;
    rocksdb::SstFileWriter writer(rocksdb::EnvOptions(self->options), self->options, nullptr,
                                  false);
    Status status = writer.Open(INCOMING);
    char value[sizeof(entry_header) + MOST_ROW_BYTES];
    for (size_t i = 0; i < count && status.ok(); i++) {
        stored_row row = row_at(context, i);
        entry_header header = entry_header_of(&row);
        size_t body_bytes = entry_body_bytes(row.size);
        memcpy(mempcpy(value, &header, sizeof header), entry_body(&row), body_bytes);
        status = writer.Put(slice_of(entry_key_of(row.table, row.key)),
                            {value, sizeof header + body_bytes});
    }
    fault_point("writeback.writing");
    return status.ok() ? writer.Finish() : status;
}

} // namespace

embc::Levels embc::levels_of(database *self) {
    Levels levels;
    while (!try_listing(self, &levels)) {
    }
    return levels;
}

embc_status embc::checked(database *self, const Status &status, embc_error *error) {
    return status.ok() ? EMBC_OK : failure(self, status, error);
}

embc_status embc::publish_files(database *self, embc_error *error) {
    if (!self->reader)
        return EMBC_OK;
    std::vector<listed_sst> files;
    std::vector<std::shared_ptr<sst_file>> references;
    std::lock_guard<std::mutex> guard(self->publish_lock);
    while (!list_files(self, files, references)) {
    }
    return point_reader_set_files(self->reader, files.data(), files.size(), error);
}

embc_status database_open(sst_registry *registry, const live_files *from, point_reader *reader,
                          database **out, embc_error *error) {
    auto self = unopened(registry);
    self->reader = reader;
    return open_with(std::move(self), from, out, error);
}

/* The compaction style is not stored, and with no compaction it only decides where an ingested file
 * goes. In the universal style, RocksDB 7 puts none into an empty level. */
embc_status database_open_sinking(sst_registry *registry, const live_files *from, database **out,
                                  embc_error *error) {
    auto self = unopened(registry);
    self->options.compaction_style = rocksdb::kCompactionStyleLevel;
    self->options.level_compaction_dynamic_level_bytes = false;
    return open_with(std::move(self), from, out, error);
}

embc_status database_succeed(database *self, database *old, embc_error *error) {
    self->reader = old->reader;
    self->done_key = old->done_key;
    return publish_files(self, error);
}

void database_stop(database *self) {
    rocksdb::CancelAllBackgroundWork(self->db.get(), false);
}

void database_close(database *self) {
    delete self;
}

embc_status database_capture(database *self, live_files *into, embc_error *error) {
    thread_io().clear_error();
    TRY(checked(self, self->db->DisableFileDeletions(), error));
    std::vector<std::string> names;
    uint64_t manifest_bytes = 0;
    embc_status status =
        checked(self, self->db->GetLiveFiles(names, &manifest_bytes, false), error);
    for (const auto &name : names) {
        if (status == EMBC_OK && Slice(name).ends_with(".sst"))
            status = checked(self, self->files->write_out(name), error);
        if (status == EMBC_OK && !capture_file(self, name, manifest_bytes, into))
            status = FAIL_NO_MEMORY(error, "a commit");
    }
    enable_file_deletions(self);
    return status;
}

embc_status database_add_file(database *self, size_t count, uint64_t bytes, uint64_t sequence,
                              stored_row (*row_at)(void *, size_t), void *context, sst_file **out,
                              embc_error *error) {
    Status status = write_incoming(self, count, bytes, sequence, row_at, context);
    auto sst = self->files->sst_at(INCOMING);
    fault_point("writeback.written");
    if (status.ok())
        status = ingest(self);
    embc_status result = checked(self, status, error);
    self->env->DeleteFile(INCOMING).PermitUncheckedError();
    if (result == EMBC_OK)
        result = publish_files(self, error);
    *out = result == EMBC_OK ? sst_file_ref(sst.get()) : nullptr;
    return result;
}

embc_status database_write_file(sst_registry *registry, size_t count, uint64_t sequence,
                                stored_row (*row_at)(void *, size_t), void *context, sst_file **out,
                                embc_error *error) {
    auto self = unopened(registry);
    TRY(checked(self.get(), write_incoming(self.get(), count, 0, sequence, row_at, context),
                error));
    *out = sst_file_ref(self->files->sst_at(INCOMING).get());
    return EMBC_OK;
}

/* A cursor holds a block and a piece of the block index for each sorted run. */
uint64_t database_memory_bound(database *self) {
    constexpr uint64_t EMPTY_BYTES = 512 << 10, RUN_BYTES = 128 << 10, FILE_BYTES = 2 << 10;
    embc::Levels levels = embc::levels_of(self);
    uint64_t bytes = EMPTY_BYTES + levels[0].files.size() * RUN_BYTES;
    for (const auto &level : levels)
        bytes += (level.size ? RUN_BYTES : 0) + level.files.size() * FILE_BYTES;
    return bytes;
}

uint64_t database_table_bytes(database *self, uint32_t table) {
    entry_key first = entry_key_of(table, 0), last = entry_key_of(table, UINT64_MAX);
    rocksdb::Range range(slice_of(first), slice_of(last));
    uint64_t bytes = 0;
    self->db->GetApproximateSizes(&range, 1, &bytes).PermitUncheckedError();
    return bytes;
}

embc_status database_cursor_open(database *self, progress_hook progress, database_cursor **out,
                                 embc_error *error) {
    level_sizes sizes;
    database_level_sizes(self, &sizes);
    unsigned sorted_runs = sizes.level0_files;
    for (unsigned level = 1; level < LEVEL_COUNT; level++)
        sorted_runs += sizes.bytes[level] != 0;
    struct readahead *ahead =
        readahead_create(sst_registry_io(self->registry), sorted_runs, progress);
    if (!ahead)
        return FAIL_NO_MEMORY(error, "a scan");
    *out = new database_cursor{self, ahead, {}, 0, false};
    /* This opens the files of level 0. */
    thread_io().clear_error();
    (*out)->rows.reset(self->db->NewIterator(embc::read_options()));
    return after_reading(self, Status::OK(), error);
}

embc_status database_cursor_seek(database_cursor *cursor, uint32_t table, uint64_t key,
                                 embc_error *error) {
    thread_io().clear_error();
    readahead_use(cursor->ahead);
    cursor->rows->Seek(slice_of(entry_key_of(table, key)));
    readahead_use(nullptr);
    cursor->table = table;
    cursor->returned = false;
    return after_reading(cursor->source, cursor->rows->status(), error);
}

embc_status database_cursor_next(database_cursor *cursor, stored_row *row, embc_error *error) {
    rocksdb::Iterator &rows = *cursor->rows;
    embc::ThreadIo &io = thread_io();
    io.clear_error();
    if (cursor->returned) {
        readahead_use(cursor->ahead);
        rows.Next();
        readahead_use(nullptr);
    }
    *row = rows.Valid() ? row_of(rows.key(), rows.value()) : stored_row{};
    cursor->returned = row->table && (row->table == cursor->table || cursor->table == ALL_TABLES);
    if (!cursor->returned)
        *row = {};
    /* An iterator that is valid has not failed. Its status() would ask every sorted run. */
    if (cursor->returned && io.error.status == EMBC_OK)
        return EMBC_OK;
    return after_reading(cursor->source, rows.status(), error);
}

void database_cursor_close(database_cursor *cursor) {
    if (!cursor)
        return;
    readahead_destroy(cursor->ahead);
    delete cursor;
}
