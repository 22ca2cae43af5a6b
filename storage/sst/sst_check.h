/* Checks of an SST file against its metadata, from the cheapest to the most thorough. Damage gives
 * EMBC_CORRUPT and names the file. Any thread may call. */
#ifndef EMBC_STORAGE_SST_SST_CHECK_H
#define EMBC_STORAGE_SST_SST_CHECK_H

#include "storage/io/file.h"
#include "storage/io/progress.h"
#include "storage/sst/sst_file.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Checks that the file exists and has the right size. */
embc_status sst_check_size(const struct sst_file *, embc_error *);

/* Checks the end of the table, reading it through `opened`. RocksDB parses a table's footer and
 * properties before it checks any checksum, and may abort on damage there. So it is given no file
 * that has not passed this. */
embc_status sst_check_tail(const struct sst_file *, struct file *opened, embc_error *);

/* Reads the whole file, and compares its checksum. */
embc_status sst_check_contents(const struct sst_file *, struct progress_hook, embc_error *);

#ifdef __cplusplus
}
#endif
#endif
