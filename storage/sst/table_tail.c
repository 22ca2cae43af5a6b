#include "storage/sst/table_tail.h"

#include "storage/sst/varint.h"

#include <string.h>
#include <xxhash.h>

/* A block is followed by its kind of compression, which is 0, and the low half of its XXH3. */
enum { TRAILER_BYTES = 5 };

struct block_handle {
    uint64_t offset, size;
};

static struct block_handle take_handle(const uint8_t **at) {
    uint64_t offset = varint_take(at);
    return (struct block_handle){offset, varint_take(at)};
}

static void set_checksum(uint8_t *block, uint64_t size) {
    uint32_t checksum = (uint32_t)XXH3_64bits(block, size);
    memcpy(block + size + 1, &checksum, sizeof checksum);
}

static bool has_checksum(const uint8_t *block, uint64_t size) {
    uint32_t checksum = (uint32_t)XXH3_64bits(block, size);
    return !block[size] && memcmp(block + size + 1, &checksum, sizeof checksum) == 0;
}

/* An entry of a block is three varints, its key and its value. The varints are how much of the key
 * is shared with the one before, how much is not, and the value's size. */
bool table_tail_hide_property(uint8_t *tail, size_t size, uint64_t table_bytes,
                              uint64_t value_bytes, uint64_t *value_offset) {
    static const char listed[] = "rocksdb.properties", next[] = "rocksdb.";
    uint64_t tail_offset = table_bytes - size, end = table_bytes - TABLE_FOOTER_BYTES;
    const uint8_t *at = tail + size - TABLE_FOOTER_BYTES + 1;
    struct block_handle list = take_handle(&at);
    if (list.offset < tail_offset || list.offset + list.size + TRAILER_BYTES > end)
        return false;
    uint8_t *list_block = tail + (list.offset - tail_offset);
    uint8_t *handle = memmem(list_block, list.size, listed, strlen(listed));
    if (!handle || !has_checksum(list_block, list.size))
        return false;
    at = handle += strlen(listed);
    struct block_handle all = take_handle(&at);
    size_t handle_bytes = (size_t)(at - handle);

    *value_offset = all.offset + 2 + varint_bytes(value_bytes) + strlen(CHANGE_PROPERTY);
    struct block_handle rest = {.offset = *value_offset + value_bytes};
    if (rest.offset < tail_offset || rest.offset >= all.offset + all.size ||
        all.offset + all.size + TRAILER_BYTES > end)
        return false;
    rest.size = all.offset + all.size - rest.offset;
    uint8_t *rest_block = tail + (rest.offset - tail_offset);
    at = rest_block + 2;
    varint_take(&at);
    if (rest_block[0] || memcmp(at, next, strlen(next)) != 0)
        return false;
    /* Only a small property can leave the new handle without room, and that may as well stay. */
    if (varint_bytes(rest.offset) + varint_bytes(rest.size) > handle_bytes)
        return true;
    varint_put_padded(varint_put(handle, rest.offset), rest.size,
                      handle_bytes - varint_bytes(rest.offset));
    set_checksum(rest_block, rest.size);
    set_checksum(list_block, list.size);
    return true;
}
