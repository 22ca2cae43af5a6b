#include "storage/file_system.h"

#include <algorithm>
#include <cstring>
#include <xxhash.h>

namespace embc {

using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

Trail &trail() {
    static thread_local Trail mine;
    return mine;
}

static thread_local Replay *replay;

Replay::Replay(const run *table) : table_(table) {
    replay = this;
}

Replay::~Replay() {
    replay = nullptr;
}

void Replay::read(const run *table, struct file_read *read) {
    if (!replay || replay->table_ != table)
        return readahead_read(read);
    for (const auto &[offset, bytes] : replay->pieces_) {
        if (offset <= read->offset && read->offset + read->size <= offset + bytes.size()) {
            bytes.copy(read->buffer, read->size, read->offset - offset);
            return;
        }
    }
    file_read(read, 1);
    if (!read->error)
        replay->pieces_.emplace_back(read->offset, std::string(read->buffer, read->size));
}

namespace {

/* Always a plain I/O error: told of a full disk, RocksDB would start a recovery of its own. */
IOStatus outcome(int number, const char *verb, const char *path) {
    if (!number)
        return IOStatus::OK();
    if (trail().error.status == EMBC_OK)
        disk_fail(&trail().error, number, verb, path);
    return IOStatus::IOError(trail().error.message);
}

std::string leaf(const std::string &path) {
    return path.substr(path.rfind('/') + 1);
}

class RunReader final : public rocksdb::FSRandomAccessFile {
  public:
    RunReader(std::shared_ptr<run> table, file *opened)
        : table_(std::move(table)), path_(run_path(table_.get()).text), file_(opened) {}
    ~RunReader() override {
        file_close(file_);
    }

    IOStatus Read(uint64_t offset, size_t size, const IOOptions &, Slice *result, char *scratch,
                  IODebugContext *) const override {
        struct file_read read = {file_, offset, size, scratch, 0};
        Replay::read(table_.get(), &read);
        *result = Slice(scratch, read.error ? 0 : read.size);
        trail().last_path = path_;
        return outcome(read.error, "read", path_.c_str());
    }

    /* Reading ahead is ours to do. */
    IOStatus Prefetch(uint64_t, size_t, const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }

  private:
    std::shared_ptr<run> table_;
    std::string path_;
    file *file_;
};

/* What is synced, and when, is not for RocksDB to say. */
class Unsynced : public rocksdb::FSWritableFile {
  public:
    IOStatus Flush(const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }
    IOStatus Sync(const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }
};

class RunWriter final : public Unsynced {
  public:
    RunWriter(std::shared_ptr<run> table, file_writer *writer)
        : table_(std::move(table)), path_(run_path(table_.get()).text), writer_(writer) {
        trail().draft = &draft_;
    }
    ~RunWriter() override {
        guide_draft_free(&draft_);
        if (writer_)
            writer_close(writer_);
    }

    using Unsynced::Append;
    IOStatus Append(const Slice &data, const IOOptions &, IODebugContext *) override {
        size_t kept = std::min<size_t>(data.size(), RUN_TAIL_BYTES);
        tail_.append(data.data() + data.size() - kept, kept);
        tail_.erase(0, tail_.size() - std::min<size_t>(tail_.size(), RUN_TAIL_BYTES));
        facts_.table_bytes += data.size();
        return outcome(writer_append(writer_, data.data(), data.size()), "write", path_.c_str());
    }

    IOStatus Close(const IOOptions &, IODebugContext *) override {
        /* What was merged after a failed read may lack rows. */
        if (trail().error.status != EMBC_OK)
            return IOStatus::IOError(trail().error.message);
        if (!writer_)
            return IOStatus::OK();
        int number = finish();
        writer_close(writer_);
        writer_ = nullptr;
        return outcome(number, "write", path_.c_str());
    }

  private:
    /* A copy of the table's footer ends the file, so that RocksDB's tools can read it. */
    int finish() {
        constexpr size_t FOOTER_BYTES = 53;
        facts_.tail_checksum = XXH3_64bits(tail_.data(), tail_.size());
        struct bytes pages = {};
        if (int number = guide_draft_finish(&draft_, facts_.tail_checksum, &pages))
            return number;
        writer_append(writer_, static_cast<char *>(pages.data), pages.size);
        free(pages.data);
        tail_.erase(0, tail_.size() - std::min(tail_.size(), FOOTER_BYTES));
        writer_append(writer_, tail_.data(), tail_.size());
        int number = writer_finish(writer_, &facts_.size, &facts_.checksum);
        if (!number)
            run_set_facts(table_.get(), facts_);
        return number;
    }

    std::shared_ptr<run> table_;
    std::string path_;
    file_writer *writer_;
    struct run_facts facts_ = {};
    guide_draft draft_ = {};
    std::string tail_;
};

class TextReader final : public rocksdb::FSSequentialFile, public rocksdb::FSRandomAccessFile {
  public:
    explicit TextReader(std::string bytes) : bytes_(std::move(bytes)) {}

    IOStatus Read(size_t size, const IOOptions &, Slice *result, char *scratch,
                  IODebugContext *) override {
        *result = Slice(scratch, bytes_.copy(scratch, size, at_));
        return Skip(size);
    }

    IOStatus Read(uint64_t offset, size_t size, const IOOptions &, Slice *result, char *scratch,
                  IODebugContext *) const override {
        *result = Slice(scratch, bytes_.copy(scratch, size, std::min(offset, bytes_.size())));
        return IOStatus::OK();
    }

    IOStatus Skip(uint64_t size) override {
        at_ += std::min(size, bytes_.size() - at_);
        return IOStatus::OK();
    }

  private:
    std::string bytes_;
    size_t at_ = 0;
};

class TextWriter final : public Unsynced {
  public:
    explicit TextWriter(std::shared_ptr<FileSystem::Text> text) : text_(std::move(text)) {}

    using Unsynced::Append;
    IOStatus Append(const Slice &data, const IOOptions &, IODebugContext *) override {
        std::lock_guard<std::mutex> guard(text_->lock);
        text_->bytes.append(data.data(), data.size());
        return IOStatus::OK();
    }

    IOStatus Close(const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }

  private:
    std::shared_ptr<FileSystem::Text> text_;
};

class Directory final : public rocksdb::FSDirectory {
  public:
    IOStatus Fsync(const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }
    IOStatus Close(const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }
};

} // namespace

FileSystem::Entry FileSystem::find(Path path) {
    std::lock_guard<std::mutex> guard(lock_);
    auto found = entries_.find(leaf(path));
    return found == entries_.end() ? Entry() : found->second;
}

/* The old entry ends outside the lock, since that may delete a large file. */
void FileSystem::set(Path path, Entry entry) {
    std::lock_guard<std::mutex> guard(lock_);
    bool present = entry.table || entry.text;
    std::swap(entries_[leaf(path)], entry);
    if (!present)
        entries_.erase(leaf(path));
}

void FileSystem::add_run(Path path, run *table) {
    set(path, {std::shared_ptr<run>(run_hold(table), run_release), nullptr});
}

void FileSystem::add_text(Path path, std::string bytes) {
    auto text = std::make_shared<Text>();
    text->bytes = std::move(bytes);
    set(path, {nullptr, text});
}

std::shared_ptr<run> FileSystem::run_at(Path path) {
    return find(path).table;
}

std::string FileSystem::text_at(Path path) {
    auto text = find(path).text;
    if (!text)
        return "";
    std::lock_guard<std::mutex> guard(text->lock);
    return text->bytes;
}

IOStatus FileSystem::NewSequentialFile(Path path, FileOptions,
                                       std::unique_ptr<rocksdb::FSSequentialFile> *result, Debug) {
    if (!find(path).text)
        return IOStatus::PathNotFound(path);
    *result = std::make_unique<TextReader>(text_at(path));
    return IOStatus::OK();
}

IOStatus FileSystem::NewRandomAccessFile(Path path, FileOptions,
                                         std::unique_ptr<rocksdb::FSRandomAccessFile> *result,
                                         Debug) {
    auto [table, text] = find(path);
    if (text) {
        *result = std::make_unique<TextReader>(text_at(path));
        return IOStatus::OK();
    }
    if (!table)
        return IOStatus::PathNotFound(path);
    struct path real = run_path(table.get());
    file *opened = nullptr;
    int number = file_open(runs_io(runs_), real.text, &opened);
    if (number)
        return outcome(number, "open", real.text);
    auto reader = std::make_unique<RunReader>(table, opened);
    embc_error cause;
    if (run_check_tail(table.get(), opened, &cause) != EMBC_OK) {
        if (trail().error.status == EMBC_OK)
            trail().error = cause;
        return IOStatus::IOError(cause.message);
    }
    *result = std::move(reader);
    return IOStatus::OK();
}

IOStatus FileSystem::NewWritableFile(Path path, FileOptions,
                                     std::unique_ptr<rocksdb::FSWritableFile> *result, Debug) {
    if (!Slice(path).ends_with(".sst")) {
        add_text(path, "");
        *result = std::make_unique<TextWriter>(find(path).text);
        return IOStatus::OK();
    }
    std::shared_ptr<run> table(run_new(runs_, trail().likely_bytes), run_release);
    if (!table)
        return outcome(ENOMEM, "create", "a run");
    struct path real = run_path(table.get());
    file_writer *writer = nullptr;
    int number = writer_open(runs_io(runs_), real.text, &writer);
    if (!number) {
        *result = std::make_unique<RunWriter>(table, writer);
        set(path, {table, nullptr});
    }
    return outcome(number, "create", real.text);
}

IOStatus FileSystem::NewDirectory(Path, Options, std::unique_ptr<rocksdb::FSDirectory> *result,
                                  Debug) {
    *result = std::make_unique<Directory>();
    return IOStatus::OK();
}

IOStatus FileSystem::FileExists(Path path, Options, Debug) {
    Entry entry = find(path);
    if (!entry.table && !entry.text)
        return IOStatus::NotFound();
    return IOStatus::OK();
}

IOStatus FileSystem::GetChildren(Path, Options, std::vector<std::string> *names, Debug) {
    std::lock_guard<std::mutex> guard(lock_);
    names->clear();
    for (const auto &entry : entries_)
        names->push_back(entry.first);
    return IOStatus::OK();
}

IOStatus FileSystem::GetFileSize(Path path, Options, uint64_t *size, Debug) {
    Entry entry = find(path);
    if (!entry.table && !entry.text)
        return IOStatus::PathNotFound(path);
    *size = entry.table ? run_facts(entry.table.get()).table_bytes : text_at(path).size();
    return IOStatus::OK();
}

IOStatus FileSystem::DeleteFile(Path path, Options, Debug) {
    set(path, {});
    return IOStatus::OK();
}

IOStatus FileSystem::LinkFile(Path from, Path to, Options, Debug) {
    Entry entry = find(from);
    if (!entry.table && !entry.text)
        return IOStatus::PathNotFound(from);
    set(to, entry);
    return IOStatus::OK();
}

IOStatus FileSystem::RenameFile(Path from, Path to, Options options, Debug debug) {
    IOStatus status = LinkFile(from, to, options, debug);
    return status.ok() ? DeleteFile(from, options, debug) : status;
}

IOStatus FileSystem::GetAbsolutePath(Path path, Options, std::string *absolute, Debug) {
    *absolute = path;
    return IOStatus::OK();
}

} // namespace embc
