/* A key file: a small safetensors file of an export, with some keys of one table that have no row.
 * Each has been deleted, or waits to be admitted. docs/embctl.md describes the format. */
#ifndef EMBC_KEY_FILE_H
#define EMBC_KEY_FILE_H

#include "client/files/manifest.h"
#include "protocol/messages.h"

enum { MOST_FILE_KEYS = 1 << 17 };

/* These two name the file in their errors. The first makes it durable, or leaves none, and sets the
 * entry's checksum. The second fills room for MOST_FILE_KEYS. */
embc_status key_file_write(const char *folder, struct manifest_entry *, const struct absent_key *,
                           embc_error *);
embc_status key_file_read(const char *folder, const struct manifest_entry *, struct absent_key *,
                          embc_error *);

uint64_t key_file_bytes(uint64_t keys);

#endif
