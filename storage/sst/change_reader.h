/* Merges the change indexes of a database's files, in key order. It gives the newest entry of each
 * key that has changed after some sequence number, and reads no other entry. That is enough, since
 * a key's newer entry never has a lower number. One thread at a time may use a reader. */
#ifndef EMBC_STORAGE_SST_CHANGE_READER_H
#define EMBC_STORAGE_SST_CHANGE_READER_H

#include "storage/sst/run_list.h"

#ifdef __cplusplus
extern "C" {
#endif

struct change_reader;

/* The RAM that a reader takes for the entries that it has read. */
enum { CHANGE_READER_BYTES = 256 << 10 };

/* `files` are as for run_list_create(), but the runs' numbers may have gaps. They must outlast the
 * reader, which takes no reference. It reads nothing yet. Returns NULL when out of memory. */
struct change_reader *change_reader_create(const struct listed_sst *files, size_t count,
                                           uint64_t after);
void change_reader_destroy(struct change_reader *);

/* Passes over all changes before this key. A reader only goes forward, and after an error no
 * further. */
embc_status change_reader_skip(struct change_reader *, uint32_t table, uint64_t key, embc_error *);
/* Skips to the key, and gives its sequence number, or 0 if it has no change. */
embc_status change_reader_find(struct change_reader *, uint32_t table, uint64_t key,
                               uint64_t *sequence, embc_error *);
/* The next entry of this table, whose rows have `size` bytes. It is valid until the next call, and
 * all zeros at the table's end. */
embc_status change_reader_next(struct change_reader *, uint32_t table, uint32_t size,
                               struct stored_row *, embc_error *);

#ifdef __cplusplus
}
#endif
#endif
