#include "storage/entry.h"

#include <xxhash.h>

struct entry_key entry_key_of(uint32_t table, uint64_t key) {
    struct entry_key made;
    table = htobe32(table);
    key = htobe64(key);
    memcpy(made.bytes, &table, sizeof table);
    memcpy(made.bytes + sizeof table, &key, sizeof key);
    return made;
}

static uint32_t head_checksum(struct entry_key key, struct entry_head head) {
    char covered[sizeof key + offsetof(struct entry_head, checksum)];
    memcpy(mempcpy(covered, &key, sizeof key), &head, sizeof covered - sizeof key);
    return (uint32_t)XXH3_64bits(covered, sizeof covered);
}

struct entry_head entry_head_of(const struct stored_row *row) {
    struct entry_head head = {row->stamp, (uint32_t)XXH3_64bits(row->bytes, row->size), 0};
    head.checksum = head_checksum(entry_key_of(row->table, row->key), head);
    return head;
}

struct stored_row entry_row(const char *key, const char *value, size_t value_bytes) {
    struct stored_row row;
    struct entry_head head;
    memcpy(&row.table, key, sizeof row.table);
    memcpy(&row.key, key + sizeof row.table, sizeof row.key);
    memcpy(&head, value, sizeof head);
    return (struct stored_row){be32toh(row.table), (uint32_t)(value_bytes - sizeof head),
                               be64toh(row.key), head.stamp, value + sizeof head};
}

enum entry_verdict entry_check(const struct entry_start *start, uint16_t proof,
                               const struct row_read *row) {
    struct entry_key wanted = entry_key_of(row->table, row->key);
    if (start->head.checksum != head_checksum(start->key, start->head) ||
        entry_proof(start->head) != proof)
        return ENTRY_DAMAGED;
    if (memcmp(&start->key, &wanted, sizeof wanted) != 0)
        return ENTRY_OTHER;
    bool whole = start->head.row_checksum == (uint32_t)XXH3_64bits(row->bytes, row->size);
    return whole ? ENTRY_WANTED : ENTRY_DAMAGED;
}
