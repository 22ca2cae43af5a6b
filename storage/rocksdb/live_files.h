/* All that is needed to open a database as it was at one moment: a copy of RocksDB's MANIFEST, and
 * a reference to each SST file. The caller does any locking. */
#ifndef EMBC_STORAGE_ROCKSDB_LIVE_FILES_H
#define EMBC_STORAGE_ROCKSDB_LIVE_FILES_H

#include "storage/sst/sst_file.h"

#ifdef __cplusplus
extern "C" {
#endif

/* In place of a file's number: the MANIFEST does not list the file, and it is ingested when the
 * database opens. Such files are ingested in the order of the list. */
enum { NOT_IN_MANIFEST = 0 };

struct live_file {
    struct sst_file *sst;
    uint64_t number; /* by which RocksDB's MANIFEST names it. It is not the file's id. */
};

/* All zeros is an empty database. */
struct live_files {
    struct bytes manifest;
    uint64_t manifest_number;
    struct live_file *items;
    size_t count;
};

/* Takes a reference of its own. Returns false when out of memory. */
bool live_files_add(struct live_files *, struct sst_file *, uint64_t number);
/* Returns false when out of memory. Free `to` even then. */
bool live_files_copy(struct live_files *to, const struct live_files *from);
/* The total size of the SST files. */
uint64_t live_files_bytes(const struct live_files *);
/* Drops the references; see sst_file_unref() for the locks that must not be held. */
void live_files_free(struct live_files *);

#ifdef __cplusplus
}
#endif
#endif
