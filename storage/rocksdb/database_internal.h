/* What the files that work on a database share (C++ only). */
#ifndef EMBC_STORAGE_ROCKSDB_DATABASE_INTERNAL_H
#define EMBC_STORAGE_ROCKSDB_DATABASE_INTERNAL_H

#include "storage/rocksdb/database.h"
#include "storage/rocksdb/file_system.h"
#include "storage/sst/change_reader.h"

#include <rocksdb/db.h>

#include <atomic>
#include <mutex>

/* Members are destroyed from the last to the first, so `db` goes before what it uses. */
struct database {
    sst_registry *registry;
    point_reader *reader;    /* or null */
    std::mutex publish_lock; /* keeps an older list of files from replacing a newer one */
    std::shared_ptr<embc::FileSystem> files;
    std::string done_key; /* ends the range that a bottommost compaction took last */
    std::atomic<bool> hurried;
    std::unique_ptr<rocksdb::Env> env;
    rocksdb::Options options;
    std::unique_ptr<rocksdb::DB> db;
};

namespace embc {

/* It holds no reference, so that a compaction's inputs can go while it is in use. */
struct LevelFile {
    std::string name, first_key, last_key;
    unsigned level;
    uint64_t id, size; /* on disk, with its hash index */
    sst_notes notes;
    bool avoided; /* compactions go round it at present */
};

struct Level {
    std::vector<LevelFile> files; /* in level 0 the newest first, else by key */
    uint64_t size = 0;
};
using Levels = std::vector<Level>;

/* The database's present files, without its anchors. */
Levels levels_of(database *);

/* Reads the change indexes of some files, and keeps those files meanwhile. */
class Changes {
  public:
    /* Those of level 0 must be the newest first. `reader()` is null when out of memory. */
    Changes(database *, std::vector<const LevelFile *>, uint64_t after);
    ~Changes();
    Changes(const Changes &) = delete;
    change_reader *reader() const {
        return reader_;
    }

  private:
    std::vector<std::shared_ptr<sst_file>> references_;
    change_reader *reader_;
};

inline stored_row row_of(const rocksdb::Slice &key, const rocksdb::Slice &value) {
    return entry_row(key.data(), value.data(), value.size());
}

/* Turns RocksDB's status into ours. The message names the file by its real path. */
embc_status checked(database *, const rocksdb::Status &, embc_error *);

/* Gives the point reader the database's present files. Until this succeeds, reads go on using the
 * earlier files, to which the point reader has references. */
embc_status publish_files(database *, embc_error *);

/* Adds the partitioner and the compaction filter to `options`. */
void set_up_compaction(database *);

} // namespace embc

#endif
