/* Makes an SST file's contents durable, but not its directory entry. Only one thread at a time may
 * call for a file. */
#ifndef EMBC_STORAGE_SST_SST_SYNC_H
#define EMBC_STORAGE_SST_SST_SYNC_H

#include "storage/io/progress.h"
#include "storage/sst/sst_file.h"

/* Linux reports a lost write to one fsync, and lets the next succeed without writing anything. So
 * after a failure, the next call checks the file and writes all of it again. */
embc_status sst_sync(struct sst_file *, struct progress_hook, embc_error *);

#endif
