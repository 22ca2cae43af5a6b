/* What one RocksDB database sees as its file system (C++ only). Its tables are a model's runs, read
 * and written through io_uring. Its other files are in memory: nothing needs them after a crash,
 * and so no fault of the disk can leave RocksDB unsure of its own state. */
#ifndef EMBC_STORAGE_FILE_SYSTEM_H
#define EMBC_STORAGE_FILE_SYSTEM_H

#include "storage/guide.h"
#include "storage/runs.h"

#include <rocksdb/file_system.h>

#include <map>
#include <mutex>

namespace embc {

/* What the calling thread's files have done since it last cleared this. RocksDB passes over some
 * failed reads, and words the others without our paths. */
struct Trail {
    embc_error error;      /* the first */
    std::string last_path; /* that was read */
    guide_draft *draft;    /* of the run that was last begun */
    uint64_t likely_bytes; /* of the next; the thread sets it */
    void clear() {
        error.status = EMBC_OK;
    }
};
Trail &trail();

/* While this lasts, what the calling thread reads of a run is kept, and is not read again. */
class Replay {
  public:
    explicit Replay(const run *);
    ~Replay();
    Replay(const Replay &) = delete;
    static void read(const run *, struct file_read *);

  private:
    const run *table_;
    std::vector<std::pair<uint64_t, std::string>> pieces_; /* each with its offset */
};

class FileSystem final : public rocksdb::FileSystem {
    using Status = rocksdb::IOStatus;
    using Path = const std::string &;
    using Options = const rocksdb::IOOptions &;
    using FileOptions = const rocksdb::FileOptions &;
    using Debug = rocksdb::IODebugContext *;

  public:
    explicit FileSystem(runs *shelf) : runs_(shelf) {}

    void add_run(Path, run *);
    void add_text(Path, std::string);
    /* Null, or empty, if there is none. */
    std::shared_ptr<run> run_at(Path);
    std::string text_at(Path);

    const char *Name() const override {
        return "embcache";
    }
    Status NewSequentialFile(Path, FileOptions, std::unique_ptr<rocksdb::FSSequentialFile> *,
                             Debug) override;
    Status NewRandomAccessFile(Path, FileOptions, std::unique_ptr<rocksdb::FSRandomAccessFile> *,
                               Debug) override;
    Status NewWritableFile(Path, FileOptions, std::unique_ptr<rocksdb::FSWritableFile> *,
                           Debug) override;
    Status NewDirectory(Path, Options, std::unique_ptr<rocksdb::FSDirectory> *, Debug) override;
    Status FileExists(Path, Options, Debug) override;
    Status GetChildren(Path, Options, std::vector<std::string> *, Debug) override;
    Status GetFileSize(Path, Options, uint64_t *, Debug) override;
    Status DeleteFile(Path, Options, Debug) override;
    Status LinkFile(Path from, Path to, Options, Debug) override;
    Status RenameFile(Path from, Path to, Options, Debug) override;
    Status GetAbsolutePath(Path, Options, std::string *, Debug) override;

    /* There is one directory, which nothing else can reach. */
    Status CreateDir(Path, Options, Debug) override {
        return Status::OK();
    }
    Status CreateDirIfMissing(Path, Options, Debug) override {
        return Status::OK();
    }
    Status DeleteDir(Path, Options, Debug) override {
        return Status::OK();
    }
    Status LockFile(Path, Options, rocksdb::FileLock **, Debug) override {
        return Status::OK();
    }
    Status UnlockFile(rocksdb::FileLock *, Options, Debug) override {
        return Status::OK();
    }
    Status IsDirectory(Path, Options, bool *, Debug) override {
        return Status::NotSupported();
    }
    Status GetTestDirectory(Options, std::string *, Debug) override {
        return Status::NotSupported();
    }
    Status GetFileModificationTime(Path, Options, uint64_t *, Debug) override {
        return Status::NotSupported();
    }

    struct Text {
        std::mutex lock;
        std::string bytes;
    };

  private:
    /* One of the two, or neither where there is no such file. */
    struct Entry {
        std::shared_ptr<run> table;
        std::shared_ptr<Text> text;
    };
    Entry find(Path);
    void set(Path, Entry);

    runs *runs_;
    std::mutex lock_;
    std::map<std::string, Entry> entries_;
};

} // namespace embc
#endif
