#include "storage/sst/entry.h"

#include <xxhash.h>

static uint32_t header_checksum(struct entry_key key, struct entry_header header) {
    char covered[sizeof key + offsetof(struct entry_header, checksum)];
    memcpy(mempcpy(covered, &key, sizeof key), &header, sizeof covered - sizeof key);
    return (uint32_t)XXH3_64bits(covered, sizeof covered);
}

struct entry_header entry_header_of(const struct stored_row *row) {
    struct entry_header header = {
        row->size ? row->stamp : row->stamp | ENTRY_ABSENCE,
        (uint32_t)XXH3_64bits(entry_body(row), entry_body_bytes(row->size)), 0};
    header.checksum = header_checksum(entry_key_of(row->table, row->key), header);
    return header;
}

struct stored_row entry_row(const char *key, const char *value, size_t value_bytes) {
    struct stored_row row;
    struct entry_header header;
    memcpy(&row.table, key, sizeof row.table);
    memcpy(&row.key, key + sizeof row.table, sizeof row.key);
    memcpy(&header, value, sizeof header);
    row = (struct stored_row){be32toh(row.table),
                              (uint32_t)(value_bytes - sizeof header),
                              be64toh(row.key),
                              header.stamp & ~ENTRY_ABSENCE,
                              {value + sizeof header}};
    if (header.stamp & ENTRY_ABSENCE && row.size == sizeof row.absence) {
        row.size = 0;
        memcpy(&row.absence, value + sizeof header, sizeof row.absence);
    }
    return row;
}

enum entry_verdict entry_check(const struct entry_start *start, uint16_t fingerprint,
                               struct row_read *row) {
    struct entry_key wanted = entry_key_of(row->table, row->key);
    struct entry_header header = start->prefix.header;
    if (header.checksum != header_checksum(start->prefix.key, header) ||
        entry_fingerprint(header) != fingerprint)
        return ENTRY_DAMAGED;
    if (memcmp(&start->prefix.key, &wanted, sizeof wanted) != 0)
        return ENTRY_OTHER_KEY;
    bool absent = header.stamp & ENTRY_ABSENCE;
    struct absence absence = start->absence;
    uint64_t checksum =
        absent ? XXH3_64bits(&absence, sizeof absence) : XXH3_64bits(row->bytes, row->size);
    if (header.row_checksum != (uint32_t)checksum)
        return ENTRY_DAMAGED;
    row->stamp = header.stamp & ~ENTRY_ABSENCE;
    row->found = !absent;
    row->absent = absent;
    row->absence = absence;
    return ENTRY_WANTED;
}
