#include "storage/rocksdb/file_system.h"

#include "storage/io/readahead.h"
#include "storage/sst/sst_check.h"
#include "storage/sst/sst_writer.h"

#include <algorithm>
#include <cstring>

namespace embc {

using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

ThreadIo &thread_io() {
    static thread_local ThreadIo mine;
    return mine;
}

static thread_local ReadReplay *replay;

ReadReplay::ReadReplay(const sst_file *sst) : sst_(sst) {
    replay = this;
}

ReadReplay::~ReadReplay() {
    replay = nullptr;
}

void ReadReplay::read(const sst_file *sst, struct file_read *read) {
    if (!replay || replay->sst_ != sst)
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
    if (thread_io().error.status == EMBC_OK)
        disk_fail(&thread_io().error, number, verb, path);
    return IOStatus::IOError(thread_io().error.message);
}

std::string leaf(const std::string &path) {
    return path.substr(path.rfind('/') + 1);
}

class SstReader final : public rocksdb::FSRandomAccessFile {
  public:
    SstReader(std::shared_ptr<sst_file> sst, file *opened)
        : sst_(std::move(sst)), path_(sst_file_path(sst_.get()).text), file_(opened) {}
    ~SstReader() override {
        file_close(file_);
    }

    IOStatus Read(uint64_t offset, size_t size, const IOOptions &, Slice *result, char *scratch,
                  IODebugContext *) const override {
        struct file_read read = {file_, offset, size, scratch, 0};
        ReadReplay::read(sst_.get(), &read);
        *result = Slice(scratch, read.error ? 0 : read.size);
        thread_io().last_path = path_;
        return outcome(read.error, "read", path_.c_str());
    }

    /* storage/io/readahead.c reads ahead, so RocksDB need not. */
    IOStatus Prefetch(uint64_t, size_t, const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }

  private:
    std::shared_ptr<sst_file> sst_;
    std::string path_;
    file *file_;
};

/* RocksDB's syncs are ignored. A commit syncs the files that it needs. */
class Unsynced : public rocksdb::FSWritableFile {
  public:
    IOStatus Flush(const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }
    IOStatus Sync(const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }
    uint64_t GetFileSize(const IOOptions &, IODebugContext *) override {
        return size_;
    }

  protected:
    uint64_t size_ = 0;
};

class SstWriter final : public Unsynced {
  public:
    SstWriter(std::shared_ptr<sst_file> sst, sst_writer *writer)
        : sst_(std::move(sst)), path_(sst_file_path(sst_.get()).text), writer_(writer) {
        thread_io().writer = writer_;
    }
    ~SstWriter() override {
        sst_writer_close(writer_);
    }

    using Unsynced::Append;
    IOStatus Append(const Slice &data, const IOOptions &, IODebugContext *) override {
        size_ += data.size();
        int number = sst_writer_append(writer_, data.data(), data.size());
        return outcome(number, "write", path_.c_str());
    }

    IOStatus Close(const IOOptions &, IODebugContext *) override {
        /* If RocksDB has ignored a failed read, the output of its compaction may lack rows. */
        if (thread_io().error.status != EMBC_OK)
            return IOStatus::IOError(thread_io().error.message);
        if (!writer_)
            return IOStatus::OK();
        int number = sst_writer_finish(writer_);
        sst_writer_close(writer_);
        writer_ = nullptr;
        return outcome(number, "write", path_.c_str());
    }

  private:
    std::shared_ptr<sst_file> sst_;
    std::string path_;
    sst_writer *writer_;
};

class MemoryReader final : public rocksdb::FSSequentialFile, public rocksdb::FSRandomAccessFile {
  public:
    explicit MemoryReader(std::string bytes) : bytes_(std::move(bytes)) {}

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

class MemoryWriter final : public Unsynced {
  public:
    explicit MemoryWriter(std::shared_ptr<FileSystem::MemoryFile> memory)
        : memory_(std::move(memory)) {}

    using Unsynced::Append;
    IOStatus Append(const Slice &data, const IOOptions &, IODebugContext *) override {
        std::lock_guard<std::mutex> guard(memory_->lock);
        size_ += data.size();
        memory_->bytes.append(data.data(), data.size());
        return IOStatus::OK();
    }

    IOStatus Close(const IOOptions &, IODebugContext *) override {
        return IOStatus::OK();
    }

  private:
    std::shared_ptr<FileSystem::MemoryFile> memory_;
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

FileSystem::FileNode FileSystem::find(Path path) {
    std::lock_guard<std::mutex> guard(lock_);
    auto found = nodes_.find(leaf(path));
    return found == nodes_.end() ? FileNode() : found->second;
}

/* The old node is destroyed outside the lock, since that may delete a large file. */
void FileSystem::set(Path path, FileNode node) {
    std::lock_guard<std::mutex> guard(lock_);
    bool present = node.sst || node.memory;
    std::swap(nodes_[leaf(path)], node);
    if (!present)
        nodes_.erase(leaf(path));
}

void FileSystem::add_sst(Path path, sst_file *sst) {
    set(path, {std::shared_ptr<sst_file>(sst_file_ref(sst), sst_file_unref), nullptr});
}

void FileSystem::add_memory_file(Path path, std::string bytes) {
    auto memory = std::make_shared<MemoryFile>();
    memory->bytes = std::move(bytes);
    set(path, {nullptr, memory});
}

std::shared_ptr<sst_file> FileSystem::sst_at(Path path) {
    return find(path).sst;
}

std::string FileSystem::contents_of(Path path) {
    auto memory = find(path).memory;
    if (!memory)
        return "";
    std::lock_guard<std::mutex> guard(memory->lock);
    return memory->bytes;
}

bool FileSystem::in_memory(Path path) {
    return find(path).memory != nullptr;
}

IOStatus FileSystem::write_out(Path path) {
    FileNode node = find(path);
    if (node.sst)
        return IOStatus::OK();
    std::string bytes = contents_of(path);
    std::unique_ptr<rocksdb::FSWritableFile> file;
    const std::string draft = "anchor.sst";
    thread_io().likely_bytes = bytes.size();
    IOStatus status = NewWritableFile(draft, {}, &file, nullptr);
    if (status.ok())
        status = file->Append(bytes, {}, nullptr);
    if (status.ok())
        status = file->Close({}, nullptr);
    if (status.ok())
        set(path, {sst_at(draft), node.memory});
    set(draft, {});
    return status;
}

IOStatus FileSystem::NewSequentialFile(Path path, FileOptions,
                                       std::unique_ptr<rocksdb::FSSequentialFile> *result, Debug) {
    if (!find(path).memory)
        return IOStatus::PathNotFound(path);
    *result = std::make_unique<MemoryReader>(contents_of(path));
    return IOStatus::OK();
}

IOStatus FileSystem::NewRandomAccessFile(Path path, FileOptions,
                                         std::unique_ptr<rocksdb::FSRandomAccessFile> *result,
                                         Debug) {
    auto [sst, memory] = find(path);
    if (memory) {
        *result = std::make_unique<MemoryReader>(contents_of(path));
        return IOStatus::OK();
    }
    if (!sst)
        return IOStatus::PathNotFound(path);
    struct path real = sst_file_path(sst.get());
    file *opened = nullptr;
    int number = file_open(sst_registry_io(registry_), real.text, &opened);
    if (number)
        return outcome(number, "open", real.text);
    auto reader = std::make_unique<SstReader>(sst, opened);
    embc_error cause;
    if (sst_check_tail(sst.get(), opened, &cause) != EMBC_OK) {
        if (thread_io().error.status == EMBC_OK)
            thread_io().error = cause;
        return IOStatus::IOError(cause.message);
    }
    *result = std::move(reader);
    return IOStatus::OK();
}

IOStatus FileSystem::NewWritableFile(Path path, FileOptions,
                                     std::unique_ptr<rocksdb::FSWritableFile> *result, Debug) {
    if (!Slice(path).ends_with(".sst") || !thread_io().ours) {
        add_memory_file(path, "");
        *result = std::make_unique<MemoryWriter>(find(path).memory);
        return IOStatus::OK();
    }
    std::shared_ptr<sst_file> sst(sst_file_new(registry_, thread_io().likely_bytes),
                                  sst_file_unref);
    if (!sst)
        return outcome(ENOMEM, "create", "an SST file");
    struct path real = sst_file_path(sst.get());
    sst_writer *writer = nullptr;
    int number = sst_writer_open(sst.get(), &writer);
    if (!number) {
        *result = std::make_unique<SstWriter>(sst, writer);
        set(path, {sst, nullptr});
    }
    return outcome(number, "create", real.text);
}

IOStatus FileSystem::NewDirectory(Path, Options, std::unique_ptr<rocksdb::FSDirectory> *result,
                                  Debug) {
    *result = std::make_unique<Directory>();
    return IOStatus::OK();
}

IOStatus FileSystem::FileExists(Path path, Options, Debug) {
    FileNode node = find(path);
    if (!node.sst && !node.memory)
        return IOStatus::NotFound();
    return IOStatus::OK();
}

IOStatus FileSystem::GetChildren(Path, Options, std::vector<std::string> *names, Debug) {
    std::lock_guard<std::mutex> guard(lock_);
    names->clear();
    for (const auto &node : nodes_)
        names->push_back(node.first);
    return IOStatus::OK();
}

IOStatus FileSystem::GetFileSize(Path path, Options, uint64_t *size, Debug) {
    FileNode node = find(path);
    if (!node.sst && !node.memory)
        return IOStatus::PathNotFound(path);
    *size = node.sst ? sst_file_metadata(node.sst.get()).table_bytes : contents_of(path).size();
    return IOStatus::OK();
}

IOStatus FileSystem::DeleteFile(Path path, Options, Debug) {
    set(path, {});
    return IOStatus::OK();
}

IOStatus FileSystem::LinkFile(Path from, Path to, Options, Debug) {
    FileNode node = find(from);
    if (!node.sst && !node.memory)
        return IOStatus::PathNotFound(from);
    set(to, node);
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
