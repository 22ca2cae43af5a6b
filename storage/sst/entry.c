#include "storage/sst/entry.h"

#include <xxhash.h>

struct entry_key entry_key_of(uint32_t table, uint64_t key) {
    struct entry_key made;
    table = htobe32(table);
    key = htobe64(key);
    memcpy(made.bytes, &table, sizeof table);
    memcpy(made.bytes + sizeof table, &key, sizeof key);
    return made;
}

static uint32_t header_checksum(struct entry_key key, struct entry_header header) {
    char covered[sizeof key + offsetof(struct entry_header, checksum)];
    memcpy(mempcpy(covered, &key, sizeof key), &header, sizeof covered - sizeof key);
    return (uint32_t)XXH3_64bits(covered, sizeof covered);
}

struct entry_header entry_header_of(const struct stored_row *row) {
    struct entry_header header = {row->stamp, (uint32_t)XXH3_64bits(row->bytes, row->size), 0};
    header.checksum = header_checksum(entry_key_of(row->table, row->key), header);
    return header;
}

struct stored_row entry_row(const char *key, const char *value, size_t value_bytes) {
    struct stored_row row;
    struct entry_header header;
    memcpy(&row.table, key, sizeof row.table);
    memcpy(&row.key, key + sizeof row.table, sizeof row.key);
    memcpy(&header, value, sizeof header);
    return (struct stored_row){be32toh(row.table), (uint32_t)(value_bytes - sizeof header),
                               be64toh(row.key), header.stamp, value + sizeof header};
}

enum entry_verdict entry_check(const struct entry_prefix *prefix, uint16_t fingerprint,
                               const struct row_read *row) {
    struct entry_key wanted = entry_key_of(row->table, row->key);
    if (prefix->header.checksum != header_checksum(prefix->key, prefix->header) ||
        entry_fingerprint(prefix->header) != fingerprint)
        return ENTRY_DAMAGED;
    if (memcmp(&prefix->key, &wanted, sizeof wanted) != 0)
        return ENTRY_OTHER_KEY;
    bool intact = prefix->header.row_checksum == (uint32_t)XXH3_64bits(row->bytes, row->size);
    return intact ? ENTRY_WANTED : ENTRY_DAMAGED;
}
