/* How RocksDB is to lay out a run, and how its guide learns where the entries are (C++ only). */
#ifndef EMBC_STORAGE_TABLES_H
#define EMBC_STORAGE_TABLES_H

#include <rocksdb/options.h>

namespace embc {

/* For a database on our FileSystem. */
void set_table_options(rocksdb::Options *);

} // namespace embc
#endif
