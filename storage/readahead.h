/* Reading ahead for merges, views and checks, which go through several files front to back. While
 * one chunk of a file is used, the next is on its way. It changes speed and nothing else. */
#ifndef EMBC_STORAGE_READAHEAD_H
#define EMBC_STORAGE_READAHEAD_H

#include "storage/file.h"

#ifdef __cplusplus
extern "C" {
#endif

/* What all readaheads hold together. */
enum { READAHEAD_BUDGET_BYTES = 48 << 20 };

/* Hears of the bytes that are read, about a mebibyte at a time. */
struct progress {
    void (*report)(void *context, uint64_t bytes);
    void *context;
};

/* For about `files` files at a time. NULL when out of memory. */
struct readahead *readahead_create(struct io *, unsigned files, struct progress);
void readahead_destroy(struct readahead *);

/* Makes it serve the calling thread's reads, until this is called with NULL. */
void readahead_use(struct readahead *);

/* As file_read(), by way of the thread's readahead if it has one. */
void readahead_read(struct file_read *);

#ifdef __cplusplus
}
#endif
#endif
