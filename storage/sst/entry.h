/* A row as an entry of an SST file. It carries checksums of its own, so that a point read can trust
 * it without reading the RocksDB block around it. */
#ifndef EMBC_STORAGE_SST_ENTRY_H
#define EMBC_STORAGE_SST_ENTRY_H

#include "storage/sst/row.h"

#include <endian.h>
#include <stddef.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* RocksDB's key: the table and the row's key, big-endian, so that bytes sort as numbers do. */
struct entry_key {
    char bytes[12];
};

/* RocksDB's value is this header followed by the row, or by an absence. */
struct entry_header {
    uint64_t stamp; /* with ENTRY_ABSENCE added for an absence */
    uint32_t row_checksum;
    uint32_t checksum; /* of the key and the two fields above; checking it needs no row size */
};

#define ENTRY_ABSENCE (UINT64_C(1) << 63)

/* What the file has directly before a row's bytes. The hash index points here. */
struct entry_prefix {
    struct entry_key key;
    char sequence[8]; /* RocksDB's sequence number and entry type */
    struct entry_header header;
} __attribute__((packed));

/* What a point read takes besides the row. In an entry that is a row, `absence` means nothing. */
struct entry_start {
    struct entry_prefix prefix;
    struct absence absence;
} __attribute__((packed));

/* The bytes that follow an entry's header. */
static inline const void *entry_body(const struct stored_row *row) {
    return row->size ? row->bytes : (const void *)&row->absence;
}

static inline uint32_t entry_body_bytes(uint32_t row_size) {
    return row_size ? row_size : (uint32_t)sizeof(struct absence);
}

/* Whether `a` sorts before `b`. It equals memcmp() < 0, but is inlined. */
static inline bool entry_key_before(const struct entry_key *a, const struct entry_key *b) {
    uint64_t left, right;
    size_t at = memcmp(a->bytes, b->bytes, 4) == 0 ? 4 : 0;
    memcpy(&left, a->bytes + at, sizeof left);
    memcpy(&right, b->bytes + at, sizeof right);
    return be64toh(left) < be64toh(right);
}

static inline struct entry_key entry_key_of(uint32_t table, uint64_t key) {
    struct entry_key made;
    table = htobe32(table);
    key = htobe64(key);
    memcpy(made.bytes, &table, sizeof table);
    memcpy(made.bytes + sizeof table, &key, sizeof key);
    return made;
}

struct entry_header entry_header_of(const struct stored_row *);
/* Decodes RocksDB's key and value. The row's `bytes` point into the value. */
struct stored_row entry_row(const char *key, const char *value, size_t value_bytes);

/* 16 bits of an entry's checksum, which the hash index stores too. If the drive loses a write, a
 * recycled file may still have an old entry with valid checksums at that offset. The fingerprint
 * detects it. */
static inline uint16_t entry_fingerprint(struct entry_header header) {
    return (uint16_t)header.checksum;
}

enum entry_verdict { ENTRY_WANTED, ENTRY_OTHER_KEY, ENTRY_DAMAGED };

/* Checks an entry that was read for `row`: its start, and the bytes that are now in `row->bytes`.
 * `fingerprint` is the one from the hash index. It sets the outputs of a row that is wanted. */
enum entry_verdict entry_check(const struct entry_start *, uint16_t fingerprint,
                               struct row_read *row);

#ifdef __cplusplus
}
#endif
#endif
