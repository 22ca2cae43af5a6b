/* A row as an entry of a run. It carries checksums of its own, so that it can be read and trusted
 * without the block that it lies in. */
#ifndef EMBC_STORAGE_ENTRY_H
#define EMBC_STORAGE_ENTRY_H

#include "storage/storage.h"

#include <endian.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* RocksDB's key: the table and the row's key, big-endian, so that bytes sort as numbers do. */
struct entry_key {
    char bytes[12];
};

/* RocksDB's value is this, and then the row. */
struct entry_head {
    uint64_t stamp;
    uint32_t row_checksum;
    uint32_t checksum; /* of the key and the two above: it can be checked whatever the row's size */
};

/* What lies in the file before a row's bytes. */
struct entry_start {
    struct entry_key key;
    char sequence[8]; /* RocksDB's */
    struct entry_head head;
} __attribute__((packed));

/* As memcmp() has it, without the call. */
static inline bool entry_key_before(const struct entry_key *a, const struct entry_key *b) {
    uint64_t left, right;
    size_t at = memcmp(a->bytes, b->bytes, 4) == 0 ? 4 : 0;
    memcpy(&left, a->bytes + at, sizeof left);
    memcpy(&right, b->bytes + at, sizeof right);
    return be64toh(left) < be64toh(right);
}

struct entry_key entry_key_of(uint32_t table, uint64_t key);
struct entry_head entry_head_of(const struct stored_row *);
/* From RocksDB's key and value. The row's bytes stay in the value. */
struct stored_row entry_row(const char *key, const char *value, size_t value_bytes);

/* A run may be written over a dead one, whose entries are whole and lie at the same offsets. If the
 * drive loses a write, this is what tells them from those that the guide was made for. */
static inline uint16_t entry_proof(struct entry_head head) {
    return (uint16_t)head.checksum;
}

enum entry_verdict { ENTRY_WANTED, ENTRY_OTHER, ENTRY_DAMAGED };

/* Judges what was read from a file: `start`, and after it the bytes that are now in `row`. */
enum entry_verdict entry_check(const struct entry_start *, uint16_t proof,
                               const struct row_read *row);

#ifdef __cplusplus
}
#endif
#endif
