/* Unsigned numbers in seven bits a byte, the lowest first, as RocksDB stores them. */
#ifndef EMBC_STORAGE_SST_VARINT_H
#define EMBC_STORAGE_SST_VARINT_H

#include <stddef.h>
#include <stdint.h>

enum { MOST_VARINT_BYTES = 10 };

static inline size_t varint_bytes(uint64_t value) {
    return (size_t)(70 - __builtin_clzll(value | 1)) / 7;
}

/* Writes it in just `bytes` bytes, which may be more than it needs, and returns their end. */
static inline uint8_t *varint_put_padded(uint8_t *at, uint64_t value, size_t bytes) {
    for (; bytes > 1; bytes--, value >>= 7)
        *at++ = (uint8_t)(value | 0x80);
    *at = (uint8_t)value;
    return at + 1;
}

static inline uint8_t *varint_put(uint8_t *at, uint64_t value) {
    return varint_put_padded(at, value, varint_bytes(value));
}

/* Reads MOST_VARINT_BYTES at most, and moves `at` past them. */
static inline uint64_t varint_take(const uint8_t **at) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        uint8_t byte = *(*at)++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            break;
    }
    return value;
}

#endif
