/* RocksDB's options for our databases, and the layout of its tables (C++ only). */
#ifndef EMBC_STORAGE_ROCKSDB_OPTIONS_H
#define EMBC_STORAGE_ROCKSDB_OPTIONS_H

#include <rocksdb/options.h>

namespace embc {

/* `env` must use our FileSystem. */
rocksdb::Options options_for(rocksdb::Env *env);
rocksdb::ReadOptions read_options();

} // namespace embc

#endif
