/* The file system that one RocksDB database sees (C++ only). Its ".sst" names map to the model's
 * SST files, which are read and written through storage/io. All its other files, such as the
 * MANIFEST and anchors (see database.cc), are in memory. Nothing needs those after a crash, because
 * each commit has a copy of the MANIFEST, and so no disk fault can leave RocksDB unsure of its own
 * state. */
#ifndef EMBC_STORAGE_ROCKSDB_FILE_SYSTEM_H
#define EMBC_STORAGE_ROCKSDB_FILE_SYSTEM_H

#include "storage/io/file_read.h"
#include "storage/sst/sst_file.h"

#include <rocksdb/file_system.h>
#include <rocksdb/version.h>

#include <map>
#include <mutex>

#if ROCKSDB_MAJOR * 100 + ROCKSDB_MINOR < 708
#error                                                                                             \
    "embcache needs RocksDB 7.8 or later: it relies on how RocksDB ingests and compacts files, \
which is tested from that release on"
#endif

struct change_reader;
struct sst_writer;

namespace embc {

/* Per-thread state that passes between the caller of RocksDB and the file system under it, for
 * which RocksDB's interface has no room. It works because RocksDB does all its I/O for us on the
 * calling thread. */
struct ThreadIo {
    /* The first failure since clear_error(). RocksDB ignores some failed reads, and reports the
     * others without their real paths. */
    embc_error error;
    std::string last_path; /* of the SST file that was read last */
    sst_writer *writer;    /* of the SST file that was created last */
    /* The sequence number of the entries that are written. A compaction has `changes` instead. */
    uint64_t sequence;
    change_reader *changes;
    uint64_t likely_bytes; /* the caller's estimate of the size of the next new SST file */
    bool ours;             /* false on RocksDB's own threads, which only flush anchors */
    void clear_error() {
        ours = true;
        error.status = EMBC_OK;
    }
};
ThreadIo &thread_io();

/* While one of these exists, the bytes that its thread reads from one SST file are kept in memory.
 * Reading them again does not go to the disk, and so cannot fail. */
class ReadReplay {
  public:
    explicit ReadReplay(const sst_file *);
    ~ReadReplay();
    ReadReplay(const ReadReplay &) = delete;
    /* Serves a read through the thread's replay if that is for this file, and else as usual. */
    static void read(const sst_file *, struct file_read *);

  private:
    const sst_file *sst_;
    std::vector<std::pair<uint64_t, std::string>> pieces_; /* each with its offset */
};

class FileSystem final : public rocksdb::FileSystem {
    using Status = rocksdb::IOStatus;
    using Path = const std::string &;
    using Options = const rocksdb::IOOptions &;
    using FileOptions = const rocksdb::FileOptions &;
    using Debug = rocksdb::IODebugContext *;

  public:
    explicit FileSystem(sst_registry *registry) : registry_(registry) {}

    /* These two replace any file of that name. The first takes a reference of its own. */
    void add_sst(Path, sst_file *);
    void add_memory_file(Path, std::string);
    /* These two give null, or an empty string, if there is no such SST file or memory file. */
    std::shared_ptr<sst_file> sst_at(Path);
    std::string contents_of(Path);
    bool in_memory(Path);
    /* Gives an anchor an SST file, so that a commit can hold it. Its hash index is empty. */
    Status write_out(Path);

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

    /* There is only one directory and one user of it, so directories and locks need no work. */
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

    struct MemoryFile {
        std::mutex lock;
        std::string bytes;
    };

  private:
    /* What a name refers to. Both members are set for an anchor that was written out, and neither
     * if there is no such file. */
    struct FileNode {
        std::shared_ptr<sst_file> sst;
        std::shared_ptr<MemoryFile> memory;
    };
    FileNode find(Path);
    void set(Path, FileNode);

    sst_registry *registry_;
    std::mutex lock_;
    std::map<std::string, FileNode> nodes_;
};

} // namespace embc
#endif
