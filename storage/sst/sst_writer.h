/* Writes a new SST file: the table that RocksDB produces, then our hash index and the directory of
 * the change index, then a copy of the table's footer, with which RocksDB's tools can still read
 * the file. All calls come from one thread. Functions that return an int give 0 or an errno value.
 */
#ifndef EMBC_STORAGE_SST_SST_WRITER_H
#define EMBC_STORAGE_SST_SST_WRITER_H

#include "storage/sst/change_index.h"
#include "storage/sst/sst_file.h"

#ifdef __cplusplus
extern "C" {
#endif

struct sst_writer;

/* The file is from sst_file_new(). The caller keeps its reference until the writer is closed. */
int sst_writer_open(struct sst_file *, struct sst_writer **);
/* Appends bytes of RocksDB's table. */
int sst_writer_append(struct sst_writer *, const char *data, size_t size);
/* The caller adds each of the table's entries to both. It stores the change index as the table's
 * CHANGE_PROPERTY. */
struct index_builder *sst_writer_index(struct sst_writer *);
struct change_builder *sst_writer_changes(struct sst_writer *);
/* Writes the hash index and the footer, and sets the file's metadata. It does not sync. */
int sst_writer_finish(struct sst_writer *);
void sst_writer_close(struct sst_writer *);

#ifdef __cplusplus
}
#endif
#endif
