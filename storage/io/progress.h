/* A callback through which long work, such as a compaction or a scan, shows that it is moving. */
#ifndef EMBC_STORAGE_IO_PROGRESS_H
#define EMBC_STORAGE_IO_PROGRESS_H

#include <stdint.h>

struct progress_hook {
    /* Called on the thread that does the work. `bytes` have been read since the last call. */
    void (*report)(void *context, uint64_t bytes);
    void *context;
};

#endif
